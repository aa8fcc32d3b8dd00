"""The batched engine on a GPU, where a step's time follows the number of its operations.

The clients' weights are the rows of one tensor, so an update is a few operations for any model. One
more parts the rows into parameters, and one joins their gradients.
"""

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from auxfed_client.capture.graph import Graph
from auxfed_client.data.batches import Step
from auxfed_client.engines.base import Engine, LocalTraining, Moves
from auxfed_client.engines.batched import BatchedEngine
from auxfed_client.engines.graphs import Run
from auxfed_client.engines.loop import LoopEngine
from auxfed_client.engines.weights import Dense, FastWeights, Gradient
from auxfed_client.model.buffers import ClientBuffers


class FlatEngine(BatchedEngine):
    """The batched engine's passes, in the plain local loop."""

    def train(self, task: LocalTraining) -> tuple[Moves, Tensor]:
        return Engine.train(self, task)

    def own_masks(self, weights: Tensor, step: Step, buffers: ClientBuffers) -> list[bool]:
        return [
            bool(run.compiled and run.compiled.graph.random)
            for run in self._runs(step, weights[0], buffers)
            for _ in range(run.clients.start, run.clients.stop)
        ]

    def _parameters(self, weights: Tensor, runs: list[Run]) -> list[FastWeights]:
        """Copies each parameter to memory without gaps, as most rules would otherwise have to.

        A pass without a graph gets the weights themselves, since it may rewrite them.
        """
        shared = weights.ndim == 1 or len(weights) == 1 or weights.stride(0) == 0
        if shared or not all(run.compiled for run in runs):
            return super()._parameters(weights, runs)
        clients, parameters = len(weights), self.network.parameters
        sizes = [parameter.numel() for parameter in parameters]
        parts = [weights.new_empty(clients, size) for size in sizes]
        torch.split_with_sizes_copy(weights, sizes, 1, out=parts)
        each = zip(parts, parameters, strict=True)
        return [Dense(part.view(clients, *parameter.shape)) for part, parameter in each]

    def _flatten(self, gradients: Sequence[Gradient], flat: Tensor) -> None:
        parts = []
        for gradient, parameter in zip(gradients, self.network.parameters, strict=True):
            shape, formed = (len(flat), parameter.numel()), gradient.formed()
            parts.append(flat.new_zeros(shape) if formed is None else formed.reshape(shape))
        torch.cat(parts, 1, out=flat)


def batched_engine(
    loop: LoopEngine, known: Mapping[Hashable, Graph] | None = None
) -> BatchedEngine:
    """Returns the batched engine on PyTorch's kernels, for the loop engine's device."""
    return (BatchedEngine if loop.learner.device.type == "cpu" else FlatEngine)(loop, known)
