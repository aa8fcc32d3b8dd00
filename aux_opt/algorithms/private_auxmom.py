"""AuxMOM under client-level privacy. This form, `undo`, is the project's own."""

from typing import Literal

from torch import Tensor

from aux_opt import Clients, Correction, Steps, Vectors
from aux_opt.algorithms.auxmom import PerClientAuxMOM
from aux_opt.rows import DenseRows


class PrivateAuxMOM(PerClientAuxMOM):
    """Corrects the local steps with a private probe, and takes the correction out of the update.

    The noise on g_f is the same for every client and enters each of their K steps, so no mean would
    remove it from their moves. With the update's clip C and the probe's clip C_p:

    1. m_i follows g_f − g_i·min(1, C_p/‖g_i‖), as in the form `per_client`. Clipping g_i as the
       terms of g_f were clipped lets the m_i cancel.
    2. The client steps y ← y − η·(optimizer(∇h_i(y)) + m_i), and sends u_i = y_i − x + Kη·m_i,
       which is the sum of its own steps along the corrected path.
    3. The coordinator also uses the probe for its step: Δ ← (1 − s)·Δ − s·γ·g_f, where s is the
       probe's share of the budget and γ = min(Kη, C/C_p). Δ then has no more noise than FedAvg's at
       the same ε.

    By default s = 0.2 and C_p = C/(2Kη), so there is nothing to tune beyond FedAvg's settings. Step
    3 is left out under an adaptive clip or `privacy.probe_noise_multiplier`. Under `local.epochs`,
    the epochs stand for K in γ and in C_p. The costs are those of `per_client`.

    **Sensitivity.** Fix the messages released so far, and the rounds for which the other clients
    were drawn. Each other client's g_i, m_i and u_i then follow from those and from its own data.
    So one client's presence changes each sum by its own clipped row alone: by at most C_p in the
    probe and C in the update, whatever that client holds or remembers. One draw decides whether
    both rows are there. Divided by their noises' deviations, they have a joint length of at most
    (z_p⁻² + z⁻²)^½, which is the sampled Gaussian that is accounted for. Step 3 reads only released
    values.

    Args:
        a: The weight of the newest difference in the momentum.
    """

    def __init__(
        self,
        a: float = 1.0,
        *,
        probe_batch_size: int | Literal["full"],
        local_steps: int | list[int] | None,
        local_epochs: int | list[int] | None,
        privacy_clip: float | None,
        privacy_clip_quantile: float | None,
        privacy_probe_clip: float | None,
        privacy_probe_share: float | None,
    ) -> None:
        super().__init__(a, probe_batch_size=probe_batch_size)
        self.local_steps, self.local_epochs = local_steps, local_epochs
        self.privacy_clip, self.privacy_clip_quantile = privacy_clip, privacy_clip_quantile
        self.privacy_probe_clip, self.privacy_probe_share = privacy_probe_clip, privacy_probe_share

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        return {"g_f": target["x"]}, target

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        assert self.privacy_probe_clip
        g_i = DenseRows(clients.gradients["x"])
        clients.gradients["x"] = g_i.clipped(self.privacy_probe_clip)[0].dense()
        return Correction(shift=super().correct(message, clients).offset)

    def send(self, message: Vectors, clients: Clients, steps: Steps) -> dict[str, Tensor]:
        m = clients.state["m"] if self.client_state else clients.gradients["x"]  # d_i is over g_i
        return {"delta": steps.delta().addcmul_(clients.lr * steps.count[:, None], m)}

    def aggregate(self, state: Vectors, received: Vectors) -> tuple[Vectors, Tensor]:
        if not self.privacy_probe_share or self.privacy_clip_quantile is not None:
            return {}, received["delta"]  # the ratio of their noises isn't fixed by a share
        assert self.privacy_clip and self.privacy_probe_clip
        work = self.local_steps or self.local_epochs or 1
        span = self.context.lr * (work if isinstance(work, int) else max(work))
        gamma = min(span, self.privacy_clip / self.privacy_probe_clip)
        return {}, received["delta"].lerp(-gamma * state["g_f"], self.privacy_probe_share)
