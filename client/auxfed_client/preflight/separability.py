"""Checks that a loss means the same when each example is a batch of its own.

Example-level privacy takes every example alone, so its guarantee holds for any loss. But a loss
that compares the examples of a batch would then train something else, as would a mean weighted by
class, and both are refused.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from auxfed_client.data.batches import Batch, ListedStep
from auxfed_client.data.examples import Examples
from auxfed_client.data.partition import Indices
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.randomness import global_state, seed_globals
from auxfed_client.trees import Tree, leaves
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError

Group = tuple[int, ...]

_PAIRS = 4
_MOST = 16
"""The size of the largest batch that is tried, unless a pass is costly."""
_SEARCHED, _SEARCHED_BY_READING = 4096, 256
"""Among how many examples unusual targets are looked for."""
_COLUMNS = 3
_LEAST_SHARE = 1e-5
"""An example with a smaller share of a weighted mean has been left out of it."""
_REFUSAL = "privacy.level: example clips each example's own gradient, and"


def check_separable(worker: Worker, batch: Batch, examples: Indices) -> None:
    """Refuses a model or a loss under which an example's loss depends on the others in its batch.

    `batch` is a batch of the local steps, and `examples` are those of its client.
    """
    if len(examples) < 2 or worker.trial.local.batch_size == 1:
        return
    info = worker.plan.info
    few = worker.few_examples  # a Poisson batch may have fewer than two
    if _draws(worker, few):  # an example's dropout masks depend on its place in the batch
        worker.learner.eval(info.scores_in_training_mode)
    preflight = _Preflight(worker, random=_draws(worker, few))
    affordable = min(2**24 // info.activations, 2 * 10**9 // max(1, info.work))
    varied = _varied(worker.problem.helper.examples, int(np.clip(affordable, _PAIRS, _MOST)))
    if info.per_example:
        separable = len(batch) < 2 or _first_loss_ignores_others(worker, batch)
    else:
        chosen = examples[:: max(1, len(examples) // (_PAIRS + 1))][: _PAIRS + 1].tolist()
        separable = all(preflight.is_separable((a,), (b,)) for a, b in pairwise(chosen))
    if not (separable and preflight.holds_for(varied)):
        raise InputError(
            f"{_REFUSAL} with this model and loss an example's loss depends on the others in its "
            "batch. Use a loss that is a mean or a sum over the examples, or privacy.level: client"
        )
    if not info.per_example and any(preflight.weighs_targets(*pair) for pair in pairwise(varied)):
        raise InputError(
            f"{_REFUSAL} the loss is a weighted mean, whose weights cancel in a batch of one. Use "
            'reduction="sum", or give each example\'s weighted loss, with reduction="none"'
        )


def _varied(examples: Examples, count: int) -> Group:
    """Picks examples with each column's extreme and rarest targets, and then from all over.

    A ranking needs a rare positive, and a triplet two examples of one class.
    """
    searched = _SEARCHED if examples.form.labelled else _SEARCHED_BY_READING
    pool = torch.linspace(
        0, len(examples) - 1, min(searched, len(examples)), dtype=torch.float64
    ).long()
    targets = examples.targets_of(pool) if examples.form.labelled else examples.take(pool)[1]
    parts = [t for t in leaves(targets) if isinstance(t, Tensor) and t.shape[:1] == pool.shape]
    columns = [column for part in parts for column in part.reshape(len(pool), -1).T[:_COLUMNS]]
    places: list[int] = []
    for column in (column.double().numpy() for column in columns[:_COLUMNS]):
        _, firsts, counts = np.unique(column, return_index=True, return_counts=True)
        commonest = np.flatnonzero(column == column[firsts[counts.argmax()]])
        places += [*commonest[:2], firsts[counts.argmin()], firsts[0], firsts[-1]]
        places += [*firsts] if len(firsts) <= _MOST else []
    places += np.linspace(0, len(pool) - 1, count).astype(int).tolist()
    return tuple(pool[[*dict.fromkeys(map(int, places))][:count]].tolist())


def _losses(worker: Worker, batch: Batch) -> Tensor:
    learner = worker.learner
    with learner.differentiating(), learner.purity.guarded():
        seed_globals(batch.seed, worker.device)
        return learner.losses(batch)[1].detach()


def _draws(worker: Worker, batch: Batch) -> bool:
    seed_globals(batch.seed, worker.device)
    undrawn = global_state(worker.device)
    _losses(worker, batch)
    return global_state(worker.device) != undrawn


def _first_loss_ignores_others(worker: Worker, batch: Batch) -> bool:
    if not worker.problem.helper.examples.form.stacked:
        return True
    copies = batch.map(lambda rows: rows[:1].expand_as(rows).contiguous())
    among_others, among_copies = (_losses(worker, each)[0] for each in (batch, copies))
    return among_others.allclose(among_copies, rtol=1e-4, atol=1e-6, equal_nan=True)


class _Preflight:
    """Compares batches of chosen examples with their parts, at the first weights."""

    def __init__(self, worker: Worker, random: bool) -> None:
        self._worker, self._random, self._weights = worker, random, worker.network.weights()
        self._examples = worker.problem.helper.examples
        self._tolerance = 1e-3 if worker.problem.precision == "full" else 0.1

    def holds_for(self, group: Group) -> bool:
        """Returns whether the group's loss splits into its halves', and theirs, down to one."""

        def learns(examples: Group) -> bool:
            return bool(self._outcome(examples)[:-1].nan_to_num(0).any())

        if not any(learns((example,)) for example in group) and learns(group):
            return False
        # Padding may change an example's loss.
        splits = _halvings(group) if self._examples.form.stacked else ()
        return all(self.is_separable(*halves) for halves in splits)

    def is_separable(self, a: Group, b: Group) -> bool:
        """Returns whether the loss of two groups is a weighted mean or the sum of their own."""
        outcome, tolerance = self._outcome, self._tolerance
        if not self._examples.form.stacked:  # a copy of an example needs no padding
            alone = outcome(a)
            return self._random or _is_mean_or_sum(outcome(a + a), alone, alone, tolerance)
        if not self._random and _is_mean_or_sum(outcome(a + b), outcome(a), outcome(b), tolerance):
            return True
        # Each place in a batch keeps its random numbers, so a sum over the places allows this swap.
        b = b[: len(a)]
        mixed, alike = outcome(a + b) + outcome(b + a), outcome(a + a) + outcome(b + b)
        return not (mixed - alike)[:-1].norm() > tolerance * mixed[:-1].norm()

    def weighs_targets(self, a: int, b: int) -> bool:
        """Returns whether a mean weighs the single targets of two examples unequally.

        Both are given a's inputs, so that the number of its tokens can't be the cause.
        """
        (inputs, own), (_, other), (twice, _), (_, both) = map(
            self._read, [(a,), (b,), (a, a), (a, b)]
        )
        sizes = {t.numel() for t in leaves((own, other)) if isinstance(t, Tensor)}
        if sizes != {1} or self._random:
            return False
        first, second = self._of(inputs, own, 1), self._of(inputs, other, 1)
        mean, gap = self._of(twice, both, 2), first - second
        if not (first.any() and second.any() and gap.norm() > self._tolerance * first.norm()):
            return False  # a target is skipped, or the two are alike
        share = (mean - second) @ gap / (gap @ gap)
        is_mean = (second + share * gap - mean).norm() <= self._tolerance * mean.norm()
        is_sum = (first + second - mean).norm() <= self._tolerance * mean.norm()
        return bool(is_mean and not is_sum and (share - 0.5).abs() > self._tolerance)

    def _read(self, group: Group) -> tuple[Tree, Tree]:
        seed_globals(0, self._worker.device)
        return self._worker.feed(self._examples).plain(torch.tensor(group))

    def _outcome(self, group: Group) -> Tensor:
        return self._of(*self._read(group), len(group))

    def _of(self, inputs: Tree, targets: Tree, size: int) -> Tensor:
        """Returns the gradient of a batch, followed by its loss."""
        loop, weights = self._worker.loop, self._weights
        batch = Batch(inputs, targets, weights.new_full((size,), 1 / size)).map(Tensor.clone)
        step = ListedStep([batch], self._examples.form.stacked)
        buffers = ClientBuffers(loop.first_buffers, 1)
        loss, gradient = loop.client_gradient(weights, step, 0, buffers, keep=False)
        return torch.cat([gradient, loss[None]]).double()


def _halvings(group: Group) -> Iterator[tuple[Group, Group]]:
    if middle := len(group) // 2:
        yield group[:middle], group[middle:]
        yield from _halvings(group[:middle])
        yield from _halvings(group[middle:])


def _is_mean_or_sum(both: Tensor, first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Returns whether `both` is the sum of the others, or their mean under any positive weights.

    A mean over tokens gives the examples unequal weights.
    """
    if not (first + second).isfinite().all():  # as is a mean over no targets
        return True
    gap = first - second
    share = ((both - second) @ gap / (gap @ gap)).nan_to_num(0.5).clamp(0, 1)
    left_out = (share < _LEAST_SHARE and first.any()) or (share > 1 - _LEAST_SHARE and second.any())
    size = both.abs() + tolerance * first.abs()  # the parts may cancel
    allowed = tolerance * size[:-1].norm(), tolerance * size[-1]

    def equals(other: Tensor) -> bool:
        error = both - other
        return bool(error[:-1].norm() <= allowed[0] and error[-1].abs() <= allowed[1])

    return equals(first + second) or (not left_out and equals(second + share * gap))
