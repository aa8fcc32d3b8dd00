"""AuxMOM (Chayti and Karimireddy, "Optimization with Access to Auxiliary Information")."""

from typing import Literal

import torch
from torch import Tensor

from aux_opt.algorithms.base import Algorithm, Clients, Correction, Probe, Vectors


def momentum_(m: Tensor, estimate: Tensor, a: float | Tensor) -> Tensor:
    """m ← (1 − a)·m + a·estimate, in place."""
    return m.lerp_(estimate, a)


class PerClientAuxMOM(Algorithm):
    """G = ∇h_i(y) + m_i, where m_i follows ∇f(x) − ∇h_i(x)."""

    def __init__(self, a: float, probe_batch_size: int | Literal["full"] | None = None) -> None:
        self.a = a
        self.probe = Probe(probe_batch_size, helpers=True)
        self.client_state = ("m",) if a < 1 else ()  # at a = 1 the past has no weight

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return state, {"g_f": target["x"]}

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        g_i = clients.gradients["x"]
        difference = torch.sub(message["g_f"], g_i, out=g_i)
        if not self.client_state:
            return Correction(offset=difference)
        a = torch.full_like(clients.last_seen, self.a, dtype=difference.dtype)
        a = a.masked_fill(clients.last_seen == 0, 1)  # a first visit sets m_i = g_f − g_i
        return Correction(offset=momentum_(clients.state["m"], difference, a))


class SharedAuxMOM(Algorithm):
    """G = ∇h_i(y; ξ) − ∇h_i(x; ξ) + m, where m follows ∇f(x). Clients keep nothing."""

    def __init__(self, a: float, probe_batch_size: int | Literal["full"] | None = None) -> None:
        self.a = a
        self.probe = Probe(probe_batch_size)

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        m = momentum_(state["m"].clone(), target["x"], self.a) if state else target["x"]
        return {"m": m}, {"m": m}

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        return Correction(offset=message["m"], anchor=1)
