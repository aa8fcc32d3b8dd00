"""The workers' side of an evaluation: the metrics' tallies over a slice of one split."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aux_opt import Vectors
from auxfed_client.data.batches import Batch
from auxfed_client.data.examples import Examples
from auxfed_client.data.partition import Indices
from auxfed_client.model.metrics.base import Metric, Scored, Tally, TokenWatcher
from auxfed_client.model.metrics.means import ratio
from auxfed_client.numerics import without_cudnn
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_client.trees import map_tensors
from auxfed_client.workers.gathering import gathered
from auxfed_client.workers.hooks import errors_of
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError, attributed_errors

GRADIENT, _ATTACK = ("", "gradient"), ("", "attack_success")


@dataclass(frozen=True)
class Scores:
    """Tallies that add up, by the two parts of a record's name, such as test and loss."""

    tallies: dict[tuple[str, str], Tally] = field(default_factory=dict)

    def __add__(self, other: "Scores") -> "Scores":
        both = {k: t + other.tallies[k] for k, t in self.tallies.items() if k in other.tallies}
        return Scores(self.tallies | other.tallies | both)

    def on_host(self) -> "Scores":
        moved = {k: map_tensors(Tensor.cpu, (t.sums, t.kept)) for k, t in self.tallies.items()}
        return Scores({key: Tally(*parts) for key, parts in moved.items()})

    def values(self, metrics: Mapping[str, Metric]) -> dict[str, float]:
        """Returns each metric's value, by its name in the records."""
        values = {f"{p}_{n}": metrics[n].compute(t) for (p, n), t in self.tallies.items() if p}
        if _ATTACK in self.tallies:
            values["attack_success"] = ratio(self.tallies[_ATTACK])
        # n weights of 1/n sum a hair off, and 95% shouldn't read 0.94999…
        shares = ("_accuracy", "attack_success")
        return {n: round(v, 12) if n.endswith(shares) else v for n, v in values.items()}


@dataclass(frozen=True)
class ModelState:
    """The model to evaluate."""

    round: int
    x: Tensor
    buffers: Vectors
    first_personal: Tensor | None = None
    """As in a `Broadcast`."""
    steered_lr: float | None = None
    """The η that `local.lr: auto` has reached."""


@dataclass(frozen=True)
class Slice:
    """The examples of one split that one task evaluates."""

    split: str
    """train stands for the target's examples, whoever holds them."""
    indices: Indices
    weights: NDArray[np.float64]
    """Each example's weight in the split's mean."""
    gradient: bool = False
    """Whether the loss's gradient is wanted, rather than the metrics."""
    triggered: bool = False
    """Whether the attack's success is wanted instead."""
    prefix: str = ""
    """What its records' names start with, if not with the split's."""


def evaluate(worker: Worker, model: ModelState, part: Slice) -> Scores:
    """Returns the slice's tally for each metric."""
    with attributed_errors(f"on the {part.split} examples after round {model.round}"):
        _load(worker, model, part)
        score = _attack_successes if part.triggered else _scores
        each = _gradients(worker, part) if part.gradient else score(worker, model, part)
        return sum(each, Scores()).on_host()


@torch.no_grad()
def example_accuracies(worker: Worker, model: ModelState, part: Slice) -> Tensor:
    """Returns the accuracy on each example.

    Under a collate function, those of equal weight may swap.
    """
    accuracy = worker.learner.criterion.accuracy()
    found = torch.empty(len(part.indices), dtype=torch.float64)
    with attributed_errors(f"on the {part.split} examples after round {model.round}"):
        _load(worker, model, part)
        for places, batch in _batches(worker, part, worker.job.scoring_size):
            values = accuracy(_output(worker, model, batch), batch.targets).cpu()
            found[places] = values if len(values) == len(batch) else values.nanmean()
    return found


def _load(worker: Worker, model: ModelState, part: Slice) -> None:
    worker.begin(training=False)
    worker.network.load(model.x.to(worker.device))
    worker.network.load_buffers(model.buffers)
    seed_globals(derive(worker.job.seed, Purpose.EVALUATION, int(part.indices[0])), worker.device)


def _examples(worker: Worker, part: Slice) -> Examples:
    return (worker.job.data.splits() | {"train": worker.job.target.examples})[part.split]


