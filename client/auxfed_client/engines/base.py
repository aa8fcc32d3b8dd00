"""What every engine offers, and the plain local steps that any fast path must agree with."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from aux_opt import Correction, Steps
from auxfed_client.engines.optimizers import LocalOptimizer
from auxfed_client.engines.traits import Traits
from auxfed_client.feed import Batch
from auxfed_client.losses import Measure
from auxfed_client.network import Network


@dataclass(frozen=True)
class Descent:
    """The local steps to take for a group of clients, those with the most steps first."""

    x: Tensor
    batches: Iterable[Batch]
    count: Tensor
    """K_i, on the device."""
    examples: int
    """No client's batches, with their padding, hold more examples than this in all."""
    correction: Correction
    optimizer: LocalOptimizer
    needs_mean_gradient: bool = False


@dataclass
class DenseSteps:
    count: Tensor
    mean_gradient: Tensor | None
    _delta: Tensor

    def delta(self) -> Tensor:
        return self._delta

    def weighted_delta(self, weights: Tensor) -> Tensor:
        return weights @ self._delta


class Engine(ABC):
    """`decay` is the λ that is part of every gradient."""

    def __init__(self, network: Network, loss: Measure, decay: float, traits: Traits) -> None:
        self.network, self.loss, self.decay, self.traits = network, loss, decay, traits

    @abstractmethod
    def groups(self, clients: int) -> list[slice]:
        """Which of a chunk's clients are advanced together."""

    @abstractmethod
    def data_gradient(self, weights: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each client's loss [C] and its gradient [C, P], without decay, at [C, P] or [P]."""

    def gradient(self, weights: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each client's loss and ∇h_i."""
        loss, gradient = self.data_gradient(weights, batch)
        return loss, gradient.add_(weights, alpha=self.decay) if self.decay else gradient

    def probe(self, x: Tensor, batch: Batch) -> Tensor:
        """∇h_i(x), [C, P]. No buffer changes."""
        with self.network.buffers_untouched():
            return self.gradient(x, batch)[1]

    def weighted_probe(self, x: Tensor, batch: Batch, weights: Tensor) -> Tensor:
        """Σ weights_i·∇h_i(x), [P]."""
        return weights @ self.probe(x, batch)

    def descend(self, task: Descent) -> tuple[Steps, Tensor]:
        """The outcome of the steps, and each client's mean loss over them."""
        x, correction = task.x, task.correction
        y = x.repeat(len(task.count), 1)
        losses = x.new_zeros(len(y))
        gradient_sum = torch.zeros_like(y) if task.needs_mean_gradient else None
        for step, batch in enumerate(task.batches):
            active = slice(len(batch.weights))
            at_x = self.probe(x, batch) if correction.anchor else None
            loss, direction = self.gradient(y[active], batch)
            losses[active] += loss
            if gradient_sum is not None:
                gradient_sum[active] += direction
            correction.apply_(direction, at_x, y[active], x)
            if correction.first is not None and step == 0:
                direction[:] = correction.first
            task.optimizer.step(y[active], direction)
        mean_gradient = None if gradient_sum is None else gradient_sum.div_(task.count[:, None])
        return DenseSteps(task.count, mean_gradient, y.sub_(x)), losses / task.count
