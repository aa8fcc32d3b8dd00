"""SCAFFOLD (Karimireddy et al., 2020, "Stochastic Controlled Averaging for Federated Learning")."""

import torch
from torch import Tensor

from aux_opt import Algorithm, Channel, Clients, Correction, Rows, Steps, Vectors


class Scaffold(Algorithm):
    """G = ∇h_i(y) − c_i + c, where c_i is the mean gradient of the client's last steps.

    For plain SGD that is the paper's option II. Unlike its formula, it stays right with momentum.
    """

    client_state = ("c",)
    channels = {"delta": Channel(), "c": Channel("probe")}
    needs_mean_gradient = True

    def start(self, x: Tensor) -> Vectors:
        return {"c": torch.zeros_like(x)}

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return state, state

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        return Correction(offset=message["c"] - clients.state["c"])

    def send(self, message: Vectors, clients: Clients, steps: Steps) -> dict[str, Rows | Tensor]:
        assert steps.mean_gradient is not None
        change = steps.mean_gradient - clients.state["c"]
        clients.state["c"] = steps.mean_gradient
        return {"delta": steps.moves, "c": change}

    def aggregate(self, state: Vectors, received: Vectors) -> tuple[Vectors, Tensor]:
        return {"c": state["c"] + received["share"] * received["c"]}, received["delta"]
