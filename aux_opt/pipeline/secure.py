"""The arithmetic of SecAgg+: its quantiser, its threshold and its messages.

Under SecAgg+, clients mask what they send. The masks cancel exactly, so none is drawn. What is
simulated is the rounding, the rounds that are lost, and the traffic, for every channel and for the
probe.

**The sum.**

1. A client's weight w_i is its number of examples divided by the largest client's, or 1 if all
   weigh the same. It is rounded to `bits` bits, and sent as one more entry.
2. The client multiplies its values by w_i, and clips them to ±`range`.
3. It rounds them at random, without bias, to one of 2^`bits` − 1 levels, of which zero is one.
4. The integers are added modulo the least power of two that holds the largest possible sum, so no
   sum can overflow.
5. The coordinator divides by Σ w_i.

The modulus allows for the most clients that a round can ask, which under Poisson sampling or an
algorithm's own `round` is the population. Counts, such as FedNova's τ, and float buffers have up to
48 bits within ±2²⁰ instead. Integer buffers aren't masked. The record `secure_clipped` counts the
values that were out of range or not finite. The run warns when it first isn't 0, since clipping
biases the mean.

**Lost rounds.** The clients that are present stand on a ring in a random order. Each shares its
secrets with itself and its `neighbours`, of which half are on each side. A secret needs `threshold`
shares, and never fewer than two. If too few of any client's holders stay to the end, the round
changes nothing and its record says `skipped`. A client that is absent from the start has shared
nothing and costs nothing. One that leaves late, misses the deadline or is over-selected counts as
gone. The run warns of a threshold so low that dropouts could cut the ring into pieces, each of
whose sums could be unmasked.

**Traffic.** Each exchange that brings something back takes four trips: keys, shares, the masked
vector, and unmasking. With h holders of each secret, a client's traffic is 32·(7h − 4) bytes,
besides the modulus's bits for each value. On a channel with keys, each client pays for every key
that any client sends. The deadline applies to the masked vector's trip.

**With other features.** Whatever needs single rows is refused, such as a robust rule, a collected
channel, or a hook that reads each client's loss or weight. A channel with keys has a sum for each
key, so a key that only one client sends shows that client's row and weight, as it would in a
deployment. A masked vector can't be compressed, but `compression.broadcast` works as usual. The
records are the simulator's, and still have the clients' losses and scores.

Under client-level privacy the coordinator adds the noise, and so is still trusted. The range is
then at most the clip C. Rounding could lengthen a row by one step in each of its P values, so the
row is first clipped to C − step·√P, and too few `bits` for that are refused. So are late dropouts
and deadlines, since one client could then decide whether a round is lost. No round is lost, even
one whose cohort happens to be a single client.
"""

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
