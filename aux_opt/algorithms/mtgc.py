"""MTGC (Fang et al., 2024, "Hierarchical Federated Learning with Multi-Timescale Gradient
Correction")."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from aux_opt import Algorithm, Clients, Correction, Rows, Vectors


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
        return state, {"x": x} | (state if follows_global_mean else {})

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        own = clients.state
        saw_mean = clients.last_seen == 1
        saw_period = clients.last_seen <= (clients.round - 1) % self.topology_every
        own["z"].addcdiv_((own["y"] - message["x"]) * saw_mean, own["span"]).mul_(saw_period)
        own["c"].copy_(message.get("c", own["c"]))
        own["y"].copy_(message["x"])
        own["span"].fill_((clients.lr or 1) * self.local_steps)
        return Correction(shift=own["z"] + own["c"])

    def after_send(self, clients: Clients, sent: Mapping[str, Rows]) -> None:
        clients.state["y"] += sent["delta"].dense()  # as its group's mean has it, so that Σ z_i = 0

    def aggregate(self, state: Vectors, received: dict[str, Any]) -> tuple[Vectors, Tensor]:
        if self.context.round % self.topology_every:
            return state, received["delta"]
        gap = received["own"]["x"] + received["own"]["delta"] - received["x"] - received["delta"]
        span = (self.context.lr or 1) * self.local_steps * self.topology_every
        return {"c": state["c"] + gap / span}, received["delta"]
