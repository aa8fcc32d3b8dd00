"""One round's exchanges: their messages, their replies, and what they add up to."""

import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.interface.coordinator import Value
from auxfed.network.bill import NOBODY, Arrears, Downloads, Forecast, identity, no_costs
from auxfed.network.dispatch import Dispatcher
from auxfed.network.replies import Decoder, Received
from auxfed.network.selectors import Candidates, chosen
from auxfed.network.system import System
from auxfed.network.trace import Numbers
from auxfed.state.run_state import CLOCK, Record, RunState
from auxfed_client.aggregators.base import Sent
from auxfed_client.aggregators.compression import Compression
from auxfed_client.aggregators.pipeline import BUFFERS
from auxfed_client.aggregators.privacy import WITHIN
from auxfed_client.data.examples import digest
from auxfed_client.data.partition import Indices
from auxfed_client.exchange.messages import Answers, Cost, Costs, Message, Request, Seat, Task
from auxfed_client.hooks.memory import copied, same
from auxfed_client.model.buffers import MergedBuffers, changed_since, with_changes
from auxfed_client.randomness import Purpose, derive, generator
from auxfed_client.workers.states import residual_name
from auxfed_common.errors import InputError

_SELECTOR, _LAST_X = "selector/", "last x"
MOVING = "moving/"
"""Marks a buffer that first changed during the run, and has travelled since."""
CLIP = "clip"
"""Under this, the pipeline's state has the updates' clip, once it has adapted."""


@dataclass(frozen=True)
class Call:
    """A request, and its clients, each with the number of its message."""

    request: Request
    clients: Indices
    messages: Indices
    overlap: float = 0.0
    """The share of the clients' work during which the messages travel."""

    @property
    def points(self) -> int:
        return len(self.request.messages[0].points or "x")


