"""Secure aggregation's sum of integers. The masks cancel in it exactly, so none is drawn."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from aux_opt import Rows
from aux_opt.pipeline.secure import Quantiser
from aux_opt.rows import DenseRows
from auxfed_client.aggregators.base import Aggregator, Receiver, Senders, Sent, TooFewAnswers
from auxfed_client.randomness import Purpose, generator

TALLY = "/secure tally"
"""Ends the name of a channel's three sums: its rows, their weights and their clipped values."""


@dataclass(frozen=True)
class SecureMean(Aggregator):
    """Σ w_i·row_i/Σ w_i, from integers. w_i is q_i over the `heaviest` client's, or else 1."""

    quantiser: Quantiser
    dtype: torch.dtype
    heaviest: float | None

    linear, hides_rows = False, True

    def encode(self, rows: Rows, senders: Senders) -> Sent:
        return self._encode(rows.dense(), senders, self.quantiser)

    def decode(self, sent: Sent, receiver: Receiver) -> Tensor:
        total, weight = self._sums(sent, receiver, self.quantiser)
        return (total / weight).to(self.dtype)

    def bytes(self, size: int, dtype: torch.dtype) -> tuple[int, int]:
        return math.ceil((size + 1) * self.quantiser.modulus_bits / 8), 0  # one is the weight

    def _encode(self, rows: Tensor, senders: Senders, quantiser: Quantiser) -> Sent:
        total = torch.zeros(rows.shape[1], dtype=torch.int64, device=rows.device)
        tally, top = total.new_zeros(3), 2 * quantiser.half
        delivered = torch.empty_like(rows, dtype=self.dtype)
        for place, (client, number) in enumerate(senders.visits):
            relative = senders.shares[place] / self.heaviest if self.heaviest else 1
            weight = max(1, round(relative * top))
            rng = generator(senders.seed, Purpose.SECURE, number, senders.channel, client)
            uniform = torch.from_numpy(rng.random(len(total))).to(rows.device)
            levels, clipped = quantiser.encode(rows[place].double() * (weight / top), uniform)
            total += levels
            tally[1] += weight
            tally[2] += clipped
            delivered[place] = levels.sub_(quantiser.half).double() * (
                quantiser.step * top / weight
            )
        tally[0] += len(rows)
        senders.delivered = DenseRows(delivered)
        return Sent({senders.channel: total, senders.channel + TALLY: tally})

    def _sums(self, sent: Sent, receiver: Receiver, quantiser: Quantiser) -> tuple[Tensor, float]:
        """Returns Σ w_i·row_i and Σ w_i."""
        if receiver.channel not in sent.sums:
            raise TooFewAnswers
        rows, weight, _ = sent.sums[receiver.channel + TALLY].tolist()
        return quantiser.decode(sent.sums[receiver.channel], rows), weight / (2 * quantiser.half)


@dataclass(frozen=True)
class SecurePrivateMean(SecureMean):
    """Σ row_i/(the rows expected), for rows within client-level privacy's `clip`.

    Rounding moves each value by less than a step. So a row is first clipped to clip − step·√P, and
    its integers are then within the clip. No value can exceed the clip, so nor need the range.
    """

    clip: float
    adapts: bool

    def encode(self, rows: Rows, senders: Senders) -> Sent:
        clip, quantiser = self._scales(senders.clip)
        dense = rows.dense().double()
        room = clip - quantiser.step * math.sqrt(dense.shape[1])
        return self._encode(DenseRows(dense).clipped(room)[0].dense(), senders, quantiser)

    def decode(self, sent: Sent, receiver: Receiver) -> Tensor:
        total, _ = self._sums(sent, receiver, self._scales(receiver.clip)[1])
        return (total / receiver.expected).to(self.dtype)

    def _scales(self, adapted: float | None) -> tuple[float, Quantiser]:
        clip = adapted if adapted and self.adapts else self.clip
        return clip, replace(self.quantiser, range=min(self.quantiser.range, clip))
