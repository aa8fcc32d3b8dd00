"""What every engine offers, and the plain local steps that any fast path must agree with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from aux_opt import Correction, Rows
from aux_opt.rows import DenseRows
from auxfed_client.data.batches import Step
from auxfed_client.engines.optimizers import LocalOptimizer
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.model.learner import Learner
from auxfed_client.model.traits import Traits


class Summary(NamedTuple):
    """A request for Σ weights_i·(y_i − x) and, with `norms`, each ‖y_i − x‖."""

    weights: Tensor
    norms: bool
    clip: float | None = None
    """What each move is clipped to, before it is added."""


@dataclass(frozen=True)
class LocalTraining:
    """The local steps to take for a group of clients, those with the most steps first."""

    x: Tensor
    buffers: ClientBuffers
    """The steps update these."""
    steps: Iterable[Step]
    count: Tensor
    """K_i, on the device."""
    examples: int
    """No client's batches hold more examples than this in all."""
    correction: Correction
    optimizer: LocalOptimizer
    needs_mean_gradient: bool = False
    summary: Summary | None = None
    """Given if nothing else will be asked of the moves."""
    on_step: Callable[[Tensor], None] | None = None
    """Is shown the fast weights, [C, P], before each step. Only `loop` calls it."""


class Moves(Rows):
    """The outcome of a group's local steps: each client's move y_i − x. It is a hook's `Steps`."""

    count: Tensor
    mean_gradient: Tensor | None

    @property
    def moves(self) -> Rows:
        return self

    def delta(self) -> Tensor:
        return self.dense()

    def weighted_delta(self, weights: Tensor) -> Tensor:
        return self.weighted_sum(weights)


@dataclass
class DenseSteps(Moves):
    """Moves that are stored whole, with a row for each client."""

    count: Tensor
    mean_gradient: Tensor | None
    _delta: Tensor

    def dense(self) -> Tensor:
        return self._delta.clone()  # a hook may write to it

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return weights @ self._delta

    def norms(self) -> Tensor:
        return DenseRows(self._delta).norms()


class Engine(ABC):
    """A way to take clients' gradients and local steps.

    `decay` is the λ that is part of every gradient.
    """

    def __init__(self, learner: Learner, decay: float, traits: Traits) -> None:
        self.learner, self.network = learner, learner.network
        self.decay, self.traits = decay, traits

    @abstractmethod
    def groups(self, clients: int) -> list[slice]:
        """Returns which of a chunk's clients are advanced together."""

    @abstractmethod
    def forget(self) -> None:
        """Drops whatever it has learnt about the model's code."""

    @abstractmethod
    def data_gradient(
        self, weights: Tensor, step: Step, buffers: ClientBuffers, keep: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns each client's loss [C] and its gradient [C, P], without decay, at [C, P] or [P].

        With `keep`, what the forward pass does to the buffers and to the weights lasts.
        """

    def gradient(
        self, weights: Tensor, step: Step, buffers: ClientBuffers, keep: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Returns each client's loss and ∇h_i."""
        loss, gradient = self.data_gradient(weights, step, buffers, keep)
        return loss, gradient.add_(weights, alpha=self.decay) if self.decay else gradient

    def gradient_rows(
        self, points: Sequence[tuple[float, Tensor]], step: Step, buffers: ClientBuffers
    ) -> Iterator[tuple[Tensor, Rows]]:
        """Yields Σ coefficient·gradient over the points, without decay, a few clients at a time.

        With each come their losses at the first point.
        """
        found = [(c, *self.data_gradient(at, step, buffers, keep=False)) for c, at in points]
        yield found[0][1], DenseRows(torch.stack([c * rows for c, _, rows in found]).sum(0))

    def weighted_probe(
        self, x: Tensor, step: Step, buffers: ClientBuffers, weights: Tensor
    ) -> Tensor:
        """Returns Σ weights_i·∇h_i(x), [P]."""
        return weights @ self.gradient(x, step, buffers)[1]

    def train(self, task: LocalTraining) -> tuple[Moves, Tensor]:
        """Takes the local steps. Returns their outcome and each client's mean loss over them."""
        x, correction = task.x, task.correction
        y = x.repeat(len(task.count), 1)
        losses = x.new_zeros(len(y))
        gradient_sum = torch.zeros_like(y) if task.needs_mean_gradient else None
        for number, step in enumerate(task.steps):
            active = slice(len(step.sizes))
            if task.on_step:
                task.on_step(y[active])
            at_x = self.gradient(x, step, task.buffers)[1] if correction.anchor else None
            loss, direction = self.gradient(y[active], step, task.buffers, keep=True)
            losses[active] += loss
            if gradient_sum is not None:
                gradient_sum[active] += direction
            correction.apply_(direction, at_x, y[active], x)
            if correction.first is not None and number == 0:
                direction[:] = correction.first
            task.optimizer.step(y[active], direction)
        mean_gradient = None if gradient_sum is None else gradient_sum.div_(task.count[:, None])
        return DenseSteps(task.count, mean_gradient, y.sub_(x)), losses / task.count
