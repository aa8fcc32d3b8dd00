"""Checks that a loss means the same when each example is a batch of its own.

Example-level privacy takes every example alone, so its guarantee holds for any loss. But a loss
that compares the examples of a batch would then train something else, and is refused.
"""

from itertools import pairwise

import torch
from torch import Tensor

from auxfed_client.data.batches import Batch, ListedStep
from auxfed_client.data.partition import Indices
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.randomness import global_state, seed_globals
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError

_PAIRS = 4
_LEAST_SHARE = 1e-5
"""An example with a smaller share of a weighted mean has been left out of it."""


def check_separable(worker: Worker, batch: Batch, examples: Indices) -> None:
    """Refuses a model or a loss under which an example's loss depends on the others in its batch.

    `batch` is a batch of the local steps, and `examples` are those of its client.
    """
    if len(batch) < 2:
        return
    if _draws(worker, batch):  # an example's dropout masks depend on its place in the batch
        worker.learner.eval(worker.job.traits.scores_in_training_mode)
    if worker.job.traits.per_example:
        separable = _first_loss_ignores_others(worker, batch)
    else:
        chosen = examples[:: max(1, len(examples) // (_PAIRS + 1))][: _PAIRS + 1].tolist()
        random = _draws(worker, batch)
        separable = all(_pair_is_separable(worker, a, b, random) for a, b in pairwise(chosen))
    if not separable:
        raise InputError(
            "privacy.level: example clips each example's own gradient, and with this model and "
            "loss an example's loss depends on the others in its batch. Use a loss that is a mean "
            "or a sum over the examples, or privacy.level: client"
        )


def _losses(worker: Worker, batch: Batch) -> Tensor:
    learner = worker.learner
    with learner.differentiating(), learner.purity.guarded():
        seed_globals(batch.seed)
        return learner.losses(batch)[1].detach()


def _draws(worker: Worker, batch: Batch) -> bool:
    seed_globals(batch.seed)
    undrawn = global_state()
    _losses(worker, batch)
    return global_state() != undrawn


def _first_loss_ignores_others(worker: Worker, batch: Batch) -> bool:
    if not worker.job.helper.examples.form.stacked:
        return True
    copies = batch.map(lambda rows: rows[:1].expand_as(rows).contiguous())
    among_others, among_copies = (_losses(worker, each)[0] for each in (batch, copies))
    return among_others.allclose(among_copies, rtol=1e-4, atol=1e-6, equal_nan=True)


def _pair_is_separable(worker: Worker, a: int, b: int, random: bool) -> bool:
    """Returns whether the loss of two examples is a weighted mean or the sum of their own."""
    job, weights = worker.job, worker.network.weights()
    stacked = job.helper.examples.form.stacked
    tolerance = 1e-3 if job.precision == "full" else 0.1

    def outcome(*examples: int) -> Tensor:
        """Returns the gradient of a batch of these examples, followed by its loss."""
        seed_globals(0)
        tensors = worker.feed(job.helper.examples).plain(torch.tensor(examples))
        batch = Batch(*tensors, weights.new_full((len(examples),), 1 / len(examples)))
        step, buffers = ListedStep([batch], stacked), ClientBuffers(worker.loop.first_buffers, 1)
        loss, gradient = worker.loop.client_gradient(weights, step, 0, buffers, keep=False)
        return torch.cat([gradient, loss[None]]).double()

    if not stacked:  # padding may change an example's loss, and a copy of it needs none
        return random or _is_mean_or_sum(outcome(a, a), outcome(a), outcome(a), tolerance)
    if not random and _is_mean_or_sum(outcome(a, b), outcome(a), outcome(b), tolerance):
        return True
    # Each place in a batch keeps its random numbers, so a sum over the places allows this swap.
    mixed, alike = outcome(a, b) + outcome(b, a), outcome(a, a) + outcome(b, b)
    return not (mixed - alike)[:-1].norm() > tolerance * mixed[:-1].norm()


def _is_mean_or_sum(both: Tensor, first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Returns whether `both` is the sum of the others, or their mean under any positive weights.

    A mean over tokens or over weighted classes gives the examples unequal weights.
    """
    if not (first + second).isfinite().all():  # as is a mean over no targets
        return True
    gap = first - second
    share = ((both - second) @ gap / (gap @ gap)).nan_to_num(0.5).clamp(0, 1)
    left_out = (share < _LEAST_SHARE and first.any()) or (share > 1 - _LEAST_SHARE and second.any())
    allowed = tolerance * both[:-1].norm(), tolerance * both[-1].abs()

    def equals(other: Tensor) -> bool:
        error = both - other
        return bool(error[:-1].norm() <= allowed[0] and error[-1].abs() <= allowed[1])

    return equals(first + second) or (not left_out and equals(second + share * gap))
