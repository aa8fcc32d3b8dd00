"""Simulated devices and links: who answers an exchange, and how long the wait is.

Nothing sleeps. Every draw comes from the seed and the client, so all algorithms meet the same
devices and the same absences.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from auxfed_client.data.partition import Indices
from auxfed_client.randomness import Purpose, generator
from auxfed_common.settings.training import SystemSettings

Numbers = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class System:
    """The clients' devices and links."""

    settings: SystemSettings
    seed: int

    def attendance(self, round: int, clients: Indices) -> tuple[Mask, Mask]:
        """Returns who is there at the start of the round, and who is still there at its end."""
        settings = self.settings
        if not (settings.dropout or settings.late_dropout):
            return np.ones(len(clients), bool), np.ones(len(clients), bool)
        draws = [generator(self.seed, Purpose.DROPOUT, round, c).random(2) for c in clients]
        early, late = np.reshape(draws, (-1, 2)).T
        present = early >= settings.dropout
        return present, present & (late >= settings.late_dropout)

    def seconds(self, clients: Indices, down: Numbers, examples: Numbers, up: Numbers) -> Numbers:
        """Returns how long each client takes to receive bytes, take gradients and send bytes."""
        settings = self.settings
        if not settings.has_clock:
            return np.zeros(len(clients))
        draws = [generator(self.seed, Purpose.DEVICES, c).standard_normal(3) for c in clients]
        spreads = settings.speed_spread, settings.link_spread, settings.link_spread
        speed, bandwidth, latency = np.exp(np.reshape(draws, (-1, 3)) * spreads).T
        down, up = down * 8e-6, up * 8e-6  # megabits
        sending = down / (settings.download_mbps or np.inf) + up / (settings.upload_mbps or np.inf)
        computing = examples / (settings.examples_per_second or np.inf) / speed
        return np.asarray(settings.latency_seconds * latency + sending / bandwidth + computing)

    def wait(self, seconds: Numbers, staying: Mask) -> tuple[Mask, float]:
        """Returns who answers in time, and when the coordinator moves on.

        It waits out the deadline for a missing answer. With no deadline it knows who has left.
        """
        deadline = self.settings.deadline_seconds
        answered = staying & (seconds <= (deadline or np.inf))
        if deadline and not answered.all():
            return answered, deadline
        return answered, float(seconds[answered].max(initial=0))
