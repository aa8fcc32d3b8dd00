"""Synchronous data-parallel training, the baseline that DiLoCo is measured against."""

from typing import Any

from torch import Tensor

from aux_opt import Algorithm, Channel, Clients, Local, Network, State, Vectors


class DataParallel(Algorithm):
    """The clients' gradients are averaged in every step, and one optimizer follows their mean.

    A round is K such steps. There is no outer step.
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
