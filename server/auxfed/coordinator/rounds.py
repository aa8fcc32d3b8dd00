"""The round loop: sample, probe, take the local steps, aggregate, take the outer step.

The same code serves every algorithm, target, helper, engine and backend.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import Tensor

from aux_opt import Vectors
from aux_opt.outer import OuterStep
from auxfed.backends.base import Backend
from auxfed.backends.sums import Tree, halved
from auxfed.coordinator.chunks import client_costs
from auxfed.coordinator.participation import Participation
from auxfed.coordinator.population import Population, Roles, largest_first
from auxfed.coordinator.state import Record, State
from auxfed.coordinator.store import ClientStore
from auxfed.coordinator.system import System
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Indices
from auxfed_client.data.sampling import Sampler
from auxfed_client.workers import exchanges
from auxfed_client.workers.exchanges import Broadcast, Chunk, Sums, Update
from auxfed_client.workers.hooks import running_hook
from auxfed_client.workers.job import Job
from auxfed_common.settings.training import OuterSettings

Second = TypeVar("Second")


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
    """Runs rounds. A `State` goes in and the next comes out; clients' states are in `store`."""

    job: Job
    roles: Roles
    system: System
    outer: OuterSettings
    chunk_size: int
    store: ClientStore
    backend: Backend
    measured: Collection[str] = ()
    """Which of drift and momentum_norm to add to the records. Neither changes the weights."""

    def rounds(self, state: State, until: int) -> Iterator[tuple[State, Record]]:
        """Yields the state and the record of each round after `state`.

        A round's client states are only staged when it is yielded, so a caller that leaves the
        loop abandons it whole. They are committed when the loop goes on, unless the caller has.
        """
        while state.round < until:
            round, stopwatch = state.round + 1, _Stopwatch()
            participation = Participation(self.job, self.system, self.roles.target == "server")
            with stopwatch("seconds"):
                outcome = self._round(state, participation, stopwatch)
            empty: Record = {"clients": [], "local_loss": None}
            state, record = outcome or (replace(state, round=round), empty)
            yield state, {"round": round, **record, **stopwatch.times, **participation.record()}
            self.store.commit(round)

    def _round(
        self, state: State, participation: Participation, stopwatch: _Stopwatch
    ) -> tuple[State, Record] | None:
        """Runs the round after `state`. Returns None if the clients that it needs don't answer."""
        algorithm, local, round = self.job.algorithm, self.job.local, state.round + 1
        probe = algorithm.probe

        # 1. Sample the cohort, and those whose gradients make g_f.
        cohort = self.roles.cohort(round)
        probing = self.roles.probing(round, cohort) if probe else cohort[:0]
        with self._hook("probe_at", round):
            points = _tensors(algorithm.probe_at(state.algorithm, state.x)) if probe else {}
        lr, measure = local.lr * local.schedule.factor(round), bool(self.measured)
        broadcast = Broadcast(round, state.x, state.buffers, points, lr=lr, measure=measure)

        # 2. Probe, if the local steps need g_f.
        g_f: Vectors = {}
        if probe and not probe.with_update:
            if not len(answered := participation.probe(broadcast, probing)):
                return None
            with stopwatch("probe_seconds"):
                g_f, probing = self.probe(broadcast, answered), probing[:0]

        # 3. Send the algorithm's message, and take the local steps.
        with self._hook("broadcast", round):
            algorithm_state, message = _pair(algorithm.broadcast(state.algorithm, state.x, g_f))
            broadcast = replace(broadcast, message=_tensors(message))
        cohort, answered = participation.train(broadcast, cohort, probing)
        if not len(cohort) or (len(probing) and not len(answered)):
            return None
        with stopwatch("steps_seconds"):
            received, buffers, record = self._train(broadcast, cohort)
        if len(answered):  # their gradients travelled with the updates
            with stopwatch("probe_seconds"):
                received["g_f"] = self.probe(broadcast, answered)["x"]

        # 4. Aggregate, and move the slow weights.
        with self._hook("aggregate", round):
            algorithm_state, delta = _pair(algorithm.aggregate(algorithm_state, received))
            outer_state, x = self._outer_step(state, delta)
        return State(round, x, buffers, algorithm_state, outer_state), record

    def probe(self, broadcast: Broadcast, clients: Indices) -> Vectors:
        """Returns g_f = Σ p_i·g_i, at each of the broadcast's points."""
        job = self.job
        chunks = self._chunks(clients, self.roles.target_clients, job.target, job.probe_sampler)
        total: Sums = self.backend.total(exchanges.probe, broadcast, chunks)
        return total.copied()

    def _train(self, broadcast: Broadcast, cohort: Indices) -> tuple[Vectors, Vectors, Record]:
        """Returns what the clients upload, their merged buffers, and what to record of them."""
        job, store = self.job, self.store if self.store.width else None
        chunks = self._chunks(
            cohort, self.roles.population, job.helper, job.step_sampler, broadcast.round
        )
        task = exchanges.train_with_state if store else exchanges.train
        update: Update = self.backend.total(task, broadcast, chunks, store)
        record = {"clients": cohort.tolist(), "local_loss": update.loss}
        squares = {"drift": max(0, update.squared_moves), "momentum_norm": update.squared_offsets}
        record |= {name: math.sqrt(squares[name] / len(cohort)) for name in self.measured}
        return update.upload.copied(), update.buffers.result(broadcast.buffers), record

    def _outer_step(self, state: State, delta: Tensor) -> tuple[Vectors, Tensor]:
        outer = self.outer
        assert outer.alpha is not None
        step = OuterStep(outer.optimizer, outer.beta, outer.beta2, outer.tau)
        alpha = outer.alpha * outer.schedule.factor(state.round + 1)
        outer_state, x = step(state.outer, state.x, delta, alpha)
        if x.numel() != state.x.numel():
            raise ValueError(
                f"Δ must have shape {list(state.x.shape)}, not {list(delta.shape)}. `upload` sums "
                "over its clients, or else `aggregate` does, for the names in `collected`"
            )
        return outer_state, x

    def _hook(self, name: str, round: int) -> AbstractContextManager[None]:
        return running_hook(self.job.algorithm, name, self.job.seed, round)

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
        costs = client_costs(self.job, sampler, objective.partition.sizes[clients])
        return halved(
            costs, self.chunk_size, lambda start, stop: Chunk(*(c[start:stop] for c in columns))
        )


def _pair(returned: tuple[Vectors, Second]) -> tuple[Vectors, Second]:
    """Returns what a hook returned, if that is the coordinator's state and one more thing."""
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError("the hook must return a pair, of which the first is the new state")
    return returned


def _tensors(vectors: Vectors) -> Vectors:
    """Returns what a hook is to have sent, if that is a dictionary of tensors."""
    for name, value in vectors.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"only tensors can be sent, and {name!r} is a {type(value).__name__}")
    return vectors
