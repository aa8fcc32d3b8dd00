"""What every engine offers, and the plain local steps that any fast path must agree with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import aux_opt.transforms as transforms
from aux_opt import Correction, Rows
from aux_opt.rows import DenseRows
from auxfed_client.data.batches import SplitStep, Step
from auxfed_client.engines.optimizers import LocalOptimizer
from auxfed_client.engines.passes import Passes
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.model.info import ModelInfo
from auxfed_client.model.learner import Learner
from auxfed_common.errors import InputError


class Summary(NamedTuple):
    """A request for Σ weights_i·(y_i − x) and, with `norms`, each ‖y_i − x‖."""

    weights: Tensor
    norms: bool
    clip: float | None = None
    """What each move is clipped to, before it is added."""


class Subset(NamedTuple):
    """The only parameters that some steps move."""

    places: frozenset[int]
    """Among the network's parameters."""
    still: Tensor
    """[N]: true for the weights of the others."""


@dataclass(frozen=True)
class LocalTraining:
    """The local steps to take for a group of clients, those with the most steps first."""

    x: Tensor
    """What the moves are measured from: [N], or [C, N] with each client's personal weights."""
    buffers: ClientBuffers
    """The steps update these."""
    steps: Iterable[Any]
    """Each is a `Step`, unless a `source` reads them."""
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
    """Is shown the local weights, [C, P], before each step. Only `loop` calls it."""
    start: Tensor | None = None
    """[C, N], if the clients don't start at x."""
    only: Subset | None = None
    redirect: Callable[[Tensor, Tensor, Step, int], Tensor] | None = None
    """From y, ∇h_i(y), the step and its number, makes what takes that gradient's place."""
    source: Callable[[Tensor, Any], tuple[Tensor, Tensor]] | None = None
    """From y and a step, gives the losses and the gradients, in place of the engine."""
    x_differs: bool = False
    """Whether the rows of x differ in their shared weights too."""
    is_split: bool = False
    """Whether the steps are sums over micro-batches."""

    @property
    def affine_lr(self) -> float | None:
        """η, if each step is affine in the engine's gradients, and so has a fused form."""
        optimizer, opaque = self.optimizer, self.redirect or self.source or self.is_split
        if opaque or optimizer.transforms or optimizer.own:
            return None
        if self.correction.first is not None or self.correction.shift is not None:
            return None
        return None if isinstance(optimizer.lr, Tensor) else optimizer.lr

    @property
    def any_x(self) -> Tensor:
        """The first client's x."""
        return self.x if self.x.ndim == 1 else self.x[0]

    def first_weights(self) -> Tensor:
        """Returns where each client starts, [C, N], which may not be written to."""
        return self.x.expand(len(self.count), -1) if self.start is None else self.start


class Moves(Rows):
    """The outcome of a group's local steps: each client's move y_i − x. It is a hook's `Steps`.

    The moves are those of the shared weights.
    """

    count: Tensor
    mean_gradient: Tensor | None
    personal: Tensor | None = None
    """Each client's personal weights after the steps, if there are any."""
    known_loss: Tensor | None = None
    origin: Tensor
    """x."""
    values: Mapping[str, Any] = {}

    @property
    def loss(self) -> Tensor:
        if self.known_loss is None:
            raise InputError("privacy.level: example doesn't cover steps.loss, which a hook reads")
        return self.known_loss

    @property
    def moves(self) -> Rows:
        return self

    def delta(self) -> Tensor:
        return self.dense()

    def weights(self) -> Tensor:
        shared = self.dense().add_(self.origin)
        return shared if self.personal is None else torch.cat([shared, self.personal], 1)


@dataclass
class DenseSteps(Moves):
    """Moves that are stored whole, with a row for each client."""

    count: Tensor
    mean_gradient: Tensor | None
    _delta: Tensor
    personal: Tensor | None = None

    @classmethod
    def of(
        cls, count: Tensor, mean_gradient: Tensor | None, y: Tensor, x: Tensor, shared: int
    ) -> "DenseSteps":
        """Returns the moves from x to y, which is used up. The first `shared` are shared."""
        mean_gradient = None if mean_gradient is None else mean_gradient[:, :shared]
        personal = y[:, shared:] if shared < y.shape[1] else None
        return cls(count, mean_gradient, y[:, :shared].sub_(x[..., :shared]), personal)

    def dense(self) -> Tensor:
        return self._delta.clone()  # a hook may write to it

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return weights @ self._delta

    def norms(self) -> Tensor:
        return DenseRows(self._delta).norms()


class Engine(ABC):
    """A way to take clients' gradients and local steps.

    `decay` is part of every gradient.
    """

    def __init__(self, learner: Learner, decay: transforms.Decay, info: ModelInfo) -> None:
        self.learner, self.network = learner, learner.network
        self.decay, self.info = decay, info
        self.shared = self.network.layout.shared_size
        self.passes = Passes()
        """Those that it has taken itself, since this was last reset."""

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

    def own_masks(self, weights: Tensor, step: Step, buffers: ClientBuffers) -> list[bool]:
        """Returns which clients' masks a plain pass would get only `as_in_graph`."""
        return [False] * len(step.sizes)

    def take_passes(self) -> Passes:
        """Returns the passes since it was last asked."""
        passes, self.passes = self.passes, Passes()
        return passes

    def gradient(
        self, weights: Tensor, step: Step, buffers: ClientBuffers, keep: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Returns each client's loss and ∇h_i."""
        source = self._accumulated if isinstance(step, SplitStep) else self.data_gradient
        loss, gradient = source(weights, step, buffers, keep)  # type: ignore[arg-type]
        return loss, self.decay.add_to(gradient, weights)

    def _accumulated(
        self, weights: Tensor, step: SplitStep, buffers: ClientBuffers, keep: bool
    ) -> tuple[Tensor, Tensor]:
        losses = weights.new_zeros(len(step.sizes))
        total = weights.new_zeros(len(losses), self.network.size)
        for part, shares in step.parts():
            some = slice(len(shares))
            at = weights if weights.ndim == 1 else weights[some]
            loss, gradient = self.data_gradient(at, part, buffers, keep)
            losses[some].addcmul_(shares, loss)
            total[some].addcmul_(shares[:, None], gradient)
        return losses, total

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
        """Takes the local steps. Returns their outcome and each client's mean loss over them.

        This is the one local loop. An engine may fuse affine steps, and must agree with it.
        """
        y = task.first_weights().repeat(1, 1)
        losses, correct = y.new_zeros(len(y)), transforms.Corrected(task.correction, self.shared)
        gradient_sum = torch.zeros_like(y) if task.needs_mean_gradient else None
        source = task.source or partial(self.gradient, buffers=task.buffers, keep=True)
        still = task.only.still if task.only else None
        for number, step in enumerate(task.steps):
            active = slice(len(step.sizes))
            x = task.x if task.x.ndim == 1 else task.x[active]
            if task.on_step:
                task.on_step(y[active])
            at_x = self.gradient(x, step, task.buffers)[1] if task.correction.anchor else None
            loss, direction = source(y[active], step)
            if task.redirect:
                direction = task.redirect(y[active], direction, step, number)
            losses[active] += loss
            if gradient_sum is not None:
                gradient_sum[active] += direction
            now = transforms.Step(number, y[active], x, {}, at_x)
            task.optimizer.step(direction, now, correct, still)
        mean_gradient = None if gradient_sum is None else gradient_sum.div_(task.count[:, None])
        return DenseSteps.of(task.count, mean_gradient, y, task.x, self.shared), losses / task.count
