"""Client-level privacy: the clip on each row, and the noise on their sum.

Each of the N clients joins a round with probability q = `cohort.size`/N. With the clip C, the noise
multiplier z and the moves u_i = y_i − x:

    Δ = (Σ u_i·min(1, C/‖u_i‖) + N(0, z²C²))/(qN)

Clients count equally, whatever `cohort.weighting` says. The divisor is the expected cohort, and an
empty cohort still gets noise. A run whose cohorts were all empty by chance finishes with a warning.
A message that holds NaN or an infinity counts as zeros. Compression comes after the clip and can
lengthen a message, which is therefore clipped again.

A probe, at each of its points, and SCAFFOLD's control variate go the same way, with
`privacy.probe_clip`. Clients see only the noised g_f, and their own g_i and states stay with them.
"""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from aux_opt import Rows
from aux_opt.pipeline.privacy import Gaussian
from auxfed_client.aggregators.base import Receiver, Senders, Sent, Stage, TooFewAnswers

WITHIN = "/within the clip"
"""Names the sum of two counts: the rows or examples that were within their clip, and all."""


@dataclass(frozen=True)
class Clipped(Stage):
    """Shortens each row to the clip. If it `adapts`, that is the round's."""

    mechanism: Gaussian
    """Its multiplier is that of the simulated noise, which a noise cohort makes smaller."""
    adapts: bool

    def bound(self, adapted: float | None) -> float:
        return adapted if adapted and self.adapts else self.mechanism.clip

    def encode(self, rows: Rows, senders: Senders) -> Sent:
        return self.inner.encode(rows.clipped(self.bound(senders.clip))[0], senders)


@dataclass(frozen=True)
class Private(Clipped):
    """The Gaussian mechanism: clips each row, and adds noise to their mean."""

    counted: bool = False
    """Whether it is the update whose norms give `clipped_fraction`, and steer an adaptive clip."""

    bounds_sensitivity = True

    def encode(self, rows: Rows, senders: Senders) -> Sent:
        rows, within = rows.clipped(self.bound(senders.clip))
        counts = {WITHIN: torch.tensor([int(within.sum()), len(within)])} if self.counted else {}
        return self.inner.encode(rows, senders) + Sent(counts)

    def decode(self, sent: Sent, receiver: Receiver) -> Tensor:
        deviation = self.mechanism.multiplier * self.bound(receiver.clip) / receiver.expected
        noise = receiver.noise().mul_(deviation)
        with suppress(TooFewAnswers):  # an empty cohort still gets noise
            noise += self.inner.decode(sent, receiver)
        return noise

    def bytes(self, size: int, dtype: torch.dtype) -> tuple[int, int]:
        flag = self.counted and self.adapts  # it says whether the row was within the clip
        if self.inner.hides_rows:
            return self.inner.bytes(size + flag, dtype)
        sent, saved = self.inner.bytes(size, dtype)
        return sent + flag, saved
