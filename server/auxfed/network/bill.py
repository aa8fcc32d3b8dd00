"""What an exchange costs a client of a real deployment, in bytes and in gradients.

There, each client keeps its own state, and keeps its probe's gradient for its steps. So neither
the state that the simulator moves nor the gradient that it takes again is counted.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from auxfed.network.system import System
from auxfed.network.trace import Numbers
from auxfed_client.aggregators.compression import Compression
from auxfed_client.data.examples import digest
from auxfed_client.data.partition import Indices
from auxfed_client.exchange.messages import Cost, Costs
from auxfed_client.workers.problem import Problem
from auxfed_client.workers.trial import Trial

RECEIVED = [Cost.bytes_down, Cost.saved_down]
"""These are spent on a client whether or not it answers."""
NOBODY: Indices = np.zeros(0, np.int64)
_TOTAL, _PAID = "arrears/total", "arrears/paid"
_FORWARD = 1 / 3
"""The share of a gradient's time that its forward pass takes."""


def no_costs(clients: int) -> Costs:
    return np.zeros((clients, len(Cost)))


def travels(costs: Costs) -> bool:
    """Returns whether any byte does. If none, there is no exchange, and so no latency."""
    return bool(costs[..., [Cost.bytes_down, Cost.bytes_up]].any())


def duration(system: System, clients: Indices, costs: Costs, overlap: float = 0.0) -> Numbers:
    """Returns each client's seconds. Its messages travel during the `overlap` share of its work."""
    if not system.settings.has_clock:
        return np.zeros(len(clients))
    examples = costs[:, Cost.f_examples] + costs[:, Cost.h_examples]
    examples = examples + _FORWARD * costs[:, Cost.loss_examples]
    work = np.asarray(examples / system.speeds(clients)[:, 0])
    if not travels(costs):
        return work
    whole = system.seconds(clients, costs[:, Cost.bytes_down], examples, costs[:, Cost.bytes_up])
    return np.maximum(work, whole - overlap * work) if overlap else whole


def identity(tensor: Tensor) -> Hashable:
    """Returns what is equal for two views of the same values, for as long as one of them lives."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor._version


class Downloads:
    """Bills each tensor once for each client that is sent it in a round.

    Under `compression`, x and the last round's x differ by a compressed change, which is all that
    a client needs if it has the other. The `current` clients have the last, whose digest is `last`.
    """

    def __init__(
        self, x: Tensor, compression: Compression | None, current: Indices, last: bytes
    ) -> None:
        self._x, self._compression, self._last = x, compression, last
        self._first_x = identity(x)
        self._held: dict[Hashable, set[int]] = {"last": {*current.tolist()}}
        self._encoded: dict[Hashable, int] = {}
        self._memory: dict[Hashable, StorageWeakRef] = {}

    @property
    def have_x(self) -> set[int]:
        return self._held.get("x", set())

    @property
    def was_sent_x(self) -> bool:
        return "x" in self._held

    def is_x(self, tensor: Tensor) -> bool:
        """Returns whether it is the round's x, and hasn't been written to."""
        return identity(tensor) == self._first_x

    def compressed(self, tensor: Tensor, compression: Compression) -> None:
        """Notes that a tensor travels in a compressor's encoding."""
        self._encoded[identity(tensor)] = compression.bytes(len(tensor), tensor.dtype)

    def send(self, tensors: Iterable[Tensor], clients: list[int]) -> Costs:
        """Returns what it costs to give these clients the tensors that they lack."""
        costs = no_costs(len(clients))
        for tensor in tensors:
            if isinstance(key := self._key(tensor), tuple):
                if key in self._memory and self._memory[key].expired():
                    del self._held[key]  # another was at its address
                self._memory[key] = StorageWeakRef(tensor.untyped_storage())
            held = self._held.setdefault(key, set())
            size = np.array(self._encoded.get(key, tensor.nbytes))
            new = np.array([client not in held for client in clients]) if held else True
            if self._compression and key in ("x", "last"):
                other = self._held.get("last" if key == "x" else "x", ())
                change = self._compression.bytes(len(tensor), tensor.dtype)
                size = np.where([client in other for client in clients], change, size)
            costs[:, Cost.bytes_down] += new * size
            costs[:, Cost.saved_down] += new * (tensor.nbytes - size)
            if key == "last":  # without compression, even a current client would be sent it
                held_before = self._first_time(clients) * ~np.asarray(new)
                costs[:, Cost.saved_down] += held_before * tensor.nbytes
            held.update(clients)
        return costs

    def forget(self, clients: Indices) -> None:
        """Notes that these clients haven't received what they were sent."""
        for key, held in self._held.items():
            if key != "last":
                held.difference_update(clients.tolist())

    def _first_time(self, clients: list[int]) -> Numbers:
        sent = self._held.setdefault("sent the last", set())
        first = np.array([client not in sent for client in clients])
        sent.update(clients)
        return first

    def _key(self, tensor: Tensor) -> Hashable:
        if self.is_x(tensor):
            return "x"
        like_x = self._compression and tensor.shape == self._x.shape
        return "last" if like_x and digest(tensor).encode() == self._last else identity(tensor)


