"""Who answers each exchange of a round, and what the round adds up to in costs and in time."""

import numpy as np
import torch

from aux_opt import Vectors
from auxfed.coordinator.costs import COSTS, CostModel
from auxfed.coordinator.state import Record
from auxfed.coordinator.system import Mask, Numbers, System
from auxfed_client.data.partition import Indices
from auxfed_client.workers.job import Job
from auxfed_client.workers.messages import Broadcast

_NOBODY: Indices = np.zeros(0, np.int64)
_CURRENT = "current"
"""The clients that had the last round's weights, and so need only their compressed change."""


class Participation:
    """One round, as a real deployment would see it. It never reads the weights' values.

    `f_on_server` says that the coordinator holds the target's examples, so g_f needs no exchange.
    `kept` has what the last round's `kept` returned.
    """

    def __init__(self, job: Job, system: System, f_on_server: bool, kept: Vectors) -> None:
        self._job, self._system, self._f_on_server = job, system, f_on_server
        self._totals, self._seconds = dict.fromkeys(("exchanges", *COSTS), 0), 0.0
        self._current = kept[_CURRENT].numpy() if _CURRENT in kept else _NOBODY
        self._asked = self._reached = _NOBODY
        """Who was asked to probe before the steps, and who has been sent the weights."""
        self.probed = self.trained = _NOBODY
        """Who has sent a part of g_f, and who an update."""

    def probe(self, broadcast: Broadcast, clients: Indices) -> Indices:
        """Returns those who answer an exchange for g_f."""
        costs = CostModel(self._job, broadcast, self._current).costs(
            clients, clients, _NOBODY, _NOBODY
        )
        if self._f_on_server:
            for name in ("f_calls", "f_examples"):
                self._totals[name] += round(costs[name].sum())
            return clients
        present, _ = self._system.attendance(broadcast.round, clients)
        self._asked, self.probed = clients, self._exchange(clients, costs, present, present)
        return self.probed

    def train(
        self, broadcast: Broadcast, cohort: Indices, probing: Indices
    ) -> tuple[Indices, Indices]:
        """Returns who sends an update, and who of `probing` sends a part of g_f at that time."""
        cohort = np.setdiff1d(cohort, np.setdiff1d(self._asked, self.probed))
        if not self._job.algorithm.costs.uploads:
            self.trained, self.probed = cohort, np.union1d(self.probed, probing)
            return cohort, probing
        if self._f_on_server and len(probing):
            return self.train(broadcast, cohort, _NOBODY)[0], self.probe(broadcast, probing)
        clients = np.union1d(cohort, probing)
        costs = CostModel(self._job, broadcast, self._current).costs(
            clients, probing, cohort, self.probed
        )
        present, staying = self._system.attendance(broadcast.round, clients)
        answered = self._exchange(clients, costs, present, staying)
        self.trained, with_updates = (np.intersect1d(answered, ids) for ids in (cohort, probing))
        self.probed = np.union1d(self.probed, with_updates)
        return self.trained, with_updates

    def kept(self) -> Vectors:
        """Returns what the next round must know of this one."""
        return {_CURRENT: torch.tensor(self._reached)} if self._job.pipeline.broadcast else {}

    def record(self) -> Record:
        """Returns the round's totals."""
        clock = {"simulated_seconds": self._seconds} if self._system.settings.has_clock else {}
        return self._totals | clock

    def _exchange(
        self, clients: Indices, costs: dict[str, Numbers], present: Mask, staying: Mask
    ) -> Indices:
        """Returns who answers in time. All who are present are sent to, whether they do or not."""
        if not len(clients):
            return clients
        examples = costs["f_examples"] + costs["h_examples"]
        seconds = self._system.seconds(clients, costs["bytes_down"], examples, costs["bytes_up"])
        answered, waited = self._system.wait(seconds, staying)
        self._seconds += waited
        if self._job.pipeline.broadcast:
            self._reached = np.union1d(self._reached, clients[present])
        self._totals["exchanges"] += bool(self._job.size or self._job.shared_buffers)
        for name, each in costs.items():
            counted = present if name == "bytes_down" else answered
            self._totals[name] += round(each[counted].sum())
        return clients[answered]
