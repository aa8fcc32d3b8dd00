"""AuxMOM under client-level privacy. This form, `undo`, is the project's own."""

from typing import Literal

from torch import Tensor

from aux_opt import Clients, Correction, Steps, Vectors
from aux_opt.algorithms.auxmom import PerClientAuxMOM
from aux_opt.rows import DenseRows


class PrivateAuxMOM(PerClientAuxMOM):
    """y ← y − η·(∇h_i(y) + m_i), where m_i follows g_f − clip(g_i). It sends y_i − x + Kη·m_i.

    The noise on g_f is the same for all the clients, so no mean would remove it from their moves.
    Here it only bends their paths: each sends the sum of its own steps along its path. g_i is
    clipped as the terms of g_f were, so that the m_i still cancel.

    The probe has spent a share s of the budget, so Δ ← (1 − s)·Δ − s·γ·g_f, with γ the lesser of Kη
    and the ratio of the two clips. Δ then has no more noise than FedAvg's at the same ε.
    """

    def __init__(
        self,
        a: float = 1.0,
        *,
        probe_batch_size: int | Literal["full"],
        local_steps: int | None,
        local_epochs: int | None,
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
        span = self.context.lr * (self.local_steps or self.local_epochs or 1)
        gamma = min(span, self.privacy_clip / self.privacy_probe_clip)
        return {}, received["delta"].lerp(-gamma * state["g_f"], self.privacy_probe_share)
