"""What a trace says of each client: its speeds, and when in each period it is online."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from auxfed_client.data.partition import Indices

Numbers = NDArray[np.float64]

SPEEDS = ("examples_per_second", "download_mbps", "upload_mbps", "latency_seconds")


@dataclass(frozen=True)
class Hours:
    """The intervals in which clients are online. They repeat, and their ends are whole seconds.

    So the clock can be put exactly at one's start, and no rounding leaves it just short.
    """

    period: float
    owners: Indices
    """Sorted. One client's intervals never touch."""
    starts: Numbers
    ends: Numbers
    leaves: Numbers
    """The end again, unless the client stays into the next period. It is infinite for always."""

    @classmethod
    def of(cls, period: float, owners: Indices, starts: Numbers, ends: Numbers) -> "Hours":
        """Joins intervals that touch or overlap. One that ends before it starts wraps around."""
        wraps = ends < starts
        owners = np.concatenate([owners, owners[wraps]])
        starts = np.concatenate([starts, np.zeros(wraps.sum())])
        ends = np.concatenate([np.where(wraps, period, ends), ends[wraps]])
        order = np.lexsort((starts, owners))
        order = order[(ends > starts)[order]]
        owners, starts, shift = owners[order], starts[order], 2 * period * owners[order]
        reached = np.maximum.accumulate(ends[order] + shift) - shift  # within each client's own
        new_owner = np.diff(owners, prepend=-1) > 0
        first = np.flatnonzero(new_owner | (starts > np.roll(reached, 1)))
        owners, starts, ends = owners[first], starts[first], reached[np.roll(first, -1) - 1]
        earliest = owners.searchsorted(owners)
        stays = (ends == period) & (starts[earliest] == 0)
        leaves = np.where(stays, np.where(starts == 0, np.inf, period + ends[earliest]), ends)
        return cls(period, owners, starts, ends, leaves)

    def online(self, now: float) -> Indices:
        return self.owners[self._open(now)]

    def leaving(self, now: float, clients: Indices) -> Numbers:
        """Returns when each client next goes offline, which is now if it is offline already."""
        is_open = self._open(now)
        owners, leaves = np.append(self.owners[is_open], -1), np.append(self.leaves[is_open], 0)
        places = owners[:-1].searchsorted(clients)
        return np.where(owners[places] == clients, now - now % self.period + leaves[places], now)

    def next_opening(self, now: float) -> float:
        """Returns the first start of an interval that is later than now."""
        later = self.starts > now % self.period
        start = np.where(later, self.starts, self.starts + self.period).min()
        return float(now - now % self.period + start)

    def _open(self, now: float) -> NDArray[np.bool_]:
        return (self.starts <= now % self.period) & (now % self.period < self.ends)


@dataclass(frozen=True)
class Trace:
    """A table of the clients' devices, as it has been read."""

    speeds: Numbers
    """[clients, 4], in the order of `SPEEDS`, with NaN where the table says nothing."""
    hours: Hours | None
    """Given unless every client is always online."""
