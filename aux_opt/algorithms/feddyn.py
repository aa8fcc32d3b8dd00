"""FedDyn (Acar et al., 2021, "Federated Learning Based on Dynamic Regularization")."""

import torch
from torch import Tensor

from aux_opt import Algorithm, Channel, Clients, Correction, Steps, Vectors


class FedDyn(Algorithm):
    """Adds a dynamic regulariser, in which r_i is the sum of all of the client's moves.

        G = ∇h_i(y) + μ·(y − x + r_i)
        r_i ← r_i + y_i − x
        Δ = Σ p_i·(y_i − x) + Σ q_i·r_i

    The last sum is over all clients. Under asynchrony, r_i follows the discounted move.

    Args:
        mu: μ, the strength of the regulariser.
    """

    client_state = ("r",)
    channels = {"delta": Channel()}

    def __init__(self, mu: float) -> None:
        self.mu = mu

    def start(self, x: Tensor) -> Vectors:
        return {"r": torch.zeros_like(x)}

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        return Correction(offset=self.mu * clients.state["r"], proximal=self.mu)

    def send(self, message: Vectors, clients: Clients, steps: Steps) -> Vectors:
        moves = steps.delta()
        clients.state["r"] += clients.discount * moves  # as the coordinator's r counts them
        return {"delta": moves}

    def aggregate(self, state: Vectors, received: Vectors) -> tuple[Vectors, Tensor]:
        r = state["r"] + received["share"] * received["delta"]  # Σ q_i r_i, over all clients
        return {"r": r}, received["delta"] + r
