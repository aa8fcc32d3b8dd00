"""Mime and MimeLite with momentum (Karimireddy et al., 2021, "Breaking the centralized barrier").

The server's momentum s stays fixed through the local steps.
"""

import torch
from torch import Tensor

from aux_opt import Algorithm, Clients, Correction, Costs, Probe, Vectors


class _ServerMomentum(Algorithm):
    def __init__(self, beta: float) -> None:
        if beta == 1:
            raise ValueError("algorithm.beta must be below 1")
        self.beta = beta

    def start(self, x: Tensor) -> Vectors:
        return {"s": torch.zeros_like(x)}

    def _refreshed(self, state: Vectors, g_f: Tensor) -> Vectors:
        return {"s": (1 - self.beta) * g_f + self.beta * state["s"]}


class Mime(_ServerMomentum):
    """Takes variance-reduced local steps under the server's momentum s.

        G = (1 − β)·[∇h_i(y; ξ) − ∇h_i(x; ξ) + g_f] + β·s
        s ← (1 − β)·g_f + β·s, after the round

    The probe takes all of a client's examples. A round takes two exchanges, two vectors in each
    direction, and 2K + 1 gradients.

    Args:
        beta: β, the decay of the momentum.
    """

    probe = Probe("full")
    costs = Costs(gradients_per_step=2)

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        state = self._refreshed(state, target["x"])
        return state, state  # the constant part of G, (1 − β)·g_f + β·s, is the next s

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        return Correction(offset=message["s"], scale=1 - self.beta, anchor=1 - self.beta)


class MimeLite(_ServerMomentum):
    """Takes plain local steps under the server's momentum s.

        G = (1 − β)·∇h_i(y) + β·s
        s ← (1 − β)·g_f + β·s, after the round

    The probe takes all of a client's examples, and travels with the update. A round takes one
    exchange, two vectors in each direction, and K + 1 gradients.

    Args:
        beta: β, the decay of the momentum.
    """

    probe = Probe("full", with_update=True)

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return state, state

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        return Correction(offset=self.beta * message["s"], scale=1 - self.beta)

    def aggregate(self, state: Vectors, received: Vectors) -> tuple[Vectors, Tensor]:
        return self._refreshed(state, received["g_f"]), received["delta"]
