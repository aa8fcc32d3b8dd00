"""The two baselines that show what a helper, and its correction, are worth."""

from typing import Literal

from torch import Tensor

from aux_opt import Algorithm, Clients, Correction, Costs, Probe, Vectors


class Naive(Algorithm):
    """Takes one step along g_f, and then K − 1 uncorrected steps along ∇h_i(y).

    A round takes two exchanges, and two vectors in each direction.
    """

    costs = Costs(free_steps=1)

    def __init__(self, probe_batch_size: int | Literal["full"]) -> None:
        self.probe = Probe(probe_batch_size)

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return state, target

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        return Correction(first=message["x"])


class TargetOnly(Naive):
    """Takes one step along g_f, and uses no helper.

    That step needs no data, so the probe is the round's only exchange.
    """

    steps = 1
