"""The workers' side of an evaluation: weighted sums over a slice of one split."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aux_opt import Vectors
from auxfed_client.data.batches import Batch
from auxfed_client.data.examples import Examples
from auxfed_client.data.partition import Indices
from auxfed_client.model.criterion import count_targets, load_metric
from auxfed_client.model.losses import Measure
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_client.workers.gathering import gathered
from auxfed_client.workers.hooks import errors_of
from auxfed_client.workers.messages import Sums
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import attributed_errors

MASS = "/mass"
"""A metric is its sum, over the sum that has this after its name."""


@dataclass(frozen=True)
class ModelState:
    """The model to evaluate."""

    round: int
    x: Tensor
    buffers: Vectors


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


def evaluate(worker: Worker, model: ModelState, part: Slice) -> Sums:
    """Returns the slice's share of each metric, by its name in the records, and of its mass."""
    sums: Vectors = {}
    with attributed_errors(f"on the {part.split} examples after round {model.round}"):
        _load(worker, model, part)
        score = _attack_successes if part.triggered else _scores
        for values in _gradients(worker, part) if part.gradient else score(worker, model, part):
            sums = {name: value + sums.get(name, 0) for name, value in values.items()}
    return Sums(sums).on_host()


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
def _scores(worker: Worker, model: ModelState, part: Slice) -> Iterator[Vectors]:
    job, learner = worker.job, worker.learner
    criterion, metrics = learner.criterion, _metrics(worker, part.split)
    batches = (batch for _, batch in _batches(worker, part, job.scoring_size))
    outputs: Iterator[tuple[Any, Batch]] = ((_output(worker, model, b), b) for b in batches)
    if job.scores_whole_splits:
        form = _examples(worker, part).form
        known = form.padded_targets or (criterion.takes_classes and not form.labelled)
        outputs = gathered(outputs, criterion.ignored if known else None, job.traits.per_example)
    for output, batch in outputs:
        with learner.autocast(), learner.purity.guarded():
            values = {"loss": criterion.of(output, batch.targets, len(batch))}
        values |= {name: metric(output, batch.targets) for name, metric in metrics.items()}
        sums = {}
        for name, value in values.items():
            weights, value = batch.weights, value.double()
            if name == "loss" and criterion.built_in == "model":
                module, ignored = learner.network.module, criterion.ignored
                weights = weights.mean() * count_targets(module, batch.targets, len(batch), ignored)
                value = value.where(weights > 0, 0)
            elif value.shape != weights.shape:
                weights = (weights.sum() / value.numel()).expand_as(value)
            if name == "accuracy":  # it means nothing for an example without a label
                weights, value = weights * ~value.isnan(), value.nan_to_num()
            sums[f"{part.split}_{name}"] = (weights * value).sum()
            sums[f"{part.split}_{name}{MASS}"] = weights.sum()
        yield sums


@torch.no_grad()
def _attack_successes(worker: Worker, model: ModelState, part: Slice) -> Iterator[Vectors]:
    """Yields the accuracy on triggered examples, of those whose labels the attacker changes."""
    attack, accuracy = worker.job.pipeline.attack, worker.learner.criterion.accuracy()
    assert attack is not None
    for _, batch in _batches(worker, part, worker.job.scoring_size):
        with errors_of(attack, "by the attack's trigger"):
            inputs, wanted = attack.trigger(batch.inputs, batch.targets.clone())
            weights = batch.weights * (wanted != batch.targets).reshape(len(batch))
        hits = accuracy(_output(worker, model, Batch(inputs, wanted, weights)), wanted)
        yield {"attack_success": weights @ hits.double(), f"attack_success{MASS}": weights.sum()}


def _gradients(worker: Worker, part: Slice) -> Iterator[Vectors]:
    """Yields the gradient of each batch's weighted loss.

    Under a loss of the user's, the slice is one client's, and goes through the loss whole.
    """
    job, learner = worker.job, worker.learner
    size = len(part.indices) if job.loss_may_compare else job.scoring_size
    for _, batch in _batches(worker, part, size):
        weights = batch.weights.to(job.model.dtype)
        with _without_cudnn(), learner.differentiating(), learner.purity.guarded():
            losses = learner.losses(batch)[1]
            learner.backward((losses * weights).sum())
            gradient = learner.gradient()
        yield {"gradient": gradient}


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Switches cuDNN off, since its recurrent layers have no backward in evaluation mode."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _metrics(worker: Worker, split: str) -> dict[str, Measure]:
    accuracy = worker.learner.criterion.accuracy()
    return {
        name.rpartition(":")[2]: accuracy if name == "accuracy" else load_metric(name)
        for name in (worker.job.metrics if split != "train" else ())
    }
