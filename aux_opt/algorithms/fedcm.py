"""FedCM (Xu et al., 2021, "Federated Learning with Client-level Momentum")."""

import torch
from torch import Tensor

from aux_opt import Algorithm, Clients, Correction, Vectors


class FedCM(Algorithm):
    """Mixes every local gradient with the last round's mean direction.

        G = a·∇h_i(y) + (1 − a)·m
        m ← −Δ/(ηK̄), where K̄ = Σ p_i·K_i

    A client receives two vectors and sends one. This was written from a description of the paper,
    and hasn't been compared with its authors' code.

    Args:
        a: The weight of the client's own gradient.
    """

    def __init__(self, a: float = 0.1) -> None:
        self.a = a

    def start(self, x: Tensor) -> Vectors:
        return {"m": torch.zeros_like(x)}

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return state, state

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        return Correction(scale=self.a, offset=(1 - self.a) * message["m"])

    def aggregate(self, state: Vectors, received: Vectors) -> tuple[Vectors, Tensor]:
        delta = received["delta"]
        return {"m": -delta / (self.context.lr * self.context.steps)}, delta
