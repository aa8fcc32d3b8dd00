"""SCAFCOM (Huang, Li and Li, 2024, "Stochastic Controlled Averaging with Compression")."""

from collections.abc import Mapping

import torch
from torch import Tensor

from aux_opt import Algorithm, Clients, Correction, Rows, Steps, Vectors


class Scafcom(Algorithm):
    """Runs SCAFFOLD with a single upload δ_i, which `compression.update` compresses as Q.

        G = ∇h_i(y) − c_i + c
        v_i ← (1 − β)·v_i + β·((x − y_i)/(ηK_i) − c + c_i)
        δ_i = Q(v_i − c_i), and c_i ← c_i + δ_i
        Δ = −ηK̄·(Σ p_i·δ_i + c), and c ← c + (Σ q_i)·Σ p_i·δ_i

    The sums are over the cohort, and K̄ = Σ p_i·K_i. v_i is a momentum of the client's mean
    gradient, and c_i is the sum of what it has sent. A client receives two vectors and sends one.

    Args:
        beta: β, the weight of the newest mean gradient in v_i.
    """

    client_state = ("c", "v")

    def __init__(self, beta: float = 0.2) -> None:
        if not 0 < beta <= 1:
            raise ValueError("algorithm.beta must be in (0, 1]")
        self.beta = beta

    def start(self, x: Tensor) -> Vectors:
        return {"c": torch.zeros_like(x)}

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return state, state

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        return Correction(offset=message["c"] - clients.state["c"])

    def send(self, message: Vectors, clients: Clients, steps: Steps) -> Vectors:
        c_i, v_i = clients.state["c"], clients.state["v"]
        d_i = -steps.delta() / (clients.lr * steps.count[:, None]) - message["c"]
        return {"delta": v_i.lerp_(d_i + c_i, self.beta) - c_i}

    def after_send(self, clients: Clients, sent: Mapping[str, Rows]) -> None:
        clients.state["c"] += clients.discount * sent["delta"].dense()

    def aggregate(self, state: Vectors, received: Vectors) -> tuple[Vectors, Tensor]:
        c, delta = state["c"], received["delta"]
        move = -self.context.lr * self.context.steps * (delta + c)
        return {"c": c + received["share"] * delta}, move
