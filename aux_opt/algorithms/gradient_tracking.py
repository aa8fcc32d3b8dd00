"""Gradient tracking with local steps (Liu, Lin, Koloskova and Stich, 2023), known as K-GT."""

from typing import Any

import torch
from torch import Tensor

from aux_opt import Algorithm, Clients, Correction, Vectors


class GradientTracking(Algorithm):
    """Corrects each node of a graph with c_i, which tracks how it differs from the others.

        y ← y − η·(optimizer(∇h_i(y)) + c_i)
        c_i ← c_i − z_i + Σ W_ij·z_j, where z_i = −Δ_i/(Kη)
        x_i ← Σ W_ij·(x_j + α·Δ_j)

    W is the graph's mixing matrix, and Σ q_i·c_i stays 0 whoever is absent. It needs `local.steps`,
    and each link carries two vectors. It was written from a description of the paper, and hasn't
    been compared with its authors' code.
    """

    def __init__(self, *, local_steps: int | list[int] | None) -> None:
        if not isinstance(local_steps, int):
            raise ValueError("every node must take as many steps. Set local.steps, as a number")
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
