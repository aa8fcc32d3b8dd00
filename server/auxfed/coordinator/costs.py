"""A round as a real deployment would run it: who takes part, and what that costs.

In a deployment each client keeps its own state, and keeps its probe's gradient for its steps. So
neither the state that the simulator moves nor the gradient that it takes again is counted.
"""

from dataclasses import dataclass, fields
from functools import lru_cache

import numpy as np

from aux_opt import Vectors
from auxfed.coordinator.state import Record
from auxfed.coordinator.system import Mask, Numbers, System
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Indices
from auxfed_client.data.sampling import Sampler
from auxfed_client.workers.exchanges import Broadcast
from auxfed_client.workers.job import Job


@dataclass
class _Load:
    """What an exchange asks of each client, under the names of the round's record."""

    bytes_down: Numbers
    bytes_up: Numbers
    f_calls: Numbers
    f_examples: Numbers
    h_calls: Numbers
    h_examples: Numbers


COUNTS = ("exchanges", *(field.name for field in fields(_Load)))


class Ledger:
    """`remote` is whether clients hold the target's examples, rather than the coordinator."""

    def __init__(self, job: Job, system: System, order: Broadcast, remote: bool) -> None:
        self._job, self._system, self._order, self._remote = job, system, order, remote
        self._counts, self._seconds = dict.fromkeys(COUNTS, 0), 0.0
        self._asked = self._answered = np.zeros(0, np.int64)

    def probe(self, clients: Indices) -> Indices:
        """An exchange for g_f. Gives those who answer."""
        load = self._load(clients, probing=np.ones(len(clients), bool), stepping=False)
        if not self._remote:
            self._count(load, f_calls=True, f_examples=True)
            return clients
        present, _ = self._system.attendance(self._order.round, clients)
        self._asked, self._answered = clients, self._exchange(clients, load, present, present)
        return self._answered

    def steps(self, cohort: Indices, message: Vectors, probed: Indices) -> tuple[Indices, Indices]:
        """An exchange for the updates, in which `probed` also send g_f. Gives who sends each."""
        if len(self._asked):
            cohort = np.setdiff1d(cohort, np.setdiff1d(self._asked, self._answered))
        if not self._job.algorithm.costs.uploads:
            return cohort, probed
        riders = probed if self._remote else probed[:0]
        clients = np.union1d(cohort, riders)
        stepping = np.isin(clients, cohort)
        load = self._load(clients, np.isin(clients, riders), stepping)
        load.bytes_down += stepping * _bytes(message)
        answered = self._exchange(
            clients, load, *self._system.attendance(self._order.round, clients)
        )
        if len(probed) and not self._remote:
            return answered, self.probe(probed)
        return np.intersect1d(answered, cohort), np.intersect1d(answered, riders)

    def record(self) -> Record:
        clock = {"simulated_seconds": self._seconds} if self._system.settings.has_clock else {}
        return self._counts | clock

    def _load(self, clients: Indices, probing: Mask, stepping: Mask | bool) -> _Load:
        job, order, algorithm = self._job, self._order, self._job.algorithm
        x, points, buffers = order.x.nbytes, _bytes(order.points), _bytes(order.buffers)
        wants_own = stepping & np.bool_(bool(algorithm.probe and algorithm.probe.helpers))
        has_model = np.isin(clients, self._answered)
        load = _Load(*np.zeros((6, len(clients))))
        load.bytes_down += ~has_model * (np.where(probing | wants_own, points, x) + buffers)
        load.bytes_up += probing * points + stepping * (algorithm.costs.uploads * x + buffers)
        if probing.any():
            load.f_calls += probing * len(order.points)
            load.f_examples += load.f_calls * _work(job.probe_sampler, job.target, clients)[1]
        if np.any(stepping):
            if wants_own.any():  # on its own data, a client's part of g_f is already its g_i
                again = wants_own & ~(has_model & (job.helper is job.target))
                load.h_calls += again * len(order.points)
                load.h_examples += load.h_calls * _work(job.probe_sampler, job.helper, clients)[1]
            work = _work(job.step_sampler, job.helper, clients, algorithm.costs.free_steps)
            calls, examples = work * stepping * algorithm.costs.gradients_per_step
            load.h_calls += calls
            load.h_examples += examples
        return load

    def _exchange(self, clients: Indices, load: _Load, present: Mask, willing: Mask) -> Indices:
        if not len(clients):
            return clients
        examples = load.f_examples + load.h_examples
        seconds = self._system.seconds(clients, load.bytes_down, examples, load.bytes_up)
        answered, waited = self._system.wait(seconds, willing)
        self._seconds += waited
        self._counts["exchanges"] += 1
        self._count(load, **dict.fromkeys(vars(load), answered) | {"bytes_down": present})
        return clients[answered]

    def _count(self, load: _Load, **whose: Mask | bool) -> None:
        for name, mask in whose.items():
            self._counts[name] += round((getattr(load, name) * mask).sum())


def _bytes(vectors: Vectors) -> int:
    return sum(value.nbytes for value in vectors.values())


def _work(sampler: Sampler, objective: Objective, clients: Indices, skipped: int = 0) -> Numbers:
    """Each client's number of batches, and of examples in them, as two rows."""
    sizes = objective.partition.sizes[clients].tolist()
    return np.array([_batches(sampler, size, skipped) for size in sizes], float).T


@lru_cache(maxsize=2**16)
def _batches(sampler: Sampler, examples: int, skipped: int) -> tuple[int, int]:
    sizes = sampler.sizes(examples)[skipped:]
    return len(sizes), sum(sizes)