class Arrears:
    """Bills the coordinator's changes to the buffers, to each client when it is next asked.

    `kept` is what the last round left. No client pays more than the buffers' `whole` size at once.
    """

    def __init__(self, kept: Mapping[Any, Tensor], whole: int) -> None:
        self._whole, self.total = whole, int(kept.get(_TOTAL, 0))
        self._paid: dict[int, int] = dict(kept[_PAID].tolist()) if _PAID in kept else {}

    def due(self, clients: Indices) -> list[int]:
        return [min(self._whole, self.total - self._paid.get(c, 0)) for c in clients.tolist()]

    def settle(self, clients: Indices) -> None:
        self._paid |= dict.fromkeys(clients.tolist() if self.total else (), self.total)

    def kept(self) -> dict[str, Tensor]:
        paid = torch.tensor(sorted(self._paid.items()), dtype=torch.int64).view(-1, 2)
        return {_TOTAL: torch.tensor(self.total), _PAID: paid} if self.total else {}


class Forecast:
    """What a client's part in the two usual tasks costs, as far as is known before they run."""

    def __init__(self, problem: Problem, trial: Trial) -> None:
        self._problem, self._trial = problem, trial
        self._step_sampler, self._probe_sampler = trial.step_sampler, trial.probe_sampler

    def probe(self, clients: Indices, points: int) -> Costs:
        problem, costs = self._problem, no_costs(len(clients))
        sent = self._trial.pipeline.probe.aggregator.bytes(problem.size, problem.model.dtype)
        costs[:, [Cost.bytes_up, Cost.saved_up]] = sent
        work = self._probe_sampler.exact_totals(problem.target.partition, clients)
        costs[:, [Cost.f_calls, Cost.f_examples]] = work
        return costs * points

    def helper_gradients(self, clients: Indices, points: int, probed: Indices) -> Costs:
        """Returns the cost of each g_i. On its own data, a client's part of g_f is already that."""
        problem, probe, costs = self._problem, self._trial.algorithm.probe, no_costs(len(clients))
        if probe and probe.helpers:
            work = self._probe_sampler.exact_totals(problem.helper.partition, clients)
            costs[:, [Cost.h_calls, Cost.h_examples]] = points * work
            costs[np.isin(clients, probed) & (problem.helper is problem.target)] = 0
        return costs

    def steps(self, clients: Indices) -> Costs:
        problem, trial, costs = self._problem, self._trial, no_costs(len(clients))
        for route in trial.pipeline.channels.values():
            if trial.sends_every_channel and not route.keys:
                sent = route.aggregator.bytes(route.size, problem.model.dtype)
                costs[:, [Cost.bytes_up, Cost.saved_up]] += sent
        declared = trial.algorithm.costs
        free = 0 if problem.personal.weights else declared.free_steps
        work = self._step_sampler.exact_totals(problem.helper.partition, clients, free)
        costs[:, [Cost.h_calls, Cost.h_examples]] = declared.gradients_per_step * work
        return costs
