"""Giving an exchange to the workers: its chunks, and its attackers after its honest clients."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from torch import Tensor

from aux_opt.pipeline.rules import finite_rows
from auxfed.backends.base import Backend
from auxfed.backends.sums import Tree, grafted, halved
from auxfed.coordinator.chunks import client_costs
from auxfed.coordinator.participation import Cohort
from auxfed.coordinator.population import Roles, largest_first
from auxfed.coordinator.store import ClientStore
from auxfed.coordinator.system import Mask
from auxfed.coordinator.trace import Numbers
from auxfed_client.data.partition import Indices
from auxfed_client.workers import probing, training
from auxfed_client.workers.client_scores import client_losses
from auxfed_client.workers.evaluation import ModelState
from auxfed_client.workers.gauging import GRADIENTS
from auxfed_client.workers.groups import kinship
from auxfed_client.workers.job import Job
from auxfed_client.workers.messages import Broadcast, Chunk, Sent, Update, stacked


@dataclass(frozen=True)
class Dispatcher:
    """Runs exchanges on a backend. The clients' new states are staged in `store`."""

    job: Job
    roles: Roles
    chunk_size: int
    store: ClientStore
    backend: Backend

    def probe(self, broadcast: Broadcast, clients: Indices) -> Sent:
        """Returns the clients' gradients at the broadcast's points, as they arrive."""
        store = self.store if self.job.probe_residuals else None
        task = probing.probe_with_state if store else probing.probe
        broadcast = broadcast.without(self.job.first_buffers)

        def run(broadcast: Broadcast, some: Mask | slice) -> Any:
            chunks = self._probe_chunks(clients[some], clients)
            if broadcast.gauges:
                gauges = self._gauge_chunks(np.array(broadcast.gauges))
                if store:
                    secants = self.backend.total(probing.probe, broadcast, gauges)
                    return secants + self.backend.total(task, broadcast, chunks, store)
                chunks = grafted(chunks, gauges)
            return self.backend.total(task, broadcast, chunks, store)

        if self.roles.target != "average":  # whoever holds f is honest
            return run(broadcast, slice(None)) if len(clients) else Sent()
        return self._in_turn(run, broadcast, clients, lambda sent: sent) or Sent()

    def train(self, broadcast: Broadcast, cohort: Cohort) -> Update:
        """Returns the outcome of the cohort's local steps.

        A client that has state and comes again takes its later visit in a later exchange.
        """
        store = self.store if self.job.stored_widths else None
        task = training.train_with_state if store else training.train
        repeats = _repeats(cohort.ids) if store else np.zeros_like(cohort.ids)

        def exchange(broadcast: Broadcast, some: Mask, again: bool) -> Any:
            if again:
                self.store.settle()
            chunks = self._train_chunks(broadcast, cohort, np.flatnonzero(some), again)
            return self.backend.total(task, broadcast, chunks, store)

        def run(broadcast: Broadcast, some: Mask) -> Any:
            turns = range(repeats[some].max() + 1)
            return reduce(add, (exchange(broadcast, some & (repeats == n), n > 0) for n in turns))

        broadcast = replace(broadcast, earlier=cohort.earlier).without(self.job.first_buffers)
        for version in (broadcast.version(), *cohort.earlier.values()) if cohort.earlier else ():
            self.backend.will_resend([version.x, *version.message.values()])
        return self._in_turn(run, broadcast, cohort.ids, lambda update: update.sent) or Update()

    def losses(self, broadcast: Broadcast, clients: Indices) -> Numbers:
        """Returns each client's loss at the slow weights, on all its examples."""
        parts = broadcast.x, broadcast.buffers, broadcast.first_personal
        model, size = ModelState(broadcast.round - 1, *parts), self.chunk_size
        each = [(client, self._personal(client)) for client in clients.tolist()]
        pieces = (each[start : start + size] for start in range(0, len(each), size))
        return np.array(
            [x for some in self.backend.map(client_losses, model, pieces) for x in some]
        )

    def _in_turn(
        self,
        run: Callable[[Broadcast, Mask], Any],
        broadcast: Broadcast,
        clients: Indices,
        sent_in: Callable[[Any], Sent],
    ) -> Any:
        """Runs the honest clients, and then the attackers, who may see what those have sent."""
        attacks = np.isin(clients, self.job.pipeline.attackers)
        broadcast = replace(broadcast, attackers=int(attacks.sum()))
        outcome = None if attacks.all() else run(broadcast, ~attacks)
        if not attacks.any():
            return outcome
        seen = sent_in(outcome).seen if outcome else {}
        rows = {name: finite_rows(stacked(each)) for name, each in seen.items()}
        dishonest = run(replace(broadcast, honest=rows), attacks)
        return outcome + dishonest if outcome else dishonest

    def _probe_chunks(self, clients: Indices, everyone: Indices) -> Tree[Chunk]:
        job, roles = self.job, self.roles
        clients = largest_first(job.target.partition, clients)
        weights = roles.target_clients.weights(clients, everyone)
        if job.pipeline.probe.privacy:
            weights = np.full(len(clients), 1 / roles.probe_size)
        costs = client_costs(job, job.probe_sampler, job.target.partition.sizes[clients])
        keys = -1 - clients  # apart from the steps' states
        tree = self._chunks(costs, ids=clients, keys=keys, weights=weights)
        for chunk in tree.items() if job.personal.width else ():
            chunk.personal.extend(map(self._personal, chunk.ids))
        return tree

    def _gauge_chunks(self, clients: Indices) -> Tree[Chunk]:
        job, clients = self.job, largest_first(self.job.helper.partition, clients)
        costs = GRADIENTS * client_costs(
            job, job.gauge_sampler, job.helper.partition.sizes[clients]
        )
        ids, personal = clients.tolist(), [*map(self._personal, clients.tolist())]
        return halved(
            costs,
            min(self.chunk_size, (len(ids) + 1) // 2),  # so that two workers can share them
            lambda a, b: Chunk(ids[a:b], [], [], personal=personal[a:b], gauging=True),
        )

    def _personal(self, client: int) -> Tensor | None:
        """Returns the personal part of a client's model, as it was before this round's steps."""
        state = self.store.state(client) if self.job.personal.width else None
        return None if state is None else state[: self.job.personal.width].clone()

    def _train_chunks(
        self, broadcast: Broadcast, cohort: Cohort, places: Indices, again: bool
    ) -> Tree[Chunk]:
        job, population, round = self.job, self.roles.population, broadcast.round
        families: dict[Hashable, int] = {}
        kin = {
            late: families.setdefault(kinship(job, broadcast, late), len(families))
            for late in (0, *sorted(cohort.earlier))
        }
        sizes = job.helper.partition.sizes
        family = np.array([kin[late] for late in cohort.staleness[places].tolist()])
        places = places[np.lexsort((-sizes[cohort.ids[places]], family))]
        clients = cohort.ids[places]
        weights = population.weights(clients, cohort.ids)
        if job.pipeline.protects_clients:  # so that no client's part depends on who else came
            weights = np.full(len(clients), 1 / self.roles.cohort_size)
        last_seen = [again or round - (self.store.last_round(c) or round) for c in clients.tolist()]
        return self._chunks(
            client_costs(job, job.step_sampler, sizes[clients]),
            ids=clients,
            keys=clients,
            weights=weights,
            shares=population.shares(clients),
            last_seen=np.array(last_seen, np.int64),
            numbers=cohort.numbers[places],
            staleness=cohort.staleness[places],
        )

    def _chunks(self, costs: Numbers, **columns: Any) -> Tree[Chunk]:
        """Cuts the clients into chunks, from a column for each of a chunk's fields."""
        lists = {name: column.tolist() for name, column in columns.items()}
        return halved(
            costs,
            self.chunk_size,
            lambda a, b: Chunk(**{n: each[a:b] for n, each in lists.items()}),
        )


def _repeats(clients: Indices) -> Indices:
    """Returns how often each of the clients has come before, in the list."""
    seen, repeats = Counter[int](), []
    for client in clients.tolist():
        repeats.append(seen[client])
        seen[client] += 1
    return np.array(repeats, np.int64)
