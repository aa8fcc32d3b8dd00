"""What an exchange would cost a client of a real deployment, in bytes and in gradients.

There, each client keeps its own state, and keeps its probe's gradient for its steps. So neither
the state that the simulator moves nor the gradient that it takes again is counted.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from auxfed.coordinator.system import System
from auxfed.coordinator.trace import Numbers
from auxfed_client.data.partition import Indices
from auxfed_client.data.sampling import Sampler
from auxfed_client.workers.job import Job
from auxfed_client.workers.messages import Broadcast
from auxfed_client.workers.pipeline import encoded_bytes


@dataclass(slots=True)
class ClientCost:
    """One client's part in one exchange, under the names of a round's record."""

    bytes_down: float = 0
    bytes_up: float = 0
    f_calls: float = 0
    f_examples: float = 0
    h_calls: float = 0
    h_examples: float = 0
    saved_down: float = 0
    """How many more bytes it would have received without compression."""
    saved_up: float = 0


COSTS = tuple(field.name for field in fields(ClientCost))
RECEIVED = ("bytes_down", "saved_down")
"""These are spent on a client whether or not it answers."""
NOBODY: Indices = np.zeros(0, np.int64)
_FORWARD = 1 / 3
"""The share of a gradient's time that its forward pass takes."""

Prices = dict[str, Numbers]
"""Some keys of a record, with a value for each client."""


class Gauging(NamedTuple):
    """What some clients do for `local.lr: auto`, after their probe."""

    clients: Indices
    gradients: int
    vectors: int
    """How many each receives, and sends with its numbers."""


def work(prices: Prices) -> tuple[Numbers, Numbers, Numbers]:
    """Returns the bytes received, the gradients' worth of examples, and the bytes sent."""
    examples = prices["f_examples"] + prices["h_examples"]
    return (
        prices["bytes_down"],
        examples + _FORWARD * prices.get("loss_examples", 0),
        prices["bytes_up"],
    )


def duration(
    system: System, clients: Indices, down: Numbers, examples: Numbers, up: Numbers
) -> Numbers:
    """Returns each client's seconds. If no byte travels there is no exchange, and so no latency."""
    if down.any() or up.any():
        return system.seconds(clients, down, examples, up)
    return np.asarray(examples / system.speeds(clients)[:, 0])


