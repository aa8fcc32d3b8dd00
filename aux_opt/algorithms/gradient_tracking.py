"""Gradient tracking with local steps (Liu, Lin, Koloskova and Stich, 2023), known as K-GT."""

from typing import Any

import torch
from torch import Tensor

from aux_opt import Algorithm, Clients, Correction, Vectors


class GradientTracking(Algorithm):
    """y ← y − η·(∇h_i(y) + c_i), and then c_i ← c_i − z_i + Σ W_ij·z_j, where z_i = −Δ_i/(Kη).

    It runs on a graph, where each node has its own state.
    """

    def __init__(self, *, local_steps: int | None) -> None:
        if not local_steps:
            raise ValueError("every node must take as many steps. Set local.steps")
        self.local_steps = local_steps

    def start(self, x: Tensor) -> Vectors:
        return {"c": torch.zeros_like(x)}

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return state, state

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        return Correction(shift=message["c"])

    def aggregate(self, state: Vectors, received: dict[str, Any]) -> tuple[Vectors, Tensor]:
        span = (self.context.lr or 1) * self.context.steps
        c = state["c"] + (received["own"]["delta"] - received["delta"]) / span
        return {"c": c}, received["delta"]
