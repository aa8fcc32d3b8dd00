"""One round: sample, probe, take the local steps, take the outer step.

The same code serves every algorithm, target, helper, engine and backend.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from aux_opt import Vectors
from aux_opt.outer import OuterStep
from auxfed.backends.base import Backend
from auxfed.backends.sums import Tree, halved
from auxfed.coordinator.chunks import client_costs
from auxfed.coordinator.costs import Ledger
from auxfed.coordinator.population import Population, largest_first
from auxfed.coordinator.state import Record, State
from auxfed.coordinator.store import ClientStore
from auxfed.coordinator.system import System
from auxfed.preparation.setup import Setup
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Indices
from auxfed_client.data.sampling import Sampler
from auxfed_client.workers import exchanges
from auxfed_client.workers.exchanges import Broadcast, Chunk, Sums, Update
from auxfed_common.errors import user_errors


class _Stopwatch:
    def __init__(self) -> None:
        self.times: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.times[name] += time.perf_counter() - started


@dataclass(frozen=True)
class Coordinator:
    setup: Setup
    store: ClientStore
    backend: Backend

    def play(self, state: State) -> tuple[State, Record]:
        """The next round. The clients' new rows are staged in the store, for a commit to keep."""
        experiment, job, round = self.setup.experiment, self.setup.job, state.round + 1
        stopwatch = _Stopwatch()
        with stopwatch("seconds"):
            with user_errors(f"by the algorithm in round {round}"):
                probe = job.algorithm.probe
                points = job.algorithm.probe_at(state.algorithm, state.x) if probe else {}
            lr = experiment.local.lr * experiment.local.schedule.factor(round)
            measure = "drift" in experiment.evaluation.metrics or experiment.monitor.metrics_port
            order = Broadcast(round, state.x, state.buffers, points, lr=lr, measure=bool(measure))
            system = System(experiment.system, experiment.seed)
            ledger = Ledger(job, system, order, remote=experiment.target.kind != "server")
            empty: Record = {"clients": [], "local_loss": None}
            played = self._round(state, order, ledger, stopwatch)
            state, record = played or (replace(state, round=round), empty)
        return state, {"round": round, **record, **stopwatch.times, **ledger.record()}

    def _round(
        self, state: State, order: Broadcast, ledger: Ledger, stopwatch: _Stopwatch
    ) -> tuple[State, Record] | None:
        """None if the clients that the round needs don't answer."""
        algorithm, probe = self.setup.job.algorithm, self.setup.job.algorithm.probe
        cohort = self.setup.population.cohort(order.round, self.setup.experiment.cohort.size)
        probed = self.probed(order.round, cohort) if probe else cohort[:0]

        target: Vectors = {}
        if probe and not probe.with_update:
            if not len(answered := ledger.probe(probed)):
                return None
            with stopwatch("probe_seconds"):
                target, probed = self.probe(order, answered), probed[:0]

        with user_errors(f"by the algorithm in round {order.round}"):
            memory, message = algorithm.broadcast(state.algorithm, state.x, target)
        cohort, answered = ledger.steps(cohort, message, probed)
        if not len(cohort) or (len(probed) and not len(answered)):
            return None
        with stopwatch("steps_seconds"):
            received, buffers, record = self._train(replace(order, message=message), cohort)
        if len(answered):
            with stopwatch("probe_seconds"):
                received["g_f"] = self.probe(order, answered)["x"]

        with user_errors(f"by the algorithm in round {order.round}"):
            memory, delta = algorithm.aggregate(memory, received)
            outer_state, x = self._outer_step(state, delta)
        return State(order.round, x, buffers, memory, outer_state), record

    def probed(self, round: int, cohort: Indices) -> Indices:
        """Those whose gradients make g_f."""
        experiment = self.setup.experiment
        if experiment.target.kind != "average":
            return self.setup.target_clients.ids
        return self.setup.population.probed(round, cohort, experiment.algorithm.probe_clients)

    def probe(self, order: Broadcast, clients: Indices) -> Vectors:
        """g_f = Σ p_i·g_i, at each of the order's points."""
        job = self.setup.job
        chunks = self._chunks(clients, self.setup.target_clients, job.target, job.probe_sampler)
        total: Sums = self.backend.total(exchanges.probe, order, chunks)
        return total.copied()

    def _train(self, order: Broadcast, cohort: Indices) -> tuple[Vectors, Vectors, Record]:
        """What the clients upload, their merged buffers, and what to record of their steps."""
        job, store = self.setup.job, self.store if self.store.width else None
        chunks = self._chunks(
            cohort, self.setup.population, job.helper, job.step_sampler, order.round
        )
        task = exchanges.train_with_state if store else exchanges.train
        update: Update = self.backend.total(task, order, chunks, store)
        record = {"clients": cohort.tolist(), "local_loss": update.loss}
        if order.measure:
            record["drift"] = math.sqrt(max(0, update.squared_moves) / len(cohort))
            if self.setup.experiment.algorithm.is_aux:
                record["momentum_norm"] = math.sqrt(update.squared_offsets / len(cohort))
        return update.upload.copied(), update.buffers.result(order.buffers), record

    def _outer_step(self, state: State, delta: torch.Tensor) -> tuple[Vectors, torch.Tensor]:
        outer = self.setup.experiment.outer
        assert outer.alpha is not None
        step = OuterStep(outer.optimizer, outer.beta, outer.beta2, outer.tau)
        alpha = outer.alpha * outer.schedule.factor(state.round + 1)
        return step(state.outer, state.x, delta, alpha)

    def _chunks(
        self,
        clients: Indices,
        population: Population,
        objective: Objective,
        sampler: Sampler,
        round: int | None = None,
    ) -> Tree[Chunk]:
        """Cuts the clients into chunks. Those of a `round`'s steps know their clients' history."""
        clients = largest_first(objective.partition, clients)
        columns = [clients.tolist(), population.weights(clients).tolist()]
        if round is not None:
            columns.append(population.shares(clients).tolist())
            columns.append([round - (self.store.last_round(c) or round) for c in columns[0]])
        costs = client_costs(self.setup.job, sampler, objective.partition.sizes[clients])
        size = self.setup.experiment.execution.chunk_size
        assert size is not None
        return halved(costs, size, lambda start, stop: Chunk(*(c[start:stop] for c in columns)))