def _batches(worker: Worker, part: Slice, size: int) -> Iterator[tuple[Tensor, Batch]]:
    """Gives batches, each with its places in the slice."""
    examples = _examples(worker, part)
    indices, weights = torch.tensor(part.indices), torch.tensor(part.weights)
    groups: Iterable[Tensor] = [torch.arange(len(indices))]
    if examples.form.collated:  # the function may reorder a batch
        groups = weights.argsort(stable=True).split(weights.unique(return_counts=True)[1].tolist())
    for places in (piece for group in groups for piece in group.split(size)):
        inputs, targets = worker.feed(examples).plain(indices[places])
        yield places, Batch(inputs, targets, weights[places].to(worker.device))


def _output(worker: Worker, model: ModelState, batch: Batch) -> Any:
    learner = worker.learner
    if worker.outputs and (found := worker.outputs(model.x, model.buffers, batch)) is not None:
        return found
    with learner.purity.guarded():
        own_loss = learner.criterion.built_in == "model"
        return learner.losses(batch)[0] if own_loss else learner.output(batch.inputs)


@torch.no_grad()
def _scores(worker: Worker, model: ModelState, part: Slice) -> Iterator[Scores]:
    job, learner, criterion = worker.job, worker.learner, worker.learner.criterion
    metrics = {"loss": worker.metrics["loss"]} if part.split == "train" else worker.metrics
    watcher, own_loss = TokenWatcher(), criterion.built_in == "model"
    watching = watcher if any(m.watches(criterion) for m in metrics.values()) else nullcontext()

    def forward(batch: Batch) -> tuple[Any, Batch]:
        with watching if own_loss else nullcontext():
            return _output(worker, model, batch), batch

    outputs: Iterator[tuple[Any, Batch]]
    outputs = (forward(batch) for _, batch in _batches(worker, part, job.scoring_size))
    if job.scores_whole_splits:
        form = _examples(worker, part).form
        known = form.padded_targets or (criterion.takes_classes and not form.labelled)
        outputs = gathered(outputs, criterion.ignored if known else None, job.traits.per_example)
    for output, batch in outputs:
        with learner.autocast(), learner.purity.guarded(), watching:
            loss = criterion.of(output, batch.targets, len(batch))
        module, calls, watcher.calls = learner.network.module, watcher.calls, []
        scored = Scored(output, batch.targets, batch.weights, loss, criterion, module, calls)
        prefix = part.prefix or part.split
        yield Scores({(prefix, name): _tally(name, m, scored) for name, m in metrics.items()})


def _tally(name: str, metric: Metric, batch: Scored) -> Tally:
    try:
        return metric.update(batch)
    except InputError as error:
        reason = str(error).removeprefix("loss: ")
        raise InputError(f"evaluation.metrics: {name} doesn't fit this run: {reason}") from None


@torch.no_grad()
def _attack_successes(worker: Worker, model: ModelState, part: Slice) -> Iterator[Scores]:
    """Yields the accuracy on triggered examples, of those whose labels the attacker changes."""
    attack, accuracy = worker.job.pipeline.attack, worker.learner.criterion.accuracy()
    assert attack is not None
    for _, batch in _batches(worker, part, worker.job.scoring_size):
        with errors_of(attack, "by the attack's trigger"):
            inputs, wanted = attack.trigger(batch.inputs, batch.targets.clone())
            weights = batch.weights * (wanted != batch.targets).reshape(len(batch))
        hits = accuracy(_output(worker, model, Batch(inputs, wanted, weights)), wanted)
        yield Scores({_ATTACK: Tally((weights @ hits.double(), weights.sum()))})


def _gradients(worker: Worker, part: Slice) -> Iterator[Scores]:
    """Yields the gradient of each batch's weighted loss.

    Under a loss of the user's, the slice is one client's, and goes through the loss whole.
    """
    job, learner = worker.job, worker.learner
    size = len(part.indices) if job.loss_may_compare else job.scoring_size
    for _, batch in _batches(worker, part, size):
        weights = batch.weights.to(job.model.dtype)
        # cuDNN's recurrent layers have no backward in evaluation mode.
        with without_cudnn(), learner.differentiating(), learner.purity.guarded():
            losses = learner.losses(batch)[1]
            learner.backward((losses * weights).sum())
            gradient = learner.gradient()
        yield Scores({GRADIENT: Tally((gradient[: job.size],))})
