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
from typing import TypeVar

import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.outer import OuterStep
from auxfed.coordinator.accounting import Accounting, refuse_changing_buffers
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
from auxfed_client.workers.hooks import Hooks, declares_channels
from auxfed_client.workers.job import Job
from auxfed_client.workers.messages import Broadcast, Sent, Update
from auxfed_client.workers.pipeline import BUFFERS, Route, probe_name
from auxfed_common.errors import InputError
from auxfed_common.settings.training import AsynchronySettings, OuterSettings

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
        algorithm, round = self.job.algorithm, state.round + 1
        probe, pipeline = algorithm.probe, self.job.pipeline
        receiver = Receiver(self.job, round, state.pipeline)
        hooks = Hooks(algorithm, self.job.layout, self.job.seed, round)

        # 1. Choose the cohort, and those whose gradients make g_f.
        with hooks.running("probe_at"):
            points = self._points(state) if probe else {}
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
        with hooks.running("broadcast"):
            algorithm_state, message = _pair(algorithm.broadcast(state.algorithm, state.x, g_f))
            message = _tensors(message)
        broadcast = replace(broadcast, message=receiver.message(message, state.x), lr=step_size.lr)
        cohort, answered = participation.train(broadcast)
        _need_answers(cohort.ids, *pipeline.channels.values())
        if probe and probe.with_update:
            _need_answers(answered, pipeline.probe)
        with stopwatch("steps_seconds"):
            update = self.workers.train(broadcast, cohort)
        received = self._received(update, cohort.ids, receiver)
        buffers = self._buffers(update, state.buffers, receiver)
        if self.job.probes_with_steps:
            received["g_f"] = receiver.mean(probe_name("x"), pipeline.probe, update.sent, 0)
        elif probe and probe.with_update:  # their gradients travelled with the updates
            with stopwatch("probe_seconds"):
                received["g_f"] = self.probe(broadcast, answered, receiver)["x"]

        # 4. Aggregate, and move the slow weights.
        with hooks.running("aggregate", partial(self._losses, update)):
            algorithm_state, delta = _pair(algorithm.aggregate(algorithm_state, received))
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

    def _points(self, state: State) -> Vectors:
        job, probe = self.job, self.job.algorithm.probe
        points = _tensors(job.algorithm.probe_at(state.algorithm, state.x))
        if probe and len(points) > probe.points and (self.accounting or job.probe_residuals):
            raise InputError(
                f"algorithm: it probes at {len(points)} points, which privacy and error feedback "
                f"must know beforehand. Give its Probe points={len(points)}"
            )
        return points

    def _received(self, update: Update, cohort: Indices, receiver: Receiver) -> Vectors:
        """Returns what the algorithm's `aggregate` is given."""
        routes, population = self.job.pipeline.channels, self.roles.population
        if not routes:
            return update.sent.sums.copied()
        received, expected = {}, self.roles.cohort_size
        for name, route in routes.items():
            mean = receiver.mean(name, route, update.sent, expected)
            received[name] = mean[0] if route.kind == "number" else mean
        if declares_channels(self.job.algorithm) and not population.evenly:
            private = self.job.pipeline.protects_clients
            share = expected / len(population) if private else population.shares(cohort).sum()
            received["share"] = torch.tensor(share, dtype=self.job.model.dtype)
        return received

    def _buffers(self, update: Update, before: Vectors, receiver: Receiver) -> Vectors:
        buffers, pipeline = update.buffers.result(before), self.job.pipeline
        if pipeline.protects_clients:
            refuse_changing_buffers([name for name in before if buffers[name] is not before[name]])
        if route := pipeline.buffers:
            buffers |= with_changes(before, receiver.mean(BUFFERS, route, update.sent, 0))
        return buffers

    def _losses(self, update: Update) -> dict[int, float]:
        if self.accounting:
            raise InputError("privacy: the algorithm reads context.losses, which no noise covers")
        return {client: loss for (client, _), loss in sorted(update.losses)}

    def _query(self, broadcast: Broadcast, clients: Indices) -> Numbers:
        if self.accounting:
            raise InputError("privacy: cohort.sampling asks for losses, which no noise covers")
        if self.roles.target == "server":
            raise InputError("cohort.sampling: it asks for losses of f, which only the server has")
        return self.workers.losses(broadcast, clients)

    def _record(self, update: Update, cohort: Indices, hooks: Hooks) -> Record:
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
        if x.numel() != state.x.numel():
            raise ValueError(
                f"Δ must have shape {list(state.x.shape)}, not {list(delta.shape)}. `upload` sums "
                "over its clients, or else `aggregate` does, for the names in `collected`"
            )
        return outer_state, x


def _need_answers(clients: Indices, *routes: Route) -> None:
    """Ends the round if these clients are too few. Under privacy, even none are enough."""
    least = [r.defence.least_rows(r.defence.f) if r.defence else int(not r.privacy) for r in routes]
    if len(clients) < max(least, default=1):
        raise TooFewAnswers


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
