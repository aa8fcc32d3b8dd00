"""Rounds under SecAgg+: its further trips, their bill, and the rounds that its threshold loses."""

from typing import Any

import numpy as np
import torch

from aux_opt.pipeline.secure import Protocol
from auxfed.network.base import Call
from auxfed.network.bill import duration, no_costs
from auxfed.network.replies import Received
from auxfed.network.synchronous import Synchronous, senders
from auxfed.network.trace import Numbers
from auxfed.state.run_state import Record
from auxfed_client.aggregators.base import TooFewAnswers
from auxfed_client.aggregators.secure import TALLY
from auxfed_client.data.partition import Indices
from auxfed_client.exchange.messages import Answers, Cost, Costs
from auxfed_client.randomness import Purpose, generator
from auxfed_common.errors import InputError

_MASKED = 2
"""Which of the protocol's trips is the algorithm's own exchange."""


class Secured(Synchronous):
    """A round in which each exchange that brings anything back runs the protocol anew."""

    def __init__(self, *arguments: Any, protocol: Protocol) -> None:
        super().__init__(*arguments)
        self._protocol, self._runs, self._is_lost = protocol, 0, False
        self._totals["secure_clipped"] = 0

    def record(self) -> Record:
        return super().record() | ({"skipped": True} if self._is_lost else {})

    def _deliver(self, call: Call) -> Received:
        replies = super()._deliver(call)
        if self._is_lost:
            raise TooFewAnswers
        return replies

    def _losses(self, clients: Indices) -> Numbers:
        raise InputError("aggregation.secure: cohort.sampling asks for single clients' losses")

    @property
    def _buffer_bytes(self) -> int:
        floats = (b for n, b in self.buffers.items() if n in self._moving and b.is_floating_point())
        plain, route = super()._buffer_bytes, self._trial.pipeline.buffers
        if not (route and (moving := [*floats])):
            return plain
        masked = route.aggregator.bytes(sum(b.numel() for b in moving), self.x.dtype)[0]
        return plain + masked - sum(b.nbytes for b in moving)

    def _measured(self, answers: Answers) -> Costs:
        """Each client sends under every key that any does, or the keys would tell them apart."""
        costs, pipeline = super()._measured(answers), self._trial.pipeline
        if any(route.keys for route in pipeline.channels.values()):
            sums = answers.sent.sums
            sizes = (
                route.aggregator.bytes(len(sums[name]), self.x.dtype)[0]
                for channel, route in pipeline.channels.items()
                for name in [f"{channel}/{key}" for key in route.keys or ()] or [channel]
                if name in sums
            )
            if sent := sum(sizes):
                costs[:, Cost.bytes_up] = sent + self._buffer_bytes * bool(answers.training)
        return costs

    def _after_trip(self, calls: list[Call], present: Indices, answers: list[Answers]) -> None:
        sets: dict[bytes, tuple[Indices, Indices]] = {}
        for call, own in zip(calls, answers, strict=True):
            tallies = [tally for name, tally in own.sent.sums.items() if name.endswith(TALLY)]
            self._totals["secure_clipped"] += sum(int(tally[2]) for tally in tallies)
            members = np.intersect1d(call.clients, present)
            if len(members) and (tallies or not own.visits):
                sets[members.tobytes()] = members, senders(own)
        for members, stayed in sets.values():
            self._run_protocol(members, stayed)

    def _run_protocol(self, members: Indices, stayed: Indices) -> None:
        """Bills the trips of those who shared their secrets, and of those who then stayed."""
        for trip, sizes in enumerate(self._protocol.traffic(len(members))):
            clients = stayed if trip > _MASKED else members
            costs = no_costs(len(clients))
            costs[:, [Cost.bytes_down, Cost.bytes_up]] = sizes
            self._costs += costs.sum(0)
            if trip != _MASKED and len(clients):
                self._totals["exchanges"] += 1
                self._wait_until(self._now + duration(self._system, clients, costs).max())
        self._runs += 1
        rng = generator(self._trial.seed, Purpose.SECURE, self.round, self._runs)
        ring = torch.from_numpy(np.isin(rng.permutation(members), stayed))
        # Under client-level privacy nobody leaves, and a cohort that is small by chance must count.
        self._is_lost |= not (
            self._trial.pipeline.protects_clients or self._protocol.recovers(ring)
        )
