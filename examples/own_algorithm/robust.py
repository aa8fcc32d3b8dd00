"""A robust FedAvg: each client's move is clipped, and Δ is their coordinate-wise median."""

import torch

from aux_opt import Algorithm, Channel, Correction


class ClippedMedian(Algorithm):
    channels = {"moves": Channel()}
    collected = ("moves",)  # the coordinator gets every client's row, instead of their mean

    def __init__(self, radius: float = 1.0, mu: float = 0.0):
        self.radius, self.mu = radius, mu

    def correct(self, message, clients):
        """On the clients, before their steps: add μ·(y − x) to every gradient."""
        return Correction(proximal=self.mu)

    def send(self, message, clients, steps):
        """On the clients, after their steps. There is one row for each."""
        moves = steps.delta()
        lengths = torch.linalg.vector_norm(moves, dim=1, keepdim=True)
        return {"moves": moves * (self.radius / lengths).clamp(max=1)}

    def aggregate(self, state, received):
        """On the coordinator: its new state, and the Δ for the outer step."""
        return state, received["moves"].median(dim=0).values
