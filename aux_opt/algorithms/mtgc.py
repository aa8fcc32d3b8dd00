"""MTGC (Fang et al., 2024, "Hierarchical Federated Learning with Multi-Timescale Gradient
Correction")."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from aux_opt import Algorithm, Clients, Correction, Rows, Vectors


class MTGC(Algorithm):
    """Corrects a hierarchy's clients towards their group, and its groups towards the global mean.

    For client i of group j, whose mean is ȳ_j, in a hierarchy that meets every E rounds:

        y ← y − η·(optimizer(∇h_i(y)) + z_i + c_j)
        z_i ← z_i + (y_i − ȳ_j)/(Kη), after the group's mean
        c_j ← c_j + (ȳ_j − x)/(KEη) and z_i ← 0, after the global mean x

    A client learns ȳ_j as the next round's model, so it skips that update of z_i if it misses the
    round after its own. It never sees the last ȳ_j before a meeting, and is sent c_j in the next
    round instead. One that misses that round keeps its older c_j. It needs `local.steps`, and sends
    two vectors on the backhaul.
    """

    def __init__(self, *, local_steps: int | list[int] | None, topology_every: int) -> None:
        if not isinstance(local_steps, int):
            raise ValueError("every client must take as many steps. Set local.steps, as a number")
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
