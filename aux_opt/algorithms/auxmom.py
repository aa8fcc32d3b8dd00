"""AuxMOM (Chayti and Karimireddy, "Optimization with Access to Auxiliary Information")."""

from typing import Literal

import torch
from torch import Tensor

from aux_opt import Algorithm, Clients, Correction, Costs, Probe, Rows, Steps, Vectors


def momentum_(m: Tensor, estimate: Tensor, a: float | Tensor) -> Tensor:
    """Sets m ← (1 − a)·m + a·estimate, in place."""
    return m.lerp_(estimate, a)


def difference(message: Vectors, clients: Clients, point: str) -> Tensor:
    """Returns d_i = g_f − g_i at one of the probed points, written over g_i."""
    g_i = clients.gradients[point]
    return torch.sub(message[point], g_i, out=g_i)


class PerClientAuxMOM(Algorithm):
    """Corrects each client's gradient with a momentum m_i that follows ∇f(x) − ∇h_i(x).

        m_i ← (1 − a)·m_i + a·(g_f − g_i)
        G = ∇h_i(y) + m_i

    A first visit sets m_i = g_f − g_i. A round takes two exchanges, two vectors in each direction,
    and one gradient besides the K steps.

    With one helper and α = 1, this is the algorithm of the authors' slides. The slides don't spell
    out the case of many helpers, so a momentum for each client is this project's reading. When all
    clients take part, Σ p_i·m_i = 0. The form therefore removes client drift and nothing else, and
    at K = 1 or with a cohort of one it is FedAvg.

    Args:
        a: The weight of the newest g_f − g_i in the momentum. At 1, clients store nothing.
    """

    allows_auto_lr = True

    # a = 1 stores nothing for each client. It would leave the other forms no momentum.
    def __init__(self, a: float = 1.0, *, probe_batch_size: int | Literal["full"]) -> None:
        self.a = a
        self.probe = Probe(probe_batch_size, helpers=True)
        self.client_state = ("m",) if a < 1 else ()  # at a = 1 the past has no weight

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return state, target

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        d = difference(message, clients, "x")
        if not self.client_state:
            return Correction(offset=d)
        a = torch.full_like(clients.last_seen, self.a, dtype=d.dtype)
        a = a.masked_fill(clients.last_seen == 0, 1)  # a first visit sets m_i = g_f − g_i
        return Correction(offset=momentum_(clients.state["m"], d, a))


class SharedAuxMOM(Algorithm):
    """Corrects every client's gradient with one momentum m that follows ∇f(x).

        m ← (1 − a)·m + a·g_f
        G = ∇h_i(y; ξ) − ∇h_i(x; ξ) + m

    The first round sets m = g_f, and clients store nothing. A round takes two exchanges, two
    vectors in each direction, and 2K + 1 gradients. This is the form behind most results in the
    authors' code.

    Args:
        a: The weight of the newest g_f in the momentum.
    """

    costs = Costs(gradients_per_step=2)
    allows_auto_lr = True

    def __init__(self, a: float = 0.7, *, probe_batch_size: int | Literal["full"]) -> None:
        self.a = a
        self.probe = Probe(probe_batch_size)

    def asynchronous(self) -> Algorithm:
        if type(self) is not SharedAuxMOM:  # a subclass has other equations
            return self
        assert self.probe and self.probe.batch_size
        return AsynchronousAuxMOM(self.a, probe_batch_size=self.probe.batch_size)

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        m = momentum_(state["m"].clone(), target["x"], self.a) if state else target["x"]
        return {"m": m}, {"m": m}

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        return Correction(offset=message["m"], anchor=1)


class MovesAuxMOM(Algorithm):
    """Corrects the local optimizer's steps, from the moves of earlier rounds, with no probe.

        m_i ← (1 − a)·m_i + a·(u − u_i)
        y ← y − η·(optimizer(∇h_i(y)) + m_i/2)

    u_i = (x − y_i)/(ηK_i) − m_i/2 is the mean direction that the client's optimizer gave in its
    last round, and u = −Δ/(ηK̄) is the cohort's in the latest round, where K̄ = Σ p_i·K_i. A client
    receives two vectors and sends one.

    This form is the project's own. It is for optimizers such as Adam, which would scale a
    correction of the gradient up to full steps wherever a client's own gradient is small. It knows
    f only through the clients' moves, so it needs the default target and helpers.

    Args:
        a: The weight of the newest u − u_i in the momentum.
    """

    client_state = ("m",)

    def __init__(self, a: float = 0.7) -> None:
        self.a = a

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return state, state

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        m = clients.state["m"]
        if "u" in message:  # `send` has left all of m_i's update but this term
            m.addcmul_((clients.last_seen > 0).to(m.dtype), message["u"], value=self.a)
        return Correction(shift=m / 2)

    def send(self, message: Vectors, clients: Clients, steps: Steps) -> dict[str, Rows]:
        m = clients.state["m"]
        u_i = steps.delta() / (-(clients.lr or 1) * steps.count[:, None]) - m / 2
        momentum_(m, -u_i, self.a)
        return {"delta": steps.moves}

    def aggregate(self, state: Vectors, received: Vectors) -> tuple[Vectors, Tensor]:
        delta = received["delta"]
        return {"u": delta / (-(self.context.lr or 1) * self.context.steps)}, delta


class AsynchronousAuxMOM(Algorithm):
    """Runs the shared form under asynchrony, where a client's probe comes back with its update.

    A client receives m with the weights x_i, steps along G = ∇h_i(y; ξ) − ∇h_i(x_i; ξ) + m, and
    returns g_i = ∇h_i(x_i) with its move. When the buffer is full, m ← (1 − a)·m + a·Σ p_i·g_i,
    with no discount for staleness. Until there is an m, a client's own gradient stands for it.

    This variant is the project's own.
    """

    costs = Costs(gradients_per_step=2)

    def __init__(self, a: float = 0.7, *, probe_batch_size: int | Literal["full"]) -> None:
        self.a = a
        self.probe = Probe(probe_batch_size, helpers=True, with_update=True)

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return state, state

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        return Correction(offset=message.get("m", clients.gradients["x"]), anchor=1)

    def aggregate(self, state: Vectors, received: Vectors) -> tuple[Vectors, Tensor]:
        g_f = received["g_f"]
        m = momentum_(state["m"].clone(), g_f, self.a) if state else g_f
        return {"m": m}, received["delta"]
