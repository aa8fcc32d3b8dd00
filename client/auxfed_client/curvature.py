"""The workers' side of a diagnosis: the norms of Hessians, by power iteration."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from auxfed_client.errors import blame
from auxfed_client.evaluation import Snapshot
from auxfed_client.objective import Objective
from auxfed_client.partition import Rows
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_client.sampling import Plan
from auxfed_client.worker import Worker

_MOST_ITERATIONS, _TOLERANCE = 100, 1e-4

Sample = tuple[Rows, NDArray[np.float64]]
"""Rows, and their weights."""


@dataclass(frozen=True)
class Difference:
    """∇²f − ∇²h, each on a sample of its examples. A side without a sample is left out."""

    target: Sample | None = None
    helper: Sample | None = None


def hessian_norm(worker: Worker, snapshot: Snapshot, of: Difference) -> float:
    """The largest eigenvalue in absolute value."""
    job, x = worker.job, snapshot.x.to(worker.device)
    sides = [(1, job.target, of.target), (-1, job.helper, of.helper)]
    # The fused attention and recurrent kernels have no second derivative.
    with (
        blame("while the Hessian was being measured"),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.cudnn.flags(enabled=False),
    ):
        products = [
            (sign, _product(worker, snapshot, objective, sample))
            for sign, objective, sample in sides
            if sample is not None
        ]
        generator = torch.Generator().manual_seed(derive(job.seed, Purpose.DIAGNOSIS))
        v, norm = torch.randn(len(x), generator=generator, dtype=x.dtype).to(x.device), 0.0
        for _ in range(_MOST_ITERATIONS):
            v /= v.norm()
            v = torch.stack([sign * product(v) for sign, product in products]).sum(0)
            before, norm = norm, v.norm().item()
            if not abs(norm - before) > _TOLERANCE * norm:
                break
    return norm


def _product(
    worker: Worker, snapshot: Snapshot, objective: Objective, sample: Sample
) -> Callable[[Tensor], Tensor]:
    """v ↦ ∇²(the weighted loss)·v, as training sees the loss, with fixed dropout masks."""
    network, (rows, weights) = worker.network, sample
    if objective.weights is not None:
        weights = weights * objective.weights[rows]
    parts = np.array_split(
        np.arange(len(rows)), -(-len(rows) // worker.job.traits.examples_at_once())
    )
    plan = Plan.of([(rows, [len(part) for part in parts])], [0])
    batches = [s.batch(0) for s in worker.steps(objective, plan, snapshot.x, snapshot.buffers)]

    def product(v: Tensor) -> Tensor:
        worker.begin(training=True)
        network.load(snapshot.x.to(worker.device))
        total = worker.job.local.coupled_decay * v
        for part, batch in zip(parts, batches, strict=True):
            network.load_buffers(snapshot.buffers)
            seed_globals(batch.seed, worker.device)
            with worker.learner.purity.guarded():
                loss = (worker.learner.losses(batch)[1] * worker.tensor(weights[part])).sum()
                slope = _gradient(loss, network.parameters) @ v
                total += _gradient(slope, network.parameters).detach()
        return total

    return product


def _gradient(value: Tensor, parameters: list[torch.nn.Parameter]) -> Tensor:
    value = value + 0 * parameters[0].square().sum()  # a constant has no graph to go through
    parts = torch.autograd.grad(value, parameters, create_graph=True, materialize_grads=True)
    return torch.cat([part.to_dense().reshape(-1) for part in parts])
