"""The workers' side of an evaluation: the metrics' statistics over a slice of one split."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from math import isclose
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aux_opt import Vectors
from auxfed_client.data.batches import Batch
from auxfed_client.data.examples import Examples
from auxfed_client.data.partition import Indices
from auxfed_client.evaluation.gathering import gathered
from auxfed_client.hooks.running import errors_of
from auxfed_client.model.metrics.base import Metric, Scored, Statistics
from auxfed_client.model.metrics.calls import ClassCall, LossCalls
from auxfed_client.model.metrics.means import Loss, hits, ratio
from auxfed_client.model.metrics.predictions import Predictions
from auxfed_client.numerics import without_cudnn
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_client.trees import map_tensors
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError, attributed_errors

GRADIENT, HITS, _ATTACK = ("", "gradient"), ("", "hits"), ("", "attack_success")


@dataclass(frozen=True)
class Scores:
    """Statistics that add up, by the two parts of a record's name, such as test and loss."""

    statistics: dict[tuple[str, str], Statistics] = field(default_factory=dict)

    def __add__(self, other: "Scores") -> "Scores":
        both = {
            k: t + other.statistics[k] for k, t in self.statistics.items() if k in other.statistics
        }
        return Scores(self.statistics | other.statistics | both)

    def on_host(self) -> "Scores":
        moved = {k: map_tensors(Tensor.cpu, (t.sums, t.kept)) for k, t in self.statistics.items()}
        return Scores({key: Statistics(*parts) for key, parts in moved.items()})

    def values(self, metrics: Mapping[str, Metric]) -> dict[str, float]:
        """Returns each metric's value, by its name in the records."""
        values = {f"{p}_{n}": metrics[n].compute(t) for (p, n), t in self.statistics.items() if p}
        if _ATTACK in self.statistics:
            values["attack_success"] = ratio(self.statistics[_ATTACK])
        # n weights of 1/n sum a hair off, and 95% shouldn't read 0.94999…
        shares = ("_accuracy", "attack_success")
        return {n: round(v, 12) if n.endswith(shares) else v for n, v in values.items()}


@dataclass(frozen=True)
class ModelState:
    """The model to evaluate."""

    round: int | None
    """The round that has just ended, unless a hook is asking."""
    x: Tensor
    buffers: Vectors
    predict: Callable[[Any], Any] | None = None
    """Gives the outputs to score from a batch's inputs, in place of the model."""
    is_global: bool = False
    """Whether x is the global weights, which never change, so that a GPU keeps its copy."""


@dataclass(frozen=True)
class Slice:
    """The examples of one split that one task evaluates."""

    split: str
    """train stands for the target's examples, whoever holds them, and helper for the helpers'."""
    indices: Indices
    weights: NDArray[np.float64]
    """Each example's weight in the split's mean."""
    gradient: bool = False
    """Whether the loss's gradient is wanted, rather than the metrics."""
    triggered: bool = False
    """Whether the attack's success is wanted instead."""
    prefix: str = ""
    """What its records' names start with, if not with the split's."""
    by_example: bool = False
    """Whether to keep what `example_hits` gives too."""


def evaluate(worker: Worker, model: ModelState, part: Slice) -> Scores:
    """Returns the slice's stats for each metric."""
    with attributed_errors(_place(model, part)):
        _load(worker, model, part)
        score = _attack_successes if part.triggered else _scores
        each = _gradients(worker, part) if part.gradient else score(worker, model, part)
        scores = sum(each, Scores()).on_host()
        worker.check_state()
        return scores


@torch.no_grad()
def example_hits(worker: Worker, model: ModelState, part: Slice) -> Tensor:
    """Returns [2, examples]: how many of each one's targets are predicted, and how many it has.

    Under a collate function, only the sums over examples of equal weight are right.
    """
    found = torch.empty(2, len(part.indices), dtype=torch.float64)
    with attributed_errors(_place(model, part)):
        _load(worker, model, part)
        for places, batch in batches_of(worker, part, worker.plan.scoring_size):
            if worker.learner.criterion.built_in == "model":
                predictions = _scored_by_model(worker, batch).predictions
            else:
                output = _output(worker, model, batch)
                predictions = Predictions.of(output, batch.targets, worker.learner.criterion)
            found[:, places] = hits(predictions, len(batch)).cpu()
    return found


def _place(model: ModelState, part: Slice) -> str:
    when = "for a hook" if model.round is None else f"after round {model.round}"
    return f"on the {part.split} examples {when}"


def _load(worker: Worker, model: ModelState, part: Slice) -> None:
    worker.begin(training=False)
    if model.is_global:
        worker.uploads.begin(model, model.x)
        worker.network.load(worker.uploads(model.x))
    else:
        worker.network.load(model.x.to(worker.device))
    worker.network.load_buffers(model.buffers)
    seed_globals(derive(worker.trial.seed, Purpose.EVALUATION, int(part.indices[0])), worker.device)


def _examples(worker: Worker, part: Slice) -> Examples:
    problem = worker.problem
    objectives = {"train": problem.target.examples, "helper": problem.helper.examples}
    return (problem.data.splits() | objectives)[part.split]


def batches_of(worker: Worker, part: Slice, size: int) -> Iterator[tuple[Tensor, Batch]]:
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
    if model.predict:
        return model.predict(batch.inputs)
    if worker.outputs and (found := worker.outputs(model.x, model.buffers, batch)) is not None:
        return found
    with learner.purity.guarded():
        own_loss = learner.criterion.built_in == "model"
        return learner.losses(batch)[0] if own_loss else learner.output(batch.inputs)


