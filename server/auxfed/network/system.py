"""Simulated devices and links: who answers an exchange, and how long the wait is.

Nothing sleeps. Every draw comes from the seed and the client, so all algorithms meet the same
devices and the same absences.

Each client's speed, bandwidth and latency are log-normal around the medians in `system`. In an
exchange it takes its latency, plus its bytes divided by its bandwidth, plus its examples divided by
its speed. A forward pass alone takes a third of a gradient's time. The exchange lasts until the
last answer, or until the deadline if an answer is missing, and `simulated_seconds` is the sum over
a round's exchanges. An exchange in which no byte travels isn't counted and has no latency.

A client that is absent, leaves or misses the deadline changes no state, and the weights p_i are
taken over those who answer. If it leaves after the probe, its gradient stays in g_f. What was sent
to it is counted, and its unfinished work isn't. A round that nobody finishes is recorded with no
clients, and changes nothing.

Where time decides who answers, the clients that would do so by the usual costs are run first. If
their measured costs then change who does, the exchange runs again.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from auxfed.network.trace import Hours, Numbers, Trace
from auxfed_client.data.partition import Indices
from auxfed_client.randomness import Purpose, generator
from auxfed_common.settings.training import SystemSettings

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class System:
    """The clients' devices and links."""

    settings: SystemSettings
    seed: int
    trace: Trace | None = None

    @property
    def hours(self) -> Hours | None:
        return self.trace.hours if self.trace else None

    def attendance(self, rounds: int | Indices, clients: Indices) -> tuple[Mask, Mask]:
        """Returns who is there at the start of a round or a visit, and who still is at its end."""
        settings = self.settings
        if not (settings.dropout or settings.late_dropout):
            return np.ones(len(clients), bool), np.ones(len(clients), bool)
        each = zip(np.broadcast_to(rounds, len(clients)), clients, strict=True)
        draws = [generator(self.seed, Purpose.DROPOUT, *visit).random(2) for visit in each]
        early, late = np.reshape(draws, (-1, 2)).T
        present = early >= settings.dropout
        return present, present & (late >= settings.late_dropout)

    def speeds(self, clients: Indices) -> Numbers:
        """Returns a row for each client: the trace's `SPEEDS`, or else its seeded ones."""
        settings = self.settings
        draws = [_device(self.seed, client) for client in clients.tolist()]
        spreads = settings.speed_spread, settings.link_spread, settings.link_spread
        factors = np.exp(np.reshape(draws, (-1, 3)) * spreads)[:, [0, 1, 1, 2]]
        rates = settings.examples_per_second, settings.download_mbps, settings.upload_mbps
        drawn: Numbers = factors * [*(rate or np.inf for rate in rates), settings.latency_seconds]
        given = self.trace.speeds[clients] if self.trace else drawn
        return np.where(np.isnan(given), drawn, given)

    def seconds(self, clients: Indices, down: Numbers, examples: Numbers, up: Numbers) -> Numbers:
        """Returns how long each client takes to receive bytes, take gradients and send bytes."""
        if not self.settings.has_clock:
            return np.zeros(len(clients))
        speed, download, upload, latency = self.speeds(clients).T
        sending = down * 8e-6 / download + up * 8e-6 / upload  # in megabits
        return np.asarray(latency + sending + examples / speed)

    def leaving(self, now: float, clients: Indices) -> Numbers:
        """Returns when each client goes offline."""
        return self.hours.leaving(now, clients) if self.hours else np.full(len(clients), np.inf)

    def online(self, now: float, clients: Indices) -> Indices:
        """Returns those of the sorted clients that are online."""
        return np.intersect1d(self.hours.online(now), clients, True) if self.hours else clients


@lru_cache(maxsize=2**16)
def _device(seed: int, client: int) -> tuple[float, ...]:
    return tuple(generator(seed, Purpose.DEVICES, client).standard_normal(3).tolist())
