"""DES-LOC (Iacob et al., 2025, "Desynced Low Communication Adaptive Optimizers")."""

from typing import Any

from torch import Tensor

from aux_opt import Algorithm, Channel, Clients, Local, Vectors

_MOMENTS = "mean", "square"


class DesLoc(Algorithm):
    """Local Adam. The weights are averaged in each round, and each moment after its own period."""

    def __init__(
        self, periods: tuple[int, int] = (3, 6), *, local_optimizer: str, local_state: str
    ) -> None:
        if local_optimizer not in ("adam", "adamw") or local_state != "keep":
            raise ValueError("it needs local.optimizer: adam or adamw, and local.state: keep")
        if min(periods) < 1:
            raise ValueError("algorithm.periods counts rounds, from 1")
        self.periods, self.local_optimizer, self.local_state = periods, local_optimizer, local_state

    def start(self, x: Tensor) -> Vectors:
        moments = Channel("number", keys=dict.fromkeys(_MOMENTS, len(x)))
        self.channels = {"delta": Channel(), "moments": moments}
        return {}

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return state, state

    def train(self, message: Vectors, clients: Clients, local: Local) -> dict[str, Any]:
        own = {name: local.optimizer_state[name][:, : len(local.x)] for name in _MOMENTS}
        for name, mean in message.items():
            own[name].copy_(mean)
        moves = local.descend().moves
        due = [
            n
            for n, period in zip(_MOMENTS, self.periods, strict=True)
            if not clients.round % period
        ]
        moments = [{name: own[name][place] for name in due} for place in range(len(clients.ids))]
        return {"delta": moves, "moments": moments}

    def aggregate(self, state: Vectors, received: dict[str, Any]) -> tuple[Vectors, Tensor]:
        return received["moments"], received["delta"]
