"""AuxMVR (Chayti and Karimireddy): AuxMOM with a variance-reduced momentum.

Each probe takes its gradients at this round's x and at the last round's, on one batch.
"""

from typing import Literal

from torch import Tensor

from aux_opt import Clients, Correction, Probe, Vectors
from aux_opt.algorithms.auxmom import PerClientAuxMOM, SharedAuxMOM, difference


def variance_reduced_(m: Tensor, now: Tensor, before: Tensor, keep: float | Tensor) -> Tensor:
    """Sets m ← estimate(x) + (1 − a)·(m − estimate(x_prev)), in place, where `keep` is 1 − a."""
    return m.sub_(before).mul_(keep).add_(now)


def _points(state: Vectors, x: Tensor) -> Vectors:
    return {"x": x, "previous": state["x"]} if state else {"x": x}


class PerClientAuxMVR(PerClientAuxMOM):
    """Corrects each client's gradient with a variance-reduced momentum of d_i = g_f − g_i.

        m_i ← d_i(x) + (1 − a)·(m_i − d_i(x_prev))
        G = ∇h_i(y) + m_i

    A client that missed the last round restarts from d_i(x). A round takes two exchanges, four
    vectors down and three up, and K + 2 gradients.

    Args:
        a: The share of the momentum's error that a round forgets. At 1 this is AuxMOM.
    """

    def __init__(self, a: float = 0.7, *, probe_batch_size: int | Literal["full"]) -> None:
        super().__init__(a, probe_batch_size=probe_batch_size)
        self.probe = Probe(probe_batch_size, helpers=True, points=2 if a < 1 else 1)

    def probe_at(self, state: Vectors, x: Tensor) -> Vectors:
        return _points(state, x)

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return {"x": x} if self.a < 1 else {}, target

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        if "previous" not in message:
            return super().correct(message, clients)
        now, before = difference(message, clients, "x"), difference(message, clients, "previous")
        keep = (clients.last_seen == 1).to(now.dtype) * (1 - self.a)  # absent last round: restart
        return Correction(offset=variance_reduced_(clients.state["m"], now, before, keep))


class SharedAuxMVR(SharedAuxMOM):
    """Corrects every client's gradient with one variance-reduced momentum of g_f.

        m ← g_f(x) + (1 − a)·(m − g_f(x_prev))
        G = ∇h_i(y; ξ) − ∇h_i(x; ξ) + m

    A round takes two exchanges, three vectors in each direction, and 2K + 2 gradients.

    Args:
        a: The share of the momentum's error that a round forgets. At 1 this is AuxMOM.
    """

    def __init__(self, a: float = 0.7, *, probe_batch_size: int | Literal["full"]) -> None:
        super().__init__(a, probe_batch_size=probe_batch_size)
        self.probe = Probe(probe_batch_size, points=2 if a < 1 else 1)

    def probe_at(self, state: Vectors, x: Tensor) -> Vectors:
        return _points(state, x)

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        m = target["x"]
        if state:
            m = variance_reduced_(state["m"].clone(), m, target["previous"], 1 - self.a)
        return {"m": m, "x": x} if self.a < 1 else {}, {"m": m}