class Network(ABC):
    """The round after `state`, as a real deployment would see it. `x` is the round's own copy."""

    def __init__(
        self, dispatcher: Dispatcher, system: System, state: RunState, x: Tensor, measure: bool
    ) -> None:
        self.dispatcher, self._system, self._state, self.x = dispatcher, system, state, x
        self._problem = dispatcher.problem
        self._trial = dispatcher.trial
        self._roles = dispatcher.roles
        self.round, self._before, self._measure = state.round + 1, state.participation, measure
        self.decoder = Decoder(dispatcher, self.round, dict(state.pipeline))
        self.lr, self.buffers = 0.0, state.buffers
        self.cohort = self.probing = NOBODY
        """Who has been drawn for an update, and who for a part of g_f."""
        self.probed = self.trained = NOBODY
        """Who has sent a part of g_f, and who anything else, once for each time."""
        self.used: list[int] = []
        """Whose answers the algorithm has been given, besides the probes."""
        self.answers: list[Answers] = []
        """Those of each exchange so far, without what was on the channels."""
        self.seconds: dict[str, float] = defaultdict(float)
        self._now, self._waited = state.clock, 0.0
        self._costs, self._totals = no_costs(1)[0], Counter(exchanges=0)
        self._forecast, self._tasks = Forecast(self._problem, self._trial), Counter[Task]()
        self._last_x = bytes(self._before[_LAST_X].tolist()) if _LAST_X in self._before else b""
        self._probed_at: Mapping[str, Any] = {}
        self._compressed: dict[Hashable, Tensor] = {}
        self._generator = generator(self._trial.seed, Purpose.COHORT, self.round)
        self._selector_state = {
            name.removeprefix(_SELECTOR): value.clone()
            for name, value in self._before.items()
            if str(name).startswith(_SELECTOR)
        }
        self._began_moving = {name for name in state.buffers if MOVING + name in self._before}
        self._moving = self._began_moving | set(dispatcher.plan.info.moving_buffers)
        self._moving -= {*(changed := self._trial.algorithm.changed_buffers)} - self._began_moving
        self._arrears = Arrears(self._before, sum(state.buffers[name].nbytes for name in changed))
        self._downloads = Downloads(
            x, self._trial.pipeline.broadcast, self._current(), self._last_x
        )

    @abstractmethod
    def draw(self) -> None:
        """Chooses the cohort and those who probe, if a round does that first."""

    @abstractmethod
    def _current(self) -> Indices:
        """Returns the clients that had the last round's x, and so need only its change."""

    @abstractmethod
    def _deliver(self, call: Call) -> Received:
        """Decides who answers, has them answer, and adds to the bill and the clock."""

    def exchange(
        self,
        task: Task,
        clients: Indices,
        values: Mapping[Any, Value],
        x: Value | None,
        points: Vectors | None = None,
        steps: range | None = None,
        overlap: int = 0,
    ) -> Received:
        """Runs one of the algorithm's exchanges."""
        if self._trial.pipeline.is_private:
            self._check_private(task, clients)
            self._check_same_points(task, points or {"x": x})
        call = self._call(task, clients, values, x, points)
        if steps:
            request = replace(call.request, steps=steps)
            call = replace(call, request=request, overlap=overlap / len(steps))
        return self._exchange(call)

    def _exchange(self, call: Call) -> Received:
        started, pipeline, task = time.perf_counter(), self._trial.pipeline, call.request.task
        replies = self._deliver(call)
        self.dispatcher.store.settle()
        if pipeline.is_private and not task.probes:
            used = {name for earlier in self.answers for name in earlier.channels}
            if again := used.intersection(replies.answers.channels):
                raise InputError(f"privacy: the accounts cover {min(again)!r} once a round")
        counts = Sent({n: sums for n, sums in replies.answers.sent.sums.items() if n == WITHIN})
        self.answers.append(replace(replies.answers, sent=counts, buffers=MergedBuffers()))
        self._trial.attributes.clients |= replies.answers.changed_attributes
        self.seconds["probe_seconds" if task.probes else "steps_seconds"] += (
            time.perf_counter() - started
        )
        if replies.answers.training:
            self._merge_buffers(replies)
        return replies

    def _check_private(self, task: Task, clients: Indices) -> None:
        """Refuses an exchange that the accounts, which were made before the run, don't cover."""
        if not np.array_equal(clients, self.probing if task.probes else self.cohort):
            raise InputError(
                "privacy: the accounts cover exchanges with net.sample(), and probes of "
                "net.probed(), as they are drawn"
            )
        probe, by_example = self._trial.algorithm.probe, bool(self._trial.pipeline.examples)
        if task.probes and (self._tasks[task] or (probe and probe.with_update)):
            raise InputError("privacy: the accounts cover one probe a round")
        if by_example and not task.probes and (task.function != "train" or self._tasks[task]):
            raise InputError(
                "privacy.level: example covers one exchange of `train` a round, besides the probe"
            )
        if probe and probe.with_update and task.function == "train" and self._tasks[task]:
            raise InputError("privacy: the accounts cover one probe a round")

    def _check_same_points(self, task: Task, points: Mapping[str, Any]) -> None:
        """Refuses a g_i elsewhere than the probe's, whose noise it shares and would cancel."""
        probe = self._trial.algorithm.probe
        if not (self._trial.pipeline.examples and probe and probe.helpers) or probe.with_update:
            return
        if task.probes:
            self._probed_at = copied(points)
        elif not same(points, self._probed_at):
            raise InputError(
                "privacy.level: example covers clients.gradients only after a probe, at its points"
            )

    def _call(
        self,
        task: Task,
        clients: Indices,
        values: Mapping[Any, Value],
        x: Value | None,
        points: Vectors | None = None,
    ) -> Call:
        """Makes each distinct message once."""
        buffers = changed_since(self._problem.first_buffers, self.buffers)
        values = {name: self._decoded_by_clients(name, value) for name, value in values.items()}
        own = [value for value in (x, *values.values()) if isinstance(value, Mapping)]
        messages = dict[int, Message]()
        numbers = np.zeros_like(clients)
        found = dict[Hashable, int]()
        for place, client in enumerate(clients.tolist() if own else [0]):
            key = tuple(identity(value[client]) for value in own)
            if key not in found:
                picked = {name: _for_client(value, client) for name, value in values.items()}
                found[key] = len(messages)
                messages[found[key]] = Message(
                    _for_client(x, client), buffers, picked, self.lr, points
                )
            numbers[place : place + 1] = found[key]
        messages = messages or {0: Message(None, buffers, {}, self.lr, points)}
        return Call(self._request(task, messages), clients, numbers)

    def _request(self, task: Task, messages: dict[int, Message]) -> Request:
        again, self._tasks[task] = self._tasks[task], self._tasks[task] + 1
        kept, trial = self.decoder.kept, self._trial
        return Request(
            task=task,
            round=self.round,
            seed=derive(trial.seed, "again", again) if again else trial.seed,
            messages=messages,
            first_personal=self._state.first_personal,
            clip=kept[CLIP].item() if CLIP in kept else None,
            measure=self._measure,
            changed_attributes=trial.attributes.changed_by_coordinator(trial.algorithm),
        )

    def _run_seats(self, request: Request, seats: list[Seat]) -> Answers:
        """Runs a request. A GPU is sent the state's own x where it can be, which never changes."""
        x, first = self._state.x, request.messages[0]
        sent = first.x is not None and first.x.data_ptr() == self.x.data_ptr()
        if sent and self.dispatcher.backend.device != "cpu" and first.x.equal(x):  # type: ignore[union-attr]
            self.dispatcher.will_resend_x(x)
            messages = {
                n: m._replace(x=x) if m.x is first.x else m for n, m in request.messages.items()
            }
            request = replace(request, messages=messages, global_x=x)
        return self.dispatcher.run(request, seats)

    def _decoded_by_clients(self, name: str, value: Value) -> Value:
        """Compresses a model-sized vector that all are sent, if the run does that."""
        compression, x = self._trial.pipeline.message, self.x
        if not (compression and isinstance(value, Tensor)) or self._downloads.is_x(value):
            return value
        if (value.shape, value.dtype) != (x.shape, x.dtype):
            return value
        if (key := (name, identity(value))) not in self._compressed:
            self._compressed[key] = self._compress(compression, f"/message/{name}", value)
            self._compressed[key, "source"] = value  # so that no other takes its place in memory
            self._downloads.compressed(self._compressed[key], compression)
        return self._compressed[key]

    def _compress(self, compression: Compression, name: str, value: Tensor) -> Tensor:
        residual, kept = None, self.decoder.kept
        if compression.error_feedback:
            key = residual_name(name)
            residual = kept[key] = kept.get(key, torch.zeros_like(value)).clone()
        return compression(value, residual, self._trial.seed, self.round, name)

    def _downloaded(self, call: Call, clients: Indices | None = None) -> Costs:
        """Bills the call's messages, with the buffers that training changes, to its clients."""
        ids, numbers = call.clients, call.messages
        if clients is not None:
            ids, numbers = clients, np.zeros_like(clients)
        costs = no_costs(len(ids))
        moving = [b for n, b in self.buffers.items() if n in self._moving]
        order = np.argsort(numbers, kind="stable")
        for places in filter(len, np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)):
            message = call.request.messages[int(numbers[places[0]])]._replace(buffers={})
            costs[places] = self._downloads.send(
                [*message.tensors(), *moving], ids[places].tolist()
            )
        if self._arrears.total:
            costs[:, Cost.bytes_down] += self._arrears.due(ids)
        return costs

    def add_to_buffers(self, changes: Vectors, size: int) -> None:
        self.buffers = self.buffers | {n: self.buffers[n] + change for n, change in changes.items()}
        self._arrears.total += size

    @property
    def _buffer_bytes(self) -> int:
        return sum(value.nbytes for name, value in self.buffers.items() if name in self._moving)

    def _merge_buffers(self, replies: Received) -> None:
        """Takes in the clients' buffers. No attack reaches one that they don't send."""
        merged, before, pipeline = replies.answers.buffers, self.buffers, self._trial.pipeline
        changed = merged.changed_names()
        if pipeline.protects_clients:
            refuse_changing_buffers(sorted(changed))
        if new := changed - self._moving:  # the clients have sent these unasked
            size = sum(before[name].nbytes for name in new)
            self._costs[Cost.bytes_up] += len(replies.answers.training) * size
            self._totals["exchanges"] = self._totals["exchanges"] or 1
            self._began_moving, self._moving = self._began_moving | new, self._moving | new
        self.buffers = merged.result(before)
        self._decode_buffers(replies, before)

    def _decode_buffers(self, replies: Received, before: Vectors) -> None:
        """Takes the float buffers from their aggregator instead, if they have one."""
        if route := self._trial.pipeline.buffers:
            found = with_changes(before, replies.decoded(BUFFERS, route, route.shape))
            self.buffers |= {name: value for name, value in found.items() if name in self._moving}

    def broadcast(self, x: Tensor) -> Tensor:
        """Returns the new global weights: the old ones, and their change as clients decode it."""
        if (compression := self._trial.pipeline.broadcast) is None:
            return x
        if self.used and not self._downloads.was_sent_x:
            raise InputError(
                "compression.broadcast: it compresses state.x, which the algorithm never sends"
            )
        self._last_x = digest(self._state.x).encode()
        return self._state.x + self._compress(compression, "/x", x - self._state.x)

    def discard(self) -> None:
        """Notes that the round has used none of its updates."""
        self.dispatcher.store.discard()
        if self.used:
            self._totals["unused"] += len(self.used)

    def kept(self) -> dict[Any, Tensor]:
        """Returns what the next round must know of this one."""
        kept = {CLOCK: torch.tensor(self._now, dtype=torch.float64)} if self._now else {}
        kept |= {_SELECTOR + name: value.detach() for name, value in self._selector_state.items()}
        kept |= {MOVING + name: torch.tensor(True) for name in sorted(self._began_moving)}
        last = {_LAST_X: torch.tensor([*self._last_x], dtype=torch.uint8)} if self._last_x else {}
        return kept | last | self._arrears.kept()

    def record(self) -> Record:
        """Returns the round's totals."""
        costs = {cost.name: round(self._costs[cost]) for cost in Cost}
        saved = costs.pop("saved_down") + costs.pop("saved_up")
        if not costs["loss_examples"]:
            del costs["loss_examples"]
        record: Record = {"exchanges": 0} | costs | self._totals
        if length := self.dispatcher.plan.info.tokens:
            record["tokens"] = length * (costs["f_examples"] + costs["h_examples"])
        record |= {"bytes_saved": saved} if self._trial.pipeline.compressions() else {}
        return record | (
            {"simulated_seconds": self._waited} if self._system.settings.has_clock else {}
        )

    def _wait_until(self, time: float) -> None:
        self._now, self._waited = time, self._waited + (time - self._now)

    def _selected(self, among: Indices, size: int, losses: Callable[[Indices], Numbers]) -> Indices:
        """Returns the selector's choice of at most `size` clients."""
        assert self._roles.selector
        shown = among.view()
        shown.flags.writeable = False
        candidates = Candidates(
            self.round,
            min(size, len(among)),
            shown,
            np.asarray(self._problem.partition.sizes[among]),
            self._generator,
            self._selector_state,
            losses,
            self._system.speeds,
        )
        return chosen(self._roles.selector, candidates)


def _for_client(value: Value | None, client: int) -> Any:
    return value[client] if isinstance(value, Mapping) else value


def refuse_changing_buffers(names: list[str]) -> None:
    if names:
        raise InputError(
            f"privacy: training changes the buffer {names[0]}, which would leave the clients "
            "without noise. In place of BatchNorm, use GroupNorm or LayerNorm"
        )
