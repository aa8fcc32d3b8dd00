"""One round: sample, probe, take the local steps, take the outer step.

The same code serves every algorithm, engine and backend.
"""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from aux_opt import Algorithm, Vectors
from aux_opt.outer import OuterStep
from auxfed.backends.base import Backend
from auxfed.config.experiment import Experiment
from auxfed.coordinator.population import Population
from auxfed.coordinator.state import Record, State
from auxfed.coordinator.store import ClientStore
from auxfed_client import exchanges
from auxfed_client.buffers import MergedBuffers
from auxfed_client.errors import blame
from auxfed_client.exchanges import Chunk, Order, Uploads
from auxfed_client.partition import Rows


@dataclass(frozen=True)
class Coordinator:
    experiment: Experiment
    algorithm: Algorithm
    population: Population
    store: ClientStore
    backend: Backend

    def play(self, state: State) -> tuple[State, Record]:
        """The next round. The clients' new rows are staged in the store, for a commit to keep."""
        started = time.perf_counter()
        experiment, algorithm, round = self.experiment, self.algorithm, state.round + 1
        cohort = self.population.cohort(round, experiment.cohort.size)
        lr = experiment.local.lr * experiment.local.schedule.factor(round)
        order = Order(round, state.x, state.buffers, points={}, lr=lr)

        probed, target = cohort[:0], {}
        if algorithm.probe:
            probed = self.population.probed(round, cohort, experiment.algorithm.probe_clients)
            order = replace(order, points=algorithm.probe_at(state.algorithm, state.x))
            target = self._probe(order, probed)
        probe_done = time.perf_counter()

        with blame(f"by the algorithm in round {round}"):
            memory, message = algorithm.broadcast(state.algorithm, state.x, target)
        order = replace(order, message=message)
        received, buffers, loss = self._train(order, cohort)
        steps_done = time.perf_counter()

        with blame(f"by the algorithm in round {round}"):
            memory, delta = algorithm.aggregate(memory, received)
        outer = experiment.outer
        assert outer.alpha is not None
        outer_step = OuterStep(outer.optimizer, outer.beta, outer.beta2, outer.tau)
        alpha = outer.alpha * outer.schedule.factor(round)
        outer_state, x = outer_step(state.outer, state.x, delta, alpha)

        return State(round, x, buffers, memory, outer_state), {
            "round": round,
            "clients": cohort.tolist(),
            "local_loss": loss,
            "seconds": time.perf_counter() - started,
            "probe_seconds": probe_done - started,
            "steps_seconds": steps_done - probe_done,
            **self._traffic(order, len(probed), len(cohort)),
        }

    def _probe(self, order: Order, clients: Rows) -> Vectors:
        """g_f = Σ p_i·g_i, at each of the order's points."""
        chunks = (Chunk(ids.tolist(), weights) for ids, weights in self._cut(clients))
        total = Uploads()
        for part in self.backend.map(exchanges.probe, order, chunks):
            total.add(part)
        return total.total()

    def _train(self, order: Order, cohort: Rows) -> tuple[Vectors, Vectors, float]:
        """What the clients upload, their merged buffers and their mean loss."""
        cuts = list(self._cut(cohort))
        chunks = (self._with_state(order.round, ids, weights) for ids, weights in cuts)
        uploads, buffers, loss = Uploads(self.algorithm.collected), MergedBuffers(), 0.0
        updates = self.backend.map(exchanges.train, order, chunks)
        for update, (ids, _) in zip(updates, cuts, strict=True):
            uploads.add(update.upload)
            buffers.add(update.buffers)
            loss += update.loss
            self.store.stage(ids.tolist(), update.rows, itertools.repeat(order.round))
        return uploads.total(), buffers.result(order.buffers), loss

    def _cut(self, clients: Rows) -> Iterator[tuple[Rows, list[float]]]:
        """Each chunk's clients and their p_i."""
        clients, size = self.population.largest_first(clients), self.experiment.execution.chunk_size
        assert size is not None
        weights = self.population.weights(clients)
        for start in range(0, len(clients), size):
            yield clients[start : start + size], weights[start : start + size].tolist()

    def _with_state(self, round: int, clients: Rows, weights: list[float]) -> Chunk:
        ids = clients.tolist()
        last_seen = [round - (self.store.last_round(client) or round) for client in ids]
        rows = [self.store.row(client) for client in ids] if self.store.width else []
        return Chunk(ids, weights, self.population.shares(clients).tolist(), last_seen, rows)

    def _traffic(self, order: Order, probed: int, trained: int) -> Record:
        """What a deployment would send, in which every client keeps its own state."""
        buffers, points, message = (
            sum(value.nbytes for value in vectors.values())
            for vectors in (order.buffers, order.points, order.message)
        )
        first_contact = probed * (points + buffers) or trained * (order.x.nbytes + buffers)
        update = round(self.algorithm.uploads * order.x.nbytes) + buffers
        return {
            "exchanges": 2 if probed else 1,
            "bytes_up": probed * points + trained * update,
            "bytes_down": first_contact + trained * message,
        }
