"""Optimizers as chains of transforms, for the clients' steps and for the coordinator's.

A transform takes a direction, which it may overwrite, and returns another. It works on one vector
or on a row for each client, and keeps what it remembers in `step.state`.

>>> import torch
>>> y, state = torch.zeros(2), {}
>>> for number in range(2):
...     y -= chain([Clip(5.0), Momentum(0.5)], torch.tensor([6.0, 8.0]), Step(number, y, y, state))
>>> y
tensor([ -7.5000, -10.0000])

The adaptive server optimizers are from Reddi et al. (2021), "Adaptive Federated Optimization".
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from aux_opt.interface.declarations import Correction, Vectors

Spans = tuple[tuple[int, int | None], ...]
"""Parts of a flat vector, each as where it starts and where it stops."""
WHOLE: Spans = ((0, None),)


class Step(NamedTuple):
    """What a transform may read, besides the direction."""

    number: int
    y: Tensor
    """The weights that are being moved."""
    x: Tensor
    """The weights that were received."""
    state: Vectors
    at_x: Tensor | None = None
    """The gradient at x on the same batch, if a correction needs it."""


class Transform(ABC):
    """One stage of an optimizer."""

    @abstractmethod
    def __call__(self, direction: Tensor, step: Step) -> Tensor: ...

    def state_widths(self, weights: int) -> dict[str, int]:
        """Returns how many numbers it remembers under each name. A client's start at zero."""
        return {}


def chain(transforms: Iterable[Transform], direction: Tensor, step: Step) -> Tensor:
    """Takes a direction through each transform in turn."""
    for transform in transforms:
        direction = transform(direction, step)
    return direction


@dataclass(frozen=True)
class Corrected(Transform):
    """Applies a `Correction` to the first `shared` weights' part of a gradient."""

    correction: Correction
    shared: int

    def __call__(self, direction: Tensor, step: Step) -> Tensor:
        c, shared = self.correction, (..., slice(self.shared))
        g = direction[shared]
        if c.first is not None and step.number == 0:
            g.copy_(c.first)
            return direction
        if c.scale != 1:
            g *= c.scale
        if step.at_x is not None:
            g.sub_(step.at_x[shared], alpha=c.anchor)
        if c.proximal:
            g.add_(step.y[shared] - step.x[shared], alpha=c.proximal)
        if c.offset is not None:
            g += c.offset if c.offset.ndim == 1 else c.offset[: len(g)]
        return direction


@dataclass(frozen=True)
class Masked(Transform):
    """Zeroes the direction where `still` is true."""

    still: Tensor

    def __call__(self, direction: Tensor, step: Step) -> Tensor:
        return direction.masked_fill_(self.still, 0)


@dataclass(frozen=True)
class Clip(Transform):
    """Shortens a direction that is longer than the bound."""

    bound: float

    def __call__(self, direction: Tensor, step: Step) -> Tensor:
        norm = torch.linalg.vector_norm(direction, dim=-1, keepdim=True)
        return direction.mul_(self.bound / norm.clamp(min=self.bound))


@dataclass(frozen=True)
class Decay(Transform):
    """Adds λ·y, within the spans. After `Adam`, that makes AdamW."""

    rate: float = 0.0
    spans: Spans = WHOLE

    def __call__(self, direction: Tensor, step: Step) -> Tensor:
        return self.add_to(direction, step.y)

    def add_to(self, direction: Tensor, y: Tensor, times: float = 1.0) -> Tensor:
        """Adds the decay of y to a direction, in place."""
        for start, stop in self.spans if self.rate else ():
            direction[..., start:stop].add_(y[..., start:stop], alpha=times * self.rate)
        return direction

    def gradient(self, y: Tensor) -> Tensor:
        """Returns the decay of y, as a new tensor."""
        return self.add_to(torch.zeros_like(y), y)


@dataclass(frozen=True)
class Scale(Transform):
    """Multiplies the direction by a factor, within the spans."""

    factor: float
    spans: Spans

    def __call__(self, direction: Tensor, step: Step) -> Tensor:
        for start, stop in self.spans:
            direction[..., start:stop] *= self.factor
        return direction


@dataclass(frozen=True)
class Momentum(Transform):
    """Follows v ← β·v + g or, in Nesterov's form, g + β·v. It must end a chain."""

    beta: float
    nesterov: bool = False

    def __call__(self, direction: Tensor, step: Step) -> Tensor:
        v = _remembered(step, "v", direction)
        torch.add(direction, v, alpha=self.beta, out=v)
        return direction.add_(v, alpha=self.beta) if self.nesterov else v

    def state_widths(self, weights: int) -> dict[str, int]:
        return {"v": weights}


@dataclass(frozen=True)
class Adam(Transform):
    """Follows Adam's direction, with its bias correction, as torch.optim defines it."""

    beta1: float
    beta2: float
    eps: float

    def __call__(self, direction: Tensor, step: Step) -> Tensor:
        count = step.state["steps"].add_(1)
        mean = step.state["mean"].lerp_(direction, 1 - self.beta1)
        square = step.state["square"].lerp_(direction.square_(), 1 - self.beta2)
        spread = (square / (1 - self.beta2**count)).sqrt_().add_(self.eps)
        return (mean / (1 - self.beta1**count)).div_(spread)

    def state_widths(self, weights: int) -> dict[str, int]:
        return {"mean": weights, "square": weights, "steps": 1}


@dataclass(frozen=True)
class RMSprop(Transform):
    """Follows g/(√s + ε), where s ← α·s + (1 − α)·g², as torch.optim defines it."""

    alpha: float
    eps: float

    def __call__(self, direction: Tensor, step: Step) -> Tensor:
        square = step.state["square"].lerp_(direction.square(), 1 - self.alpha)
        return direction.div_(square.sqrt().add_(self.eps))

    def state_widths(self, weights: int) -> dict[str, int]:
        return {"square": weights}


@dataclass(frozen=True)
class Adaptive(Transform):
    """Follows v/(√u + τ), where v ← β·v + (1 − β)·Δ. u starts at τ², and follows `rule`."""

    rule: str
    beta: float
    beta2: float
    tau: float

    def __call__(self, direction: Tensor, step: Step) -> Tensor:
        u, square = _remembered(step, "u", direction, self.tau**2), direction**2
        if self.rule == "adam":
            u.mul_(self.beta2).add_((1 - self.beta2) * square)
        elif self.rule == "yogi":
            u.sub_((1 - self.beta2) * square * torch.sign(u - square))
        else:  # adagrad
            u.add_(square)
        v = _remembered(step, "v", direction).mul_(self.beta).add_((1 - self.beta) * direction)
        return v / (u.sqrt() + self.tau)


def _remembered(step: Step, name: str, like: Tensor, first: float = 0) -> Tensor:
    if name not in step.state:
        step.state[name] = torch.full_like(like, first)
    return step.state[name]


def lookahead(x: Tensor, direction: Tensor, alpha: float) -> Tensor:
    """Returns x + α·direction, as a new tensor (Zhang et al., 2019)."""
    return x.add(direction, alpha=alpha)
