"""Giving an exchange to the workers: its chunks, and its attackers after its honest clients."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aux_opt.pipeline.rules import finite_rows
from auxfed.backends.base import Backend
from auxfed.backends.sums import Tree, halved
from auxfed.coordinator.chunks import client_costs
from auxfed.coordinator.population import Roles, largest_first
from auxfed.coordinator.store import ClientStore
from auxfed_client.data.partition import Indices
from auxfed_client.workers import probing, training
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

        def run(broadcast: Broadcast, some: Indices) -> Any:
            return self.backend.total(task, broadcast, self._probe_chunks(some, clients), store)

        if self.roles.target != "average":  # whoever holds f is honest
            return run(broadcast, clients) if len(clients) else Sent()
        return self._in_turn(run, broadcast, clients, lambda sent: sent) or Sent()

    def train(self, broadcast: Broadcast, cohort: Indices) -> Update:
        """Returns the outcome of the cohort's local steps."""
        store = self.store if self.job.stored_widths else None
        task = training.train_with_state if store else training.train

        def run(broadcast: Broadcast, some: Indices) -> Any:
            chunks = self._train_chunks(some, cohort, broadcast.round)
            return self.backend.total(task, broadcast, chunks, store)

        return self._in_turn(run, broadcast, cohort, lambda update: update.sent) or Update()

    def _in_turn(
        self,
        run: Callable[[Broadcast, Indices], Any],
        broadcast: Broadcast,
        clients: Indices,
        sent_in: Callable[[Any], Sent],
    ) -> Any:
        """Runs the honest clients, and then the attackers, who may see what those have sent."""
        is_attacker = np.isin(clients, self.job.pipeline.attackers)
        honest, attackers = clients[~is_attacker], clients[is_attacker]
        broadcast = replace(broadcast, attackers=len(attackers))
        outcome = run(broadcast, honest) if len(honest) else None
        if not len(attackers):
            return outcome
        seen = sent_in(outcome).seen if outcome else {}
        rows = {name: finite_rows(stacked(each)) for name, each in seen.items()}
        dishonest = run(replace(broadcast, honest=rows), attackers)
        return outcome + dishonest if outcome else dishonest

    def _probe_chunks(self, clients: Indices, everyone: Indices) -> Tree[Chunk]:
        job, roles = self.job, self.roles
        clients = largest_first(job.target.partition, clients)
        weights = roles.target_clients.weights(clients, everyone)
        if job.pipeline.probe.privacy:
            weights = np.full(len(clients), 1 / roles.probe_size)
        costs = client_costs(job, job.probe_sampler, job.target.partition.sizes[clients])
        tree = self._chunks(costs, clients, -1 - clients, weights)  # apart from the steps' states
        for chunk in tree.items() if job.personal.width else ():
            states = map(self.store.state, chunk.ids)  # as they were before this round's steps
            chunk.personal.extend(
                s if s is None else s[: job.personal.width].clone() for s in states
            )
        return tree

    def _train_chunks(self, clients: Indices, cohort: Indices, round: int) -> Tree[Chunk]:
        job, population = self.job, self.roles.population
        clients = largest_first(job.helper.partition, clients)
        weights = population.weights(clients, cohort)
        if job.pipeline.protects_clients:  # so that no client's part depends on who else came
            weights = np.full(len(clients), 1 / self.roles.cohort_size)
        last_seen = [round - (self.store.last_round(c) or round) for c in clients.tolist()]
        costs = client_costs(job, job.step_sampler, job.helper.partition.sizes[clients])
        shares = population.shares(clients)
        return self._chunks(costs, clients, clients, weights, shares, np.array(last_seen))

    def _chunks(self, costs: Any, *columns: Any) -> Tree[Chunk]:
        """Cuts the clients into chunks, from a column for each of a chunk's fields."""
        lists = [column.tolist() for column in columns]
        return halved(costs, self.chunk_size, lambda a, b: Chunk(*(each[a:b] for each in lists)))
