"""The round loop: sample, probe, take the local steps, aggregate, take the outer step.

The same code serves every algorithm, target, helper, engine and backend.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.outer import OuterStep
from auxfed.coordinator.accounting import Accounting, refuse_changing_buffers
from auxfed.coordinator.algorithm import CoordinatorHooks, Received
from auxfed.coordinator.buffered import Buffered
from auxfed.coordinator.dispatch import Dispatcher
from auxfed.coordinator.participation import Participation
from auxfed.coordinator.population import Roles
from auxfed.coordinator.receiving import Receiver, TooFewAnswers
from auxfed.coordinator.state import Record, State
from auxfed.coordinator.step_size import AutoStepSize, BlownUp, StepSize
from auxfed.coordinator.store import ClientStore
from auxfed.coordinator.synchronous import Synchronous
from auxfed.coordinator.system import System
from auxfed.coordinator.trace import Numbers
from auxfed_client.data.partition import Indices
from auxfed_client.model.buffers import with_changes
from auxfed_client.workers.job import Job
from auxfed_client.workers.messages import Broadcast, Sent, Update, stacked
from auxfed_client.workers.pipeline import BUFFERS, Route, probe_name
from auxfed_common.errors import InputError
from auxfed_common.settings.training import AsynchronySettings, OuterSettings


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
    asynchrony: AsynchronySettings
    outer: OuterSettings
    store: ClientStore
    workers: Dispatcher
    accounting: Accounting | None = None
    measured: Collection[str] = ()
    """Which of drift and momentum_norm to add to the records. Neither changes the weights."""

    def rounds(self, state: State, until: int) -> Iterator[tuple[State, Record]]:
        """Yields the state and the record of each round after `state`.

        A round's client states are only staged when it is yielded, so a caller that leaves the
        loop abandons it whole. They are committed when the loop goes on, unless the caller has.
        """
        while state.round < until:
            round, stopwatch = state.round + 1, _Stopwatch()
            with stopwatch("seconds"):
                participation, step_size = self._participation(state), self._step_size(state)
                try:
                    state, record = self._round(state, participation, step_size, stopwatch)
                except (TooFewAnswers, BlownUp) as reason:
                    self.store.discard()
                    participation.discard()
                    state, record = replace(state, round=round), {"clients": [], "local_loss": None}
                    too_few = isinstance(reason, TooFewAnswers) and self.job.pipeline.has_rule
                    record |= {"skipped": True} if too_few else {}
            state, record = replace(state, step_size=step_size.kept()), record | step_size.record()
            kept = state.pipeline
            if self.accounting:
                senders = participation.trained, participation.probed
                kept, spent = self.accounting.charge(kept, round, *senders)
                record |= spent
            state = replace(state, pipeline=kept, participation=participation.kept())
            yield state, {"round": round, **record, **stopwatch.times, **participation.record()}
            self.store.commit(round)

    def _participation(self, state: State) -> Participation:
        parts = self.job, self.roles, self.system, state
        return Buffered(*parts, self.asynchrony) if self.asynchrony.is_on else Synchronous(*parts)

    def _step_size(self, state: State) -> StepSize:
        if self.job.local.lr == "auto":
            return AutoStepSize(self.job, state, self.roles, self.outer)
        return StepSize(self.job, state)

    def _round(
        self, state: State, participation: Participation, step_size: StepSize, stopwatch: _Stopwatch
    ) -> tuple[State, Record]:
        """Runs the round after `state`, or raises `TooFewAnswers` or `BlownUp`."""
        round, probe, pipeline = state.round + 1, self.job.algorithm.probe, self.job.pipeline
        receiver = Receiver(self.job, round, state.pipeline)
        hooks = CoordinatorHooks(self.job, round, state.x)

        # 1. Choose the cohort, and those whose gradients make g_f.
        points = hooks.probe_at(state.algorithm) if probe else {}
        broadcast = Broadcast(round, state.x, state.buffers, points, measure=bool(self.measured))
        broadcast = replace(broadcast, clip=receiver.clip, first_personal=state.first_personal)
        participation.draw(broadcast, partial(self._query, broadcast))

        # 2. Probe, if the local steps need g_f.
        g_f: Vectors = {}
        if probe and not probe.with_update:
            _need_answers(answered := participation.probe(broadcast), pipeline.probe)
            with stopwatch("probe_seconds"):
                sent = self.workers.probe(step_size.ask(broadcast, participation), answered)
                g_f = self._g_f(sent, broadcast, receiver)
                step_size.steer(participation, sent, g_f)

        # 3. Send the algorithm's message, and take the local steps.
        algorithm_state, message = hooks.broadcast(state.algorithm, g_f)
        broadcast = replace(
            broadcast,
            message=receiver.message(message, state.x),
            lr=step_size.lr,
            changed_attributes=frozenset(self.job.attributes.coordinators),
        )
        cohort, answered = participation.train(broadcast)
        _need_answers(cohort.ids, *pipeline.channels.values())
        if probe and probe.with_update:
            _need_answers(answered, pipeline.probe)
        with stopwatch("steps_seconds"):
            update = self.workers.train(broadcast, cohort)
        received = self._received(update, cohort.ids, receiver)
        buffers = self._buffers(update, state.buffers, receiver, participation)
        if self.job.probes_with_steps:
            received["g_f"] = receiver.mean(probe_name("x"), pipeline.probe, update.sent, 0)
        elif probe and probe.with_update:  # their gradients travelled with the updates
            with stopwatch("probe_seconds"):
                received["g_f"] = self.probe(broadcast, answered, receiver)["x"]

        # 4. Aggregate, and move the slow weights.
        algorithm_state, delta = hooks.aggregate(algorithm_state, received, update)
        outer_state, x = self._outer_step(state, delta)
        step_size.check(delta, update.loss)
        x, record = receiver.weights(state.x, x), self._record(update, cohort.ids, hooks)
        record |= receiver.adapt_clip(update.sent, self.roles.cohort_size)
        kept = algorithm_state, outer_state, receiver.kept, state.personal
        return State(round, x, buffers, *kept), record

    def probe(self, broadcast: Broadcast, clients: Indices, receiver: Receiver) -> Vectors:
        """Returns g_f, the estimate of Σ p_i·g_i, at each of the broadcast's points."""
        return self._g_f(self.workers.probe(broadcast, clients), broadcast, receiver)

    def _g_f(self, sent: Sent, broadcast: Broadcast, receiver: Receiver) -> Vectors:
        route, size = self.job.pipeline.probe, self.roles.probe_size
        return {n: receiver.mean(probe_name(n), route, sent, size) for n in broadcast.points}

    def _received(self, update: Update, cohort: Indices, receiver: Receiver) -> Vectors:
        """Returns what the algorithm's `aggregate` is given."""
        routes, population = self.job.pipeline.channels, self.roles.population
        if not routes:
            rows = {name: stacked(each) for name, each in update.sent.rows.items()}
            return update.sent.sums.copied() | rows
        received, expected = Received(), self.roles.cohort_size
        for name, route in routes.items():
            if route.collected:
                value = stacked(update.sent.rows[name])
            else:
                value = receiver.mean(name, route, update.sent, expected)
            received[name] = value[..., 0] if route.kind == "number" else value
        if not population.evenly:
            private = self.job.pipeline.protects_clients
            share = expected / len(population) if private else population.shares(cohort).sum()
            received["share"] = torch.tensor(share, dtype=self.job.model.dtype)
        return received

    def _buffers(
        self, update: Update, before: Vectors, receiver: Receiver, participation: Participation
    ) -> Vectors:
        """Returns the new shared buffers. No attack reaches one that clients don't send."""
        buffers, pipeline = update.buffers.result(before), self.job.pipeline
        changed = sorted(update.buffers.changed_names())
        if pipeline.protects_clients:
            refuse_changing_buffers(changed)
        participation.add_moving({name: before[name] for name in changed})
        if route := pipeline.buffers:
            found = with_changes(before, receiver.mean(BUFFERS, route, update.sent, 0))
            buffers |= {name: b for name, b in found.items() if name in participation.moving}
        return buffers

    def _query(self, broadcast: Broadcast, clients: Indices) -> Numbers:
        if self.accounting:
            raise InputError("privacy: cohort.sampling asks for losses, which no noise covers")
        if self.roles.target == "server":
            raise InputError("cohort.sampling: it asks for losses of f, which only the server has")
        return self.workers.losses(broadcast, clients)

    def _record(self, update: Update, cohort: Indices, hooks: CoordinatorHooks) -> Record:
        weight = update.loss_weight if self.job.pipeline.bounds_clients else 1
        record = {
            "clients": cohort.tolist(),
            "local_loss": update.loss / weight if weight else None,
        }
        record |= {name: (v[0] / v[1]).item() for name, v in update.recorded.vectors.items()}
        record |= {name: value.item() for name, value in hooks.recorded.items()}
        squares = {"drift": update.squared_moves, "momentum_norm": update.squared_offsets}
        measured = self.measured if len(cohort) else ()
        return record | {name: math.sqrt(squares[name] / len(cohort)) for name in measured}

    def _outer_step(self, state: State, delta: Tensor) -> tuple[Vectors, Tensor]:
        outer = self.outer
        assert outer.alpha is not None
        step = OuterStep(outer.optimizer, outer.beta, outer.beta2, outer.tau)
        alpha = outer.alpha * outer.schedule.factor(state.round + 1)
        outer_state, x = step(state.outer, state.x, delta, alpha)
        return outer_state, x.to(state.x.dtype)


def _need_answers(clients: Indices, *routes: Route) -> None:
    """Ends the round if these clients are too few. Under privacy, even none are enough."""
    least = [r.defence.least_rows(r.defence.f) if r.defence else int(not r.privacy) for r in routes]
    if len(clients) < max(least, default=1):
        raise TooFewAnswers
