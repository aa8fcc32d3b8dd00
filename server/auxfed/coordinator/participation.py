"""Who answers each exchange of a round, and what the round adds up to in costs and in time."""

from dataclasses import fields
from itertools import compress

import numpy as np

from auxfed.coordinator.costs import ClientCost, CostModel
from auxfed.coordinator.state import Record
from auxfed.coordinator.system import Mask, System
from auxfed_client.data.partition import Indices
from auxfed_client.workers.exchanges import Broadcast
from auxfed_client.workers.job import Job

_COSTS = tuple(field.name for field in fields(ClientCost))


class Participation:
    """One round, as a real deployment would see it. It never reads the weights' values.

    `f_on_server` says that the coordinator holds the target's examples, so g_f needs no exchange.
    """

    def __init__(self, job: Job, system: System, f_on_server: bool) -> None:
        self._job, self._system, self._f_on_server = job, system, f_on_server
        self._totals, self._seconds = dict.fromkeys(("exchanges", *_COSTS), 0), 0.0
        self._asked = self._probed = np.zeros(0, np.int64)
        """Who was asked to probe, and who of them answered."""

    def probe(self, broadcast: Broadcast, clients: Indices) -> Indices:
        """Returns those who answer an exchange for g_f."""
        model = CostModel(self._job, broadcast)
        costs = [model.cost(c, probes=True, trains=False, probed_before=False) for c in clients]
        if self._f_on_server:
            self._count(costs, "f_calls", "f_examples")
            return clients
        present, _ = self._system.attendance(broadcast.round, clients)
        self._asked, self._probed = clients, self._exchange(clients, costs, present, present)
        return self._probed

    def train(
        self, broadcast: Broadcast, cohort: Indices, probing: Indices
    ) -> tuple[Indices, Indices]:
        """Returns who sends an update, and who of `probing` sends a part of g_f at that time."""
        cohort = np.setdiff1d(cohort, np.setdiff1d(self._asked, self._probed))
        if not self._job.algorithm.costs.uploads:
            return cohort, probing
        if self._f_on_server and len(probing):
            return self.train(broadcast, cohort, probing[:0])[0], self.probe(broadcast, probing)
        clients, model = np.union1d(cohort, probing), CostModel(self._job, broadcast)
        probes, trains, probed = (set(ids.tolist()) for ids in (probing, cohort, self._probed))
        costs = [
            model.cost(c, probes=c in probes, trains=c in trains, probed_before=c in probed)
            for c in clients.tolist()
        ]
        present, staying = self._system.attendance(broadcast.round, clients)
        answered = self._exchange(clients, costs, present, staying)
        return np.intersect1d(answered, cohort), np.intersect1d(answered, probing)

    def record(self) -> Record:
        """Returns the round's totals."""
        clock = {"simulated_seconds": self._seconds} if self._system.settings.has_clock else {}
        return self._totals | clock

    def _exchange(
        self, clients: Indices, costs: list[ClientCost], present: Mask, staying: Mask
    ) -> Indices:
        """Returns who answers in time. All who are present are sent to, whether they do or not."""
        if not len(clients):
            return clients
        work = np.array([(c.bytes_down, c.f_examples + c.h_examples, c.bytes_up) for c in costs])
        answered, waited = self._system.wait(self._system.seconds(clients, *work.T), staying)
        self._seconds += waited
        self._totals["exchanges"] += 1
        self._count([*compress(costs, present)], "bytes_down")
        self._count([*compress(costs, answered)], *(n for n in _COSTS if n != "bytes_down"))
        return clients[answered]

    def _count(self, costs: list[ClientCost], *names: str) -> None:
        for name in names:
            self._totals[name] += round(sum(getattr(cost, name) for cost in costs))
