"""One round: sample, probe, take the local steps, take the outer step.

The same code serves every algorithm, target, helper, engine and backend.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from aux_opt import Vectors
from aux_opt.outer import OuterStep
from auxfed.backends.base import Backend
from auxfed.coordinator.ledger import Ledger
from auxfed.coordinator.population import Population, largest_first
from auxfed.coordinator.state import Record, State
from auxfed.coordinator.store import ClientStore
from auxfed.coordinator.system import System
from auxfed.preparation.setup import Setup
from auxfed_client import exchanges
from auxfed_client.buffers import MergedBuffers
from auxfed_client.errors import blame
from auxfed_client.exchanges import Chunk, Order, Uploads
from auxfed_client.objective import Objective
from auxfed_client.partition import Rows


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
            with blame(f"by the algorithm in round {round}"):
                probe = job.algorithm.probe
                points = job.algorithm.probe_at(state.algorithm, state.x) if probe else {}
            lr = experiment.local.lr * experiment.local.schedule.factor(round)
            measure = "drift" in experiment.evaluation.metrics or experiment.monitor.metrics_port
            order = Order(round, state.x, state.buffers, points, lr=lr, measure=bool(measure))
            system = System(experiment.system, experiment.seed)
            ledger = Ledger(job, system, order, remote=experiment.target.kind != "server")
            empty: Record = {"clients": [], "local_loss": None}
            played = self._round(state, order, ledger, stopwatch)
            state, record = played or (replace(state, round=round), empty)
        return state, {"round": round, **record, **stopwatch.times, **ledger.record()}

    def _round(
        self, state: State, order: Order, ledger: Ledger, stopwatch: _Stopwatch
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

        with blame(f"by the algorithm in round {order.round}"):
            memory, message = algorithm.broadcast(state.algorithm, state.x, target)
        cohort, answered = ledger.steps(cohort, message, probed)
        if not len(cohort) or (len(probed) and not len(answered)):
            return None
        with stopwatch("steps_seconds"):
            received, buffers, record = self._train(replace(order, message=message), cohort)
        if len(answered):
            with stopwatch("probe_seconds"):
                received["g_f"] = self.probe(order, answered)["x"]

        with blame(f"by the algorithm in round {order.round}"):
            memory, delta = algorithm.aggregate(memory, received)
            outer_state, x = self._outer_step(state, delta)
        return State(order.round, x, buffers, memory, outer_state), record

    def probed(self, round: int, cohort: Rows) -> Rows:
        """Those whose gradients make g_f."""
        experiment = self.setup.experiment
        if experiment.target.kind != "average":
            return self.setup.holders.ids
        return self.setup.population.probed(round, cohort, experiment.algorithm.probe_clients)

    def probe(self, order: Order, clients: Rows) -> Vectors:
        """g_f = Σ p_i·g_i, at each of the order's points."""
        cuts = self._cut(clients, self.setup.holders, self.setup.job.target)
        total = Uploads()
        for part in self.backend.map(exchanges.probe, order, (Chunk(*cut) for cut in cuts)):
            total.add(part)
        return total.total()

    def _train(self, order: Order, cohort: Rows) -> tuple[Vectors, Vectors, Record]:
        """What the clients upload, their merged buffers, and what to record of their steps."""
        cuts = list(self._cut(cohort, self.setup.population, self.setup.job.helper))
        chunks = (self._with_state(order.round, *cut) for cut in cuts)
        uploads, buffers = Uploads(self.setup.job.algorithm.collected), MergedBuffers()
        loss, squares = 0.0, torch.zeros(2, dtype=torch.float64)
        updates = self.backend.map(exchanges.train, order, chunks)
        for update, (ids, _) in zip(updates, cuts, strict=True):
            uploads.add(update.upload)
            buffers.add(update.buffers)
            loss, squares = loss + update.loss, squares + update.squares
            self.store.stage(ids, update.rows, itertools.repeat(order.round))
        record = {"clients": cohort.tolist(), "local_loss": loss}
        if order.measure:
            record["drift"], momentum = (squares / len(cohort)).sqrt().tolist()
            record |= {"momentum_norm": momentum} if self.setup.experiment.algorithm.is_aux else {}
        return uploads.total(), buffers.result(order.buffers), record

    def _outer_step(self, state: State, delta: torch.Tensor) -> tuple[Vectors, torch.Tensor]:
        outer = self.setup.experiment.outer
        assert outer.alpha is not None
        step = OuterStep(outer.optimizer, outer.beta, outer.beta2, outer.tau)
        alpha = outer.alpha * outer.schedule.factor(state.round + 1)
        return step(state.outer, state.x, delta, alpha)

    def _cut(
        self, clients: Rows, population: Population, objective: Objective
    ) -> Iterator[tuple[list[int], list[float]]]:
        """Each chunk's clients and their p_i."""
        size = self.setup.experiment.execution.chunk_size
        assert size is not None
        clients = largest_first(objective.partition, clients)
        weights = population.weights(clients)
        for start in range(0, len(clients), size):
            yield clients[start : start + size].tolist(), weights[start : start + size].tolist()

    def _with_state(self, round: int, ids: list[int], weights: list[float]) -> Chunk:
        last_seen = [round - (self.store.last_round(client) or round) for client in ids]
        rows = [self.store.row(client) for client in ids] if self.store.width else []
        shares = self.setup.population.shares(np.array(ids))
        return Chunk(ids, weights, shares.tolist(), last_seen, rows)