class CostModel:
    """Prices the exchanges in which `broadcast` is sent.

    The `current` clients have the last x, and those `holding` have been sent this one. Of the
    buffers, only the `moving` ones travel: each client has the others with the model's code.
    """

    def __init__(
        self,
        job: Job,
        broadcast: Broadcast,
        moving: Collection[str],
        current: Indices = NOBODY,
        holding: Indices = NOBODY,
    ) -> None:
        self._job, self._points = job, len(broadcast.points)
        self._current, self._holding = current, holding
        self._probe_sampler, self._step_sampler = job.probe_sampler, job.step_sampler
        pipeline, x, previous = job.pipeline, broadcast.x, job.algorithm.costs.previous_point
        encoded = partial(encoded_bytes, dtype=x.dtype)
        self._x_bytes = x.nbytes
        self._saved_bytes = x.nbytes - encoded(pipeline.broadcast, len(x))
        points = broadcast.points
        self._by_change = pipeline.broadcast is not None and previous in points
        """Whether a point is the last x, which the compressed change links to this one."""
        sends_x = any(p is x or p.equal(x) for name, p in points.items() if name != previous)
        self._point_bytes = (len(points) - sends_x - self._by_change) * x.nbytes
        self._buffer_bytes = sum(
            b.nbytes for name, b in broadcast.buffers.items() if name in moving
        )
        self._gradient_bytes = self._points * encoded(pipeline.probe.compression, len(x))
        self._message_bytes = sum(
            encoded(pipeline.message, len(x)) if pipeline.compresses(value, x) else value.nbytes
            for value in broadcast.message.values()
        )
        self._update_bytes = _update_bytes(job)
        self._plain: CostModel | None = None
        if pipeline.compressions():
            plain = replace(job, pipeline=pipeline.uncompressed())
            self._plain = CostModel(plain, broadcast, moving, current, holding)

    def costs(
        self, clients: Indices, probing: Indices, training: Indices, probed: Indices
    ) -> Prices:
        """Returns each field of `ClientCost`, with a value for each of `clients`.

        Those in `probing` send a part of g_f, and those in `training` take local steps. Those in
        `probed` answered this round's probe, and so already have the weights.
        """
        sets = probing, training, probed, self._current, self._holding
        flags = [np.isin(clients, ids) for ids in sets]
        probes, trains = flags[:2]
        f_held, h_held = np.zeros((2, len(clients)), np.int64)
        f_held[probes] = self._job.target.partition.sizes[clients[probes]]
        h_held[trains] = self._job.helper.partition.sizes[clients[trains]]
        cases = [*zip(*(c.tolist() for c in (*flags, f_held, h_held)), strict=True)]
        distinct = {case: number for number, case in enumerate(dict.fromkeys(cases))}
        priced = [self._cost(*case) for case in distinct]  # many clients are alike
        places = np.array([distinct[case] for case in cases], np.int64)
        return {name: np.array([getattr(c, name) for c in priced])[places] for name in COSTS}

    def visit(self, client: int, current: bool) -> ClientCost:
        """Returns the cost of an asynchronous visit, which is a single exchange."""
        job, probes = self._job, self._job.probes_with_steps
        f_held = int(job.target.partition.sizes[client]) if probes else 0
        held = int(job.helper.partition.sizes[client])
        return self._cost(probes, True, False, current, False, f_held, held)

    def queries(self, clients: Indices) -> Prices:
        """Returns the cost of sending clients the weights, for their loss on all their examples."""
        ones, saved = np.ones(len(clients)), self._saved_bytes * np.isin(clients, self._current)
        sent = ones * ~np.isin(clients, self._holding)
        return dict.fromkeys(COSTS, 0 * ones) | {
            "bytes_down": (self._x_bytes + self._buffer_bytes - saved) * sent,
            "saved_down": saved * sent,
            "bytes_up": self._job.model.dtype.itemsize * ones,
            "loss_queries": ones,
            "loss_examples": self._job.target.partition.sizes[clients] * ones,
        }

    def gauging(self, gauging: Gauging) -> Prices:
        """Returns what gauging costs clients that have the weights already."""
        job, ones = self._job, np.ones(len(gauging.clients))
        examples, _ = job.gauge_sampler.totals(job.helper.partition.sizes[gauging.clients])
        vectors, numbers = gauging.vectors * self._x_bytes, 2 + 2 * gauging.vectors
        return dict.fromkeys(COSTS, 0 * ones) | {
            "bytes_down": ones * vectors,
            "bytes_up": ones * (vectors + numbers * job.model.dtype.itemsize),
            "h_calls": ones * gauging.gradients,
            "h_examples": ones * gauging.gradients * examples,
        }

    def _cost(
        self,
        probes: bool,
        trains: bool,
        probed_before: bool,
        current: bool,
        holding: bool,
        f_held: int,
        h_held: int,
    ) -> ClientCost:
        """Returns the cost to a client that holds these many examples of f and of its helper."""
        job, cost = self._job, ClientCost()
        probe, declared = job.algorithm.probe, job.algorithm.costs
        needs_g_i = trains and probe is not None and probe.helpers
        if not (probed_before or holding):
            cost.bytes_down += self._x_bytes - self._saved_bytes * current + self._buffer_bytes
        if not probed_before and (probes or needs_g_i):
            cost.bytes_down += self._point_bytes
            if self._by_change and not current:
                cost.bytes_down += self._x_bytes - self._saved_bytes
        if probes:
            _, batch = _batches(self._probe_sampler, f_held)
            cost.bytes_up += self._gradient_bytes
            cost.f_calls += self._points
            cost.f_examples += self._points * batch
        # On its own data, a client's part of g_f is already its g_i.
        if needs_g_i and not ((probed_before or probes) and job.helper is job.target):
            _, batch = _batches(self._probe_sampler, h_held)
            cost.h_calls += self._points
            cost.h_examples += self._points * batch
        if trains:
            free = 0 if job.personal.weights else declared.free_steps
            steps, examples = _batches(self._step_sampler, h_held, free)
            cost.bytes_down += self._message_bytes
            cost.bytes_up += self._update_bytes + self._buffer_bytes
            cost.h_calls += steps * declared.gradients_per_step
            cost.h_examples += examples * declared.gradients_per_step
        if self._plain:
            plain = self._plain._cost(
                probes, trains, probed_before, current, holding, f_held, h_held
            )
            cost.saved_down = plain.bytes_down - cost.bytes_down
            cost.saved_up = plain.bytes_up - cost.bytes_up
        return cost


def _update_bytes(job: Job) -> float:
    """Returns what a client sends after its steps, besides its buffers and any probe."""
    routes, dtype, declared = job.pipeline.channels.values(), job.model.dtype, job.algorithm.costs
    sent: float = sum(encoded_bytes(route.compression, route.size, dtype) for route in routes)
    if declared.uploads is not None or not routes:
        plain = sum(route.size for route in routes) * dtype.itemsize
        whole = (1 if declared.uploads is None else declared.uploads) * job.size * dtype.itemsize
        sent = whole if sent == plain else math.ceil(whole * sent / plain)
    return sent + bool(job.pipeline.adaptive)  # one byte says whether it was within the clip


@lru_cache(maxsize=2**16)
def _batches(sampler: Sampler, held: int, skipped: int = 0) -> tuple[int, int]:
    """Returns how many batches a client with `held` examples takes, and the examples in them."""
    sizes = sampler.sizes(held)[skipped:]
    return len(sizes), sum(sizes)
