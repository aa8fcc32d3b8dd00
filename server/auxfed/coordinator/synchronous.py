"""Rounds that wait: who is asked, and who answers each exchange in time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from auxfed.coordinator.costs import NOBODY, RECEIVED, CostModel, Gauging, Prices, duration, work
from auxfed.coordinator.participation import Cohort, Participation
from auxfed.coordinator.population import Roles
from auxfed.coordinator.state import State
from auxfed.coordinator.system import Mask, System
from auxfed.coordinator.trace import Numbers
from auxfed_client.data.partition import Indices
from auxfed_client.randomness import Purpose, generator
from auxfed_client.workers.job import Job
from auxfed_client.workers.messages import Broadcast

_CURRENT = "current"
"""The clients that had the last round's weights, and so need only their compressed change."""


class Synchronous(Participation):
    """A round whose exchanges each last until their answers are in."""

    def __init__(self, job: Job, roles: Roles, system: System, state: State) -> None:
        super().__init__(job, roles, system, state)
        self._current = self._before[_CURRENT].numpy() if _CURRENT in self._before else NOBODY
        self._probing = NOBODY
        """Who is still to be asked for a part of g_f."""
        self._holding = self._reached = NOBODY
        """Who has been sent the weights for a loss, and for anything."""
        self._probe_began = self._now

    def draw(self, broadcast: Broadcast, losses: Callable[[Indices], Numbers]) -> None:
        roles, hours, round = self._roles, self._system.hours, self._round
        while not len(online := self._system.online(self._now, roles.population.ids)):
            assert hours
            self._wait_until(hours.next_opening(self._now))
        if roles.selector:
            self.cohort = self._selected(online, roles.asked, partial(self._ask, broadcast, losses))
        else:
            self.cohort = roles.cohort(round, online if hours else None)
        self._probing = roles.probing(round, self.cohort) if self._job.algorithm.probe else NOBODY
        if hours:
            self._totals["online"] = len(online)
        if hours or roles.extra or self._system.settings.loses_updates:
            self._totals["unused"] = len(self.cohort)

    def probe(self, broadcast: Broadcast) -> Indices:
        clients, self._probing = self._probing, NOBODY
        costs = self._prices(broadcast).costs(clients, clients, NOBODY, NOBODY)
        if self._roles.target == "server":  # it holds f, so there is no exchange
            self._totals.update({name: costs[name].sum() for name in ("f_calls", "f_examples")})
            return clients
        self._probe_began = self._now
        self.probed = self._exchange(clients, costs, self.cohort, lasting=False)
        self.cohort = np.setdiff1d(self.cohort, np.setdiff1d(clients, self.probed))
        return self.probed

    def gauge(self, broadcast: Broadcast, gauging: Gauging) -> Indices:
        """Adds to the probe's exchange, unless a client could lose its place by taking longer."""
        clients, prices, system = gauging.clients, self._prices(broadcast), self._system
        costs = prices.gauging(gauging)
        if self._roles.extra or system.hours or system.settings.deadline_seconds:
            return self._exchange(clients, costs, NOBODY, lasting=False)
        self._totals.update({name: each.sum() for name, each in costs.items()})
        probe = prices.costs(clients, clients, NOBODY, NOBODY)
        seconds = system.seconds(
            clients, *work({name: probe[name] + costs[name] for name in costs})
        )
        self._wait_until(max(self._now, self._probe_began + seconds.max()))
        return clients

    def train(self, broadcast: Broadcast) -> tuple[Cohort, Indices]:
        cohort, probing = self.cohort, self._probing
        if self._job.algorithm.costs.uploads == 0:
            self.trained, self.probed = cohort, np.union1d(self.probed, probing)
        elif self._roles.target == "server" and len(probing):
            probing = self.probe(broadcast)
            return self.train(broadcast)[0], probing
        else:
            clients = np.union1d(cohort, probing)
            costs = self._prices(broadcast).costs(clients, probing, cohort, self.probed)
            answered = self._exchange(clients, costs, cohort, lasting=True)
            self.trained, probing = (np.intersect1d(answered, ids) for ids in (cohort, probing))
            self.probed = np.union1d(self.probed, probing)
        self._used = len(self.trained)
        if "unused" in self._totals:
            self._totals["unused"] -= self._used
        zeros = np.zeros_like(self.trained)
        return Cohort(self.trained, zeros + self._round, zeros), probing

    def kept(self) -> dict[Any, Tensor]:
        current = {_CURRENT: torch.tensor(self._reached)} if self._job.pipeline.broadcast else {}
        return super().kept() | current

    def _prices(self, broadcast: Broadcast) -> CostModel:
        return CostModel(self._job, broadcast, self.moving, self._current, self._holding)

    def _ask(
        self, broadcast: Broadcast, losses: Callable[[Indices], Numbers], clients: Indices
    ) -> Numbers:
        """Returns each client's loss at x, or NaN if it doesn't answer."""
        answered = self._exchange(clients, self._prices(broadcast).queries(clients), NOBODY, False)
        self._holding, found = np.union1d(self._holding, answered), np.full(len(clients), np.nan)
        found[np.isin(clients, answered)] = np.nan_to_num(
            losses(answered), nan=np.inf, posinf=np.inf
        )
        return found

    def _exchange(self, clients: Indices, costs: Prices, cohort: Indices, lasting: bool) -> Indices:
        """Returns who answers in time. All who are present are sent to, whether they do or not.

        A `lasting` exchange is one that a late dropout doesn't see the end of. The coordinator
        waits out the deadline for a missing answer. With no deadline it knows when a client leaves.
        """
        if not len(clients):
            return clients
        system, deadline = self._system, self._system.settings.deadline_seconds
        seconds = duration(system, clients, *work(costs))
        sends = bool(costs["bytes_down"].any() or costs["bytes_up"].any())
        online_for = system.leaving(self._now, clients) - self._now
        present, staying = system.attendance(self._round, clients)
        present = present & (online_for > 0)
        cut_off = present & (seconds > online_for)
        answered = (
            present & ~cut_off & (staying | (not lasting)) & (seconds <= (deadline or np.inf))
        )
        awaited = self._awaited(clients, cohort, seconds, answered)
        answered &= awaited
        waited = float(np.minimum(seconds, online_for)[answered | awaited & cut_off].max(initial=0))
        if deadline and (awaited & ~answered).any():
            waited = deadline if sends else min(deadline, float(seconds[present].max(initial=0)))
        self._now, self._seconds = self._now + waited, self._seconds + waited
        if self._job.pipeline.broadcast:
            self._reached = np.union1d(self._reached, clients[present])
        self._totals["exchanges"] += sends
        for name, each in costs.items():
            self._totals[name] += each[present if name in RECEIVED else answered].sum()
        return clients[answered]

    def _awaited(self, clients: Indices, cohort: Indices, seconds: Numbers, answered: Mask) -> Mask:
        """Returns who is waited for: of an over-selected cohort, only the first to answer."""
        size = self._roles.cohort_size
        if not self._roles.extra or ((racing := np.isin(clients, cohort)) & answered).sum() < size:
            return np.ones(len(clients), bool)
        ties = generator(self._job.seed, Purpose.TIES, self._round).permutation(len(clients))
        order = np.lexsort((ties, seconds))
        racing[order[(racing & answered)[order]][:size]] = False
        return ~racing
