"""The arithmetic of SecAgg+: its quantiser, its threshold and its messages."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

_KEY_BYTES = 32
"""Of a public key, and of a share of a secret."""


@dataclass(frozen=True)
class Quantiser:
    """Maps [−range, range] to the integers 0 to 2^bits − 2, so that 0 is one of the levels.

    The modulus is the least power of two that holds the sum of `clients` rows, so none overflows.
    """

    bits: int
    range: float
    clients: int

    @property
    def half(self) -> int:
        """The integer that stands for 0."""
        return (1 << (self.bits - 1)) - 1

    @property
    def step(self) -> float:
        return self.range / self.half

    @property
    def modulus_bits(self) -> int:
        return (self.clients * 2 * self.half).bit_length()

    def encode(self, values: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Rounds at random, without bias. Also returns how many values were out of range."""
        steps = values.double() / self.step
        clipped = (values.abs() <= self.range).logical_not_().sum()  # NaN is among them
        levels = steps.nan_to_num_(0).add_(uniform).floor_().clamp_(-self.half, self.half)
        return levels.long().add_(self.half), clipped

    def decode(self, total: Tensor, rows: int) -> Tensor:
        """Returns the sum of so many rows' values, in float64, from that of their integers."""
        return (total % (1 << self.modulus_bits) - rows * self.half).double() * self.step


@dataclass(frozen=True)
class Protocol:
    """Each client shares its two secrets with its `neighbours` and itself.

    They stand on a ring in a random order, with half of the neighbours on each side. `threshold`
    is how many shares rebuild a secret, or what fraction of them.
    """

    neighbours: int | Literal["all"]
    threshold: int | float

    def holders(self, clients: int) -> int:
        return clients if self.neighbours == "all" else min(clients, self.neighbours + 1)

    def needed(self, clients: int) -> int:
        """Returns how many holders must stay. It is two or more, since a sum of one is a row."""
        if isinstance(self.threshold, int):
            return self.threshold
        return max(2, math.ceil(round(self.threshold * self.holders(clients), 9)))

    def recovers(self, stayed: Tensor) -> bool:
        """Returns whether every client's secret can be rebuilt. `stayed` is in the ring's order."""
        clients, holders = len(stayed), self.holders(len(stayed))
        totals = torch.cat([stayed, stayed[:holders]]).cumsum(0)
        return clients > 0 and int((totals[holders:] - totals[:clients]).min()) >= self.needed(
            clients
        )

    def traffic(self, clients: int) -> list[tuple[int, int]]:
        """Returns a client's bytes down and up in the four trips, besides the masked vector.

        They are for the keys, the shares, the masked vector and the unmasking.
        """
        others = self.holders(clients) - 1
        counts = (0, 2), (2 * others, 2 * others), (2 * others, 0), (0, others + 1)
        return [(_KEY_BYTES * down, _KEY_BYTES * up) for down, up in counts]
