"""Synchronous data-parallel training, the baseline that DiLoCo is measured against."""

from typing import Any

from torch import Tensor

from aux_opt import Algorithm, Channel, Clients, Local, Network, State, Vectors


class DataParallel(Algorithm):
    """Averages the clients' gradients in every step, and follows their mean with one optimizer.

    The coordinator clips the mean gradient and steps along it with the local optimizer, whose state
    lasts for the whole run. The section `outer` is ignored. A round is K such steps. Each is an
    exchange with its own latency and a vector in each direction, and none overlaps with computing.
    """

    channels = {"gradient": Channel()}
    splits_steps = True

    def __init__(self, local_steps: int) -> None:
        self.local_steps = local_steps

    def start(self, x: Tensor) -> Vectors:
        if len(x) < self.context.layout.size:
            raise ValueError("there is one model, so model.personal must be empty")
        return {}

    def round(self, state: State, net: Network) -> State:
        cohort = net.sample()
        for k in range(self.local_steps):
            replies = net.exchange(self.train, cohort, x=state.x, steps=range(k, k + 1))
            state.descend(replies.mean("gradient"), k)
        return state

    def train(self, message: Vectors, clients: Clients, local: Local) -> dict[str, Any]:
        return {"gradient": local.gradient()}
