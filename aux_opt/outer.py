"""Outer steps: how a round's Δ moves the slow weights, x ← x + α·direction.

Lookahead is from Zhang et al. (2019), and the adaptive steps are from Reddi et al. (2021),
"Adaptive Federated Optimization". State goes in and new state comes out.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from aux_opt.algorithms.base import Vectors


def lookahead(x: Tensor, direction: Tensor, alpha: float) -> Tensor:
    """Returns x + α·direction, as a new tensor."""
    return x.add(direction, alpha=alpha)


@dataclass(frozen=True)
class OuterStep:
    """Turns a round's Δ into a direction, and moves the slow weights along it.

    Attributes:
        name: lookahead, momentum, nesterov, adam, yogi or adagrad.
        beta: β, the decay of the momentum v. All but lookahead use it.
        beta2: β₂, the decay of the second moment u in adam and yogi.
        tau: τ, which adam, yogi and adagrad add to √u. Their u starts at τ².
    """

    name: str
    beta: float
    beta2: float
    tau: float

    def __call__(
        self, state: Vectors, x: Tensor, delta: Tensor, alpha: float
    ) -> tuple[Vectors, Tensor]:
        """Returns the new state and slow weights. The first state is empty."""
        state, direction = _DIRECTIONS[self.name](self, state, delta)
        return state, lookahead(x, direction, alpha)

    def _plain(self, state: Vectors, delta: Tensor) -> tuple[Vectors, Tensor]:
        """Follows Δ itself."""
        return state, delta

    def _momentum(self, state: Vectors, delta: Tensor) -> tuple[Vectors, Tensor]:
        """Follows v ← β·v + Δ."""
        v = self.beta * _v(state, delta) + delta
        return {"v": v}, v

    def _nesterov(self, state: Vectors, delta: Tensor) -> tuple[Vectors, Tensor]:
        """Follows Δ + β·v, after v ← β·v + Δ."""
        state, v = self._momentum(state, delta)
        return state, delta + self.beta * v

    def _adam(self, state: Vectors, delta: Tensor) -> tuple[Vectors, Tensor]:
        """Adapts to u ← β₂·u + (1 − β₂)·Δ²."""
        u = _u(state, delta, self.tau)
        u = self.beta2 * u + (1 - self.beta2) * delta**2
        return self._adaptive(state, delta, u)

    def _yogi(self, state: Vectors, delta: Tensor) -> tuple[Vectors, Tensor]:
        """Adapts to u ← u − (1 − β₂)·Δ²·sign(u − Δ²)."""
        u, square = _u(state, delta, self.tau), delta**2
        u = u - (1 - self.beta2) * square * torch.sign(u - square)
        return self._adaptive(state, delta, u)

    def _adagrad(self, state: Vectors, delta: Tensor) -> tuple[Vectors, Tensor]:
        """Adapts to u ← u + Δ²."""
        u = _u(state, delta, self.tau) + delta**2
        return self._adaptive(state, delta, u)

    def _adaptive(self, state: Vectors, delta: Tensor, u: Tensor) -> tuple[Vectors, Tensor]:
        """Follows v/(√u + τ), after v ← β·v + (1 − β)·Δ. There is no bias correction."""
        v = self.beta * _v(state, delta) + (1 - self.beta) * delta
        return {"v": v, "u": u}, v / (u.sqrt() + self.tau)


_DIRECTIONS = {
    "lookahead": OuterStep._plain,
    "momentum": OuterStep._momentum,
    "nesterov": OuterStep._nesterov,
    "adam": OuterStep._adam,
    "yogi": OuterStep._yogi,
    "adagrad": OuterStep._adagrad,
}


def _v(state: Vectors, delta: Tensor) -> Tensor:
    """Returns the momentum so far, which starts at zero."""
    return state["v"] if state else torch.zeros_like(delta)


def _u(state: Vectors, delta: Tensor, tau: float) -> Tensor:
    """Returns the second moment so far, which starts at τ²."""
    return state["u"] if state else torch.full_like(delta, tau**2)
