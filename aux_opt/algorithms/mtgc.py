"""MTGC (Fang et al., 2024, "Hierarchical Federated Learning with Multi-Timescale Gradient
Correction")."""

from typing import Any

import torch
from torch import Tensor

from aux_opt import Algorithm, Clients, Correction, Rows, Steps, Vectors


class MTGC(Algorithm):
    """y ← y − η·(∇h_i(y) + z_i + c_j), for client i in a hierarchy's group j.

    After the group's mean ȳ_j, z_i ← z_i + (y_i − ȳ_j)/(Kη). After the global mean x, which comes
    every E rounds, c_j ← c_j + (ȳ_j − x)/(KEη) and z_i ← 0. A client learns ȳ_j as the next
    round's model. So it skips an update if it misses that, and is sent c_j once in E rounds.
    """

    def __init__(self, *, local_steps: int | None, topology_every: int) -> None:
        if not local_steps:
            raise ValueError("every client must take as many steps. Set local.steps")
        self.local_steps, self.topology_every = local_steps, topology_every

    def start(self, x: Tensor) -> Vectors:
        zeros = torch.zeros_like(x)
        self.client_state = {"z": zeros, "c": zeros, "y": zeros, "span": x.new_ones(1)}
        return {"c": zeros}

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        follows_global_mean = (self.context.round - 1) % self.topology_every == 0
        return state, state if follows_global_mean else {"x": x}

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        own = clients.state
        if "c" in message:
            own["c"].copy_(message["c"])
            own["z"].zero_()
        else:
            saw_mean = clients.last_seen == 1
            saw_period = clients.last_seen <= (clients.round - 1) % self.topology_every
            own["z"].addcdiv_((own["y"] - message["x"]) * saw_mean, own["span"]).mul_(saw_period)
        return Correction(shift=own["z"] + own["c"])

    def send(self, message: Vectors, clients: Clients, steps: Steps) -> dict[str, Rows]:
        clients.state["y"] = steps.weights()[:, : clients.state["y"].shape[1]]
        clients.state["span"] = (clients.lr or 1) * steps.count[:, None]
        return {"delta": steps.moves}

    def aggregate(self, state: Vectors, received: dict[str, Any]) -> tuple[Vectors, Tensor]:
        if self.context.round % self.topology_every:
            return state, received["delta"]
        own = received["own"]
        turnout = own["share"] / received["share"]  # with it, absences leave Σ c_j at 0
        gap = own["x"] + turnout * own["delta"] - received["x"] - received["delta"]
        span = (self.context.lr or 1) * self.context.steps * self.topology_every
        return {"c": state["c"] + gap / span}, received["delta"]
