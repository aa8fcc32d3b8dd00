"""The workers' side of a diagnosis: the norms of Hessians, by power iteration."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from aux_opt import Clients, Local, Rows, Vectors
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Indices
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.evaluation.scores import ModelState
from auxfed_client.model.personal import ClientModels
from auxfed_client.numerics import without_cudnn
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import attributed_errors

_MOST_ITERATIONS, _TOLERANCE = 100, 1e-4

Sample = tuple[Indices, NDArray[np.float64]]
"""Indices of examples, and their weights."""


@dataclass(frozen=True)
class Difference:
    """∇²f − ∇²h, each on a sample of its examples. A side without a sample is left out."""

    target: Sample | None = None
    helper: Sample | None = None


def helper_gradient(message: Vectors, clients: Clients, local: Local) -> dict[str, Rows]:
    """The task that returns each g_i."""
    return {"g": local.probe(local.x)}


def hessian_norm(worker: Worker, model: ModelState, of: Difference) -> float:
    """Returns the difference's largest eigenvalue in absolute value."""
    x = model.x.to(worker.device)
    sides = [(1, worker.problem.target, of.target), (-1, worker.problem.helper, of.helper)]
    # The fused attention and recurrent kernels have no second derivative.
    with (
        attributed_errors("while the Hessian was being measured"),
        sdpa_kernel(SDPBackend.MATH),
        without_cudnn(),
    ):
        products = [
            (sign, _product(worker, model, objective, sample))
            for sign, objective, sample in sides
            if sample is not None
        ]
        generator = torch.Generator().manual_seed(derive(worker.trial.seed, Purpose.DIAGNOSIS))
        v, norm = torch.randn(len(x), generator=generator, dtype=x.dtype).to(x.device), 0.0
        for _ in range(_MOST_ITERATIONS):
            v /= v.norm()
            v = torch.stack([sign * product(v) for sign, product in products]).sum(0)
            before, norm = norm, v.norm().item()
            if not abs(norm - before) > _TOLERANCE * norm:
                break
    return norm


def _product(
    worker: Worker, model: ModelState, objective: Objective, sample: Sample
) -> Callable[[Tensor], Tensor]:
    """Returns v ↦ ∇²(the weighted loss)·v, as training sees the loss, with fixed dropout masks."""
    network, (indices, weights) = worker.network, sample
    if objective.weights is not None:
        weights = weights * objective.weights[indices]
    parts = np.array_split(
        np.arange(len(indices)), -(-len(indices) // worker.plan.info.examples_at_once())
    )
    batch_indices = BatchIndices.of([(indices, [len(part) for part in parts])], [0])
    steps = worker.steps(objective, batch_indices, ClientModels(model.x, model.buffers))
    batches = [step.batch(0) for step in steps]

    def product(v: Tensor) -> Tensor:
        worker.begin(training=True)
        network.load(model.x.to(worker.device))
        total = worker.trial.optimizer.coupled.gradient(v)
        for part, batch in zip(parts, batches, strict=True):
            network.load_buffers(model.buffers)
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
