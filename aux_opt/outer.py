"""Outer steps: how a round's Δ moves the slow weights, x ← x + α·direction.

Lookahead is from Zhang et al. (2019), and the adaptive steps are from Reddi et al. (2021),
"Adaptive Federated Optimization". State goes in and new state comes out.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from aux_opt.algorithms.base import Vectors

_SECOND_MOMENTS: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "adam": lambda u, square, beta2: beta2 * u + (1 - beta2) * square,
    "yogi": lambda u, square, beta2: u - (1 - beta2) * square * torch.sign(u - square),
    "adagrad": lambda u, square, beta2: u + square,
}


def lookahead(x: Tensor, direction: Tensor, alpha: float) -> Tensor:
    """x ← x + α·direction."""
    return x.add(direction, alpha=alpha)


@dataclass(frozen=True)
class OuterStep:
    """`name` is lookahead, momentum, nesterov, adam, yogi or adagrad."""

    name: str
    beta: float
    beta2: float
    tau: float

    def __call__(
        self, state: Vectors, x: Tensor, delta: Tensor, alpha: float
    ) -> tuple[Vectors, Tensor]:
        """The new state and slow weights. The first state is empty."""
        state, direction = self._direction(state, delta)
        return state, lookahead(x, direction, alpha)

    def _direction(self, state: Vectors, delta: Tensor) -> tuple[Vectors, Tensor]:
        if self.name == "lookahead":
            return state, delta
        v = state["v"] if state else torch.zeros_like(delta)
        if self.name in ("momentum", "nesterov"):
            v = self.beta * v + delta
            return {"v": v}, v if self.name == "momentum" else delta + self.beta * v
        u = state["u"] if state else torch.full_like(delta, self.tau**2)
        v = self.beta * v + (1 - self.beta) * delta
        u = _SECOND_MOMENTS[self.name](u, delta**2, self.beta2)
        return {"v": v, "u": u}, v / (u.sqrt() + self.tau)
