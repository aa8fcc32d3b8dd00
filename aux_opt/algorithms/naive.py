"""The two baselines that show what a helper, and its correction, are worth."""

from typing import Literal

from torch import Tensor

from aux_opt import Algorithm, Clients, Correction, Costs, Probe, Vectors


class Naive(Algorithm):
    """G = g_f for the first step, and then ∇h_i(y): the helper without a correction."""

    costs = Costs(free_steps=1)

    def __init__(self, probe_batch_size: int | Literal["full"]) -> None:
        self.probe = Probe(probe_batch_size)

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return state, target

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        return Correction(first=message["x"])


class TargetOnly(Naive):
    """G = g_f, for one step: f without a helper. It needs no data, so no exchange either."""

    steps = 1
