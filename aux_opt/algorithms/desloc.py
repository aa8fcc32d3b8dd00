"""DES-LOC (Iacob et al., 2025, "Desynced Low Communication Adaptive Optimizers")."""

from typing import Any

import torch
from torch import Tensor

from aux_opt import Algorithm, Channel, Clients, Local, Vectors

_MOMENTS = "mean", "square"


class DesLoc(Algorithm):
    """Runs local Adam, and averages the weights in each round and each moment at its own period.

    It needs `local.optimizer: adam` or `adamw`, and `local.state: keep`. The moments travel without
    Adam's bias, since clients that missed rounds have taken fewer steps.

    A weight that has no gradient on one client receives the others' first moment without a second,
    and so takes a huge step. If the clients' data differ that much, use equal periods or a larger
    `local.eps`. It hasn't been compared with its authors' code.

    Args:
        periods: The rounds between the means of Adam's first moment, and of its second.
    """

    def __init__(
        self,
        periods: tuple[int, int] = (3, 6),
        *,
        local_optimizer: str,
        local_state: str,
        local_betas: tuple[float, float],
    ) -> None:
        if local_optimizer not in ("adam", "adamw") or local_state != "keep":
            raise ValueError("it needs local.optimizer: adam or adamw, and local.state: keep")
        if min(periods) < 1:
            raise ValueError("algorithm.periods counts rounds, from 1")
        self.periods, self.local_optimizer = periods, local_optimizer
        self.local_state, self.local_betas = local_state, local_betas

    def start(self, x: Tensor) -> Vectors:
        moments = Channel("number", keys=dict.fromkeys(_MOMENTS, len(x)))
        self.channels = {"delta": Channel(), "moments": moments}
        return {}

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return state, state

    def train(self, message: Vectors, clients: Clients, local: Local) -> dict[str, Any]:
        adam, betas = local.optimizer_state, dict(zip(_MOMENTS, self.local_betas, strict=True))
        own = {name: adam[name][:, : len(local.x)] for name in _MOMENTS}

        def bias(name: str) -> Tensor:
            return 1 - betas[name] ** adam["steps"]

        for name, mean in message.items():
            sound = (mean >= 0) | (name != "square")  # an attacker's square may be negative
            own[name].copy_(torch.where(sound, mean * bias(name), own[name]))
        moves, periods = local.descend().moves, zip(_MOMENTS, self.periods, strict=True)
        due = {name: own[name] / bias(name) for name, n in periods if clients.round % n == 0}
        moments = [{name: rows[i] for name, rows in due.items()} for i in range(len(clients.ids))]
        return {"delta": moves, "moments": moments}

    def aggregate(self, state: Vectors, received: dict[str, Any]) -> tuple[Vectors, Tensor]:
        return received["moments"], received["delta"]
