"""The workers' side of an evaluation: weighted sums over a slice of one split."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aux_opt import Vectors
from auxfed_client.errors import blame
from auxfed_client.losses import Measure, accuracy, load_measure
from auxfed_client.partition import Rows
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_client.worker import Worker


@dataclass(frozen=True)
class Snapshot:
    """The model to evaluate."""

    round: int
    x: Tensor
    buffers: Vectors


@dataclass(frozen=True)
class Slice:
    split: str
    """train stands for the target's examples, whoever holds them."""
    rows: Rows
    weights: NDArray[np.float64]
    """Each example's weight in the split's mean."""
    gradient: bool = False
    """Whether the loss's gradient is wanted, rather than the metrics."""


def evaluate(worker: Worker, snapshot: Snapshot, part: Slice) -> Vectors:
    """The slice's share of each metric, under its name in the run's records."""
    sums: Vectors = {}
    measures = _measures(worker, part.split)
    with blame(f"on the {part.split} examples after round {snapshot.round}"):
        for inputs, targets, weights in _pieces(worker, snapshot, part):
            if part.gradient:
                values = {"gradient": _gradient(worker, inputs, targets, weights)}
            else:
                with torch.no_grad():
                    output = worker.network.module(inputs)
                    values = {n: weights @ m(output, targets).double() for n, m in measures.items()}
            sums = {name: value + sums.get(name, 0) for name, value in values.items()}
    return {name: value.cpu() for name, value in sums.items()}


@torch.no_grad()
def marks(worker: Worker, snapshot: Snapshot, part: Slice) -> Tensor:
    """The accuracy on each example of the slice."""
    with blame(f"on the {part.split} examples after round {snapshot.round}"):
        pieces = _pieces(worker, snapshot, part)
        return torch.cat([accuracy(worker.network.module(x), y) for x, y, _ in pieces]).cpu()


def _pieces(worker: Worker, snapshot: Snapshot, part: Slice) -> Iterator[tuple[Tensor, ...]]:
    """Loads the model, and gives the inputs, targets and weights that fit through it at once."""
    job, network = worker.job, worker.network
    network.module.eval()
    network.load(snapshot.x.to(worker.device))
    network.load_buffers(snapshot.buffers)
    seed_globals(derive(job.seed, Purpose.EVALUATION, int(part.rows[0])), worker.device)
    size = job.traits.examples_at_once()
    all_weights = torch.tensor(part.weights).to(worker.device)
    feed = worker.feed((job.data.splits() | {"train": job.target.examples})[part.split])
    pieces = zip(torch.tensor(part.rows).split(size), all_weights.split(size), strict=True)
    for rows, weights in pieces:
        yield *feed.plain(rows), weights


def _gradient(worker: Worker, inputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False  # its recurrent layers have no backward in eval mode
    try:
        return worker.loop.piece(inputs, targets, weights.to(worker.job.model.dtype))[1]
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _measures(worker: Worker, split: str) -> dict[str, Measure]:
    measures = {"loss": worker.loop.loss}
    if split != "train":
        for name in worker.job.metrics:
            own = accuracy if name == "accuracy" else load_measure("evaluation.metrics", name)
            measures[name.rpartition(":")[2]] = own
    return {f"{split}_{name}": measure for name, measure in measures.items()}
