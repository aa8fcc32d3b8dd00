"""Who takes part in a round, and what it adds up to. The round loop knows only this much of it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aux_opt import Vectors
from auxfed.coordinator.cohorts import Candidates, chosen
from auxfed.coordinator.costs import COSTS, NOBODY, Gauging
from auxfed.coordinator.population import Roles
from auxfed.coordinator.state import CLOCK, Record, State
from auxfed.coordinator.system import System
from auxfed.coordinator.trace import Numbers
from auxfed_client.data.partition import Indices
from auxfed_client.randomness import Purpose, generator
from auxfed_client.workers.job import Job
from auxfed_client.workers.messages import Broadcast, Version

_SELECTOR = "selector/"
MOVING = "moving/"
"""Marks a buffer that first changed during the run, and has travelled since."""


@dataclass(frozen=True)
class Cohort:
    """The visits whose updates a round uses. A client's own are in their order."""

    ids: Indices
    numbers: Indices
    """Which of its client's visits each is."""
    staleness: Indices
    earlier: dict[int, Version] = field(default_factory=dict)
    """What the late ones started from, by their staleness."""

    def __len__(self) -> int:
        return len(self.ids)


class Participation(ABC):
    """The round after `state`, as a real deployment would see it."""

    def __init__(self, job: Job, roles: Roles, system: System, state: State) -> None:
        self._job, self._roles, self._system = job, roles, system
        self._round, self._before = state.round + 1, state.participation
        self._now, self._seconds = state.clock, 0.0
        self._totals = Counter(dict.fromkeys(("exchanges", *COSTS), 0))
        self._generator = generator(job.seed, Purpose.COHORT, self._round)
        self._selector_state = {
            name.removeprefix(_SELECTOR): value.clone()
            for name, value in self._before.items()
            if str(name).startswith(_SELECTOR)
        }
        self._used = 0
        self._began_moving = {name for name in state.buffers if MOVING + name in self._before}
        self.moving = self._began_moving | set(job.traits.moving_buffers)
        """The buffers that training is known to change. No other is sent."""
        self.cohort = NOBODY
        """Who has been drawn for an update, and is still to be asked for it."""
        self.probed = self.trained = NOBODY
        """Who has sent a part of g_f, and who an update, once for each time."""

    def draw(self, broadcast: Broadcast, losses: Callable[[Indices], Numbers]) -> None:  # noqa: B027
        """Chooses whom to ask, if a round does that first. `losses` measures clients at x."""

    def probe(self, broadcast: Broadcast) -> Indices:
        """Returns those who answer an exchange for g_f, ahead of the steps."""
        return NOBODY

    def gauge(self, broadcast: Broadcast, gauging: Gauging) -> Indices:
        """Returns those who send their measurements, of some who have answered the probe."""
        return NOBODY

    @abstractmethod
    def train(self, broadcast: Broadcast) -> tuple[Cohort, Indices]:
        """Returns whose updates arrive, and who sends a part of g_f with them."""

    def add_moving(self, changed: Vectors) -> None:
        """Notes the buffers that this round's clients changed. They sent any new one unasked."""
        new = changed.keys() - self.moving
        self._totals["bytes_up"] += self._used * sum(changed[name].nbytes for name in new)
        self._totals["exchanges"] = self._totals["exchanges"] or int(bool(new))
        self._began_moving |= new
        self.moving |= new

    def discard(self) -> None:
        """Notes that the round has used none of its updates."""
        if self._used:
            self._totals["unused"] += self._used

    def kept(self) -> dict[Any, Tensor]:
        """Returns what the next round must know of this one."""
        clock = {CLOCK: torch.tensor(self._now, dtype=torch.float64)} if self._now else {}
        selector = {_SELECTOR + name: t.detach() for name, t in self._selector_state.items()}
        return (
            clock | selector | {MOVING + n: torch.tensor(True) for n in sorted(self._began_moving)}
        )

    def record(self) -> Record:
        """Returns the round's totals."""
        clock = {"simulated_seconds": self._seconds} if self._system.settings.has_clock else {}
        totals = {name: round(total) for name, total in self._totals.items()}
        saved = {"bytes_saved": totals.pop("saved_down") + totals.pop("saved_up")}
        return totals | (saved if self._job.pipeline.compressions() else {}) | clock

    def _wait_until(self, time: float) -> None:
        self._now, self._seconds = time, self._seconds + (time - self._now)

    def _selected(self, among: Indices, size: int, losses: Callable[[Indices], Numbers]) -> Indices:
        """Returns the selector's choice of at most `size` clients."""
        assert self._roles.selector
        shown = among.view()
        shown.flags.writeable = False
        candidates = Candidates(
            self._round,
            min(size, len(among)),
            shown,
            np.asarray(self._job.partition.sizes[among]),
            self._generator,
            self._selector_state,
            losses,
            self._system.speeds,
        )
        return chosen(self._roles.selector, candidates)
