"""SCAFFOLD (Karimireddy et al., 2020, "Stochastic Controlled Averaging for Federated Learning")."""

import torch
from torch import Tensor

from aux_opt import Algorithm, Channel, Clients, Correction, Rows, Steps, Vectors


class Scaffold(Algorithm):
    """Corrects each client's gradient with control variates.

        G = ∇h_i(y) − c_i + c

    After the steps, c_i becomes the mean of the K uncorrected gradients, and c stays Σ q_i·c_i. A
    round takes two vectors in each direction.

    For plain SGD this is the paper's option II. Unlike that formula, it stays right under local
    momentum. Flower's SCAFFOLD is then another method, since it adds its correction outside the
    momentum and takes c_i from how far the client moved.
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