@torch.no_grad()
def _scores(worker: Worker, model: ModelState, part: Slice) -> Iterator[Scores]:
    prefix = part.prefix or part.split
    metrics = {"loss": worker.metrics["loss"]} if prefix == "train" else worker.metrics
    for scored in _scored_batches(worker, model, part):
        found = {(prefix, name): _statistics(name, m, scored) for name, m in metrics.items()}
        if part.by_example:
            found[HITS] = Statistics(kept=(hits(scored.predictions, len(scored.weights)),))
        yield Scores(found)


def _scored_batches(worker: Worker, model: ModelState, part: Slice) -> Iterator[Scored]:
    criterion = worker.learner.criterion
    batches = (batch for _, batch in batches_of(worker, part, worker.plan.scoring_size))
    if criterion.built_in == "model":
        return (_scored_by_model(worker, batch) for batch in batches)
    outputs: Iterator[tuple[Any, Batch]] = ((_output(worker, model, b), b) for b in batches)
    if worker.plan.scores_whole_splits:
        form = _examples(worker, part).form
        known = form.padded_targets or (criterion.takes_classes and not form.labelled)
        outputs = gathered(outputs, criterion.ignored if known else None, partial(_adds_up, worker))
    return (_scored(worker, output, batch) for output, batch in outputs)


def _scored_by_model(worker: Worker, batch: Batch) -> Scored:
    """Takes a batch through a model that returns its own loss."""

    def forward() -> tuple[Any, Tensor]:
        with worker.learner.purity.guarded():
            return worker.learner.losses(batch)

    with LossCalls() as calls:
        output, loss = forward()
    return _of(worker, output, batch, loss, calls.of_classes, lambda: forward()[1])


def _scored(worker: Worker, output: Any, batch: Batch) -> Scored:
    """Takes the model's output through the loss."""
    learner = worker.learner

    def loss_of() -> Tensor:
        # A loss of the user's may write to its arguments, which the metrics have yet to read.
        own = not (learner.criterion.built_in or learner.criterion.is_torchs)
        given = output, batch.targets
        with learner.autocast(), learner.criterion.checks(), learner.purity.guarded():
            copies = map_tensors(Tensor.clone, given) if own else given
            return learner.criterion.of(copies[0], copies[1], len(batch))

    tokens = any(metric.reads == "tokens" for metric in worker.metrics.values())
    calls = LossCalls()
    with calls if tokens or worker.plan.loss_may_compare else nullcontext():
        loss = loss_of()
    return _of(worker, output, batch, loss, calls.of_classes, loss_of)


def _of(
    worker: Worker,
    output: Any,
    batch: Batch,
    loss: Tensor,
    calls: list[ClassCall],
    loss_again: Callable[[], Tensor],
) -> Scored:
    criterion, module = worker.learner.criterion, worker.network.module
    return Scored(output, batch.targets, batch.weights, loss, criterion, module, calls, loss_again)


def _adds_up(worker: Worker, whole: tuple[Any, Batch], pieces: list[tuple[Any, Batch]]) -> bool:
    """Returns whether the loss of the whole is the mean of its pieces' losses."""
    at_once, *each = (Loss().update(_scored(worker, *piece)) for piece in (whole, *pieces))
    return isclose(ratio(at_once), ratio(sum(each[1:], each[0])), rel_tol=1e-4)


def _statistics(name: str, metric: Metric, batch: Scored) -> Statistics:
    try:
        return metric.update(batch)
    except InputError as error:
        reason = str(error).removeprefix("loss: ").replace("it needs", f"{name} needs", 1)
        error.args = (f"evaluation.metrics: {name} doesn't fit this run: {reason}",)
        raise


@torch.no_grad()
def _attack_successes(worker: Worker, model: ModelState, part: Slice) -> Iterator[Scores]:
    """Yields the accuracy on triggered examples, of those whose labels the attacker changes."""
    attack, criterion = worker.trial.pipeline.attack, worker.learner.criterion
    assert attack is not None
    for _, batch in batches_of(worker, part, worker.plan.scoring_size):
        with errors_of(attack, "the attack's trigger"):
            inputs, wanted = attack.trigger(batch.inputs, batch.targets.clone())
            weights = batch.weights * (wanted != batch.targets).reshape(len(batch))
        output = _output(worker, model, Batch(inputs, wanted, weights))
        counts = hits(Predictions.of(output, wanted, criterion), len(batch))
        yield Scores({_ATTACK: Statistics(tuple(counts @ weights))})


def _gradients(worker: Worker, part: Slice) -> Iterator[Scores]:
    """Yields the gradient of each batch's weighted loss.

    Under a loss of the user's, the slice is one client's, and goes through the loss whole.
    """
    learner = worker.learner
    size = len(part.indices) if worker.plan.loss_may_compare else worker.plan.scoring_size
    for _, batch in batches_of(worker, part, size):
        weights = batch.weights.to(worker.problem.model.dtype)
        # cuDNN's recurrent layers have no backward in evaluation mode.
        with without_cudnn(), learner.differentiating(), learner.purity.guarded():
            losses = learner.losses(batch)[1]
            learner.backward((losses * weights).sum())
            gradient = learner.gradient()
        yield Scores({GRADIENT: Statistics((gradient,))})
