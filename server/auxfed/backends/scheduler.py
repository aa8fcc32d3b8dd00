"""Keeps a pool of workers busy, and replaces those that die or fall silent.

Calls are pure, so whatever a lost worker was doing is run again elsewhere, unless only that worker
could do it.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from auxfed_common.errors import RunError
from auxfed_common.settings.operation import ExecutionSettings

log = logging.getLogger("auxfed")

_POLL_SECONDS = 0.5
_START_SECONDS = 600
_FIRST_TASK_SECONDS = 3600
_LEAST_SECONDS = 60


def time_limit(slowest: float | None, timeout: float | None) -> float:
    """Returns the seconds of silence after which work counts as hung. It may only be slow."""
    return timeout or (
        _FIRST_TASK_SECONDS if slowest is None else max(_LEAST_SECONDS, 20 * slowest)
    )


class WorkerLost(Exception):
    """A worker died, or its node left."""


class Pool(Protocol):
    """What the scheduler needs of Ray. A call's results are handles, of which one is its reply."""

    def wanted(self) -> int:
        """Returns how many workers there should be now."""

    def spawn(self) -> tuple[Any, Any]:
        """Returns a new worker, and the reply that will name its node once it has started."""

    def first_ready(self, replies: Sequence[Any], seconds: float) -> Any | None: ...

    def read(self, reply: Any) -> Any:
        """Returns the outcome, or raises `WorkerLost` or whatever the call raised."""

    def is_advancing(self, worker: Any) -> bool:
        """Returns whether a worker has said so since this was last asked. It doesn't wait."""

    def kill(self, worker: Any) -> None: ...

    def now(self) -> float: ...


@dataclass(eq=False)
class Call:
    """Work for any one worker."""

    kind: object
    """Calls of one kind are expected to take about as long for their cost."""
    send: Callable[[Any], Sequence[Any]]
    """Starts it on a worker, and returns its reply and its other results."""
    cost: float = 1
    node: str | None = None
    """Where it would best run."""
    beats: bool = False
    """Whether it may take any time, so long as its worker says that it is advancing."""
    failures: int = 0
    home: "Slot | None" = None
    """The only worker that can run it, if there is one."""
    forgotten: bool = False
    """Whether its exchange has ended, so that nobody waits for its outcome."""


class Done(NamedTuple):
    call: Call
    reply: Any
    results: Sequence[Any]
    node: str


@dataclass(eq=False)
class Slot:
    """One worker, from its start until it is `lost`."""

    worker: Any
    starting: Any
    """The reply to its start, until that has come."""
    since: float
    """When it began what it is doing now."""
    node: str = ""
    calls: deque[tuple[Sequence[Any], Call]] = field(default_factory=deque)
    lost: bool = False


class Scheduler:
    """Gives each worker up to `queue` calls at once. With `prompt`, a start never has to wait."""

    def __init__(self, pool: Pool, settings: ExecutionSettings, queue: int, prompt: bool) -> None:
        self._pool, self._settings, self._queue, self._prompt = pool, settings, queue, prompt
        self.retries = self.losses = 0
        self.waiting: list[Call] = []
        """The calls that no worker has yet, in the order in which to start them."""
        self.pace: dict[object, float] = {}
        """For each kind, the seconds that its last call took for each unit of cost."""
        self._slots: list[Slot] = []
        self._slowest: dict[object, float] = {}
        self._seen: dict[object, float] = {}
        self._failed_starts = 0
        self._last_alive = pool.now()

    @property
    def workers(self) -> int:
        return len(self.ready())

    def ready(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.starting is None]

    def busy_workers(self) -> list[Any]:
        return [slot.worker for slot in self._slots if slot.calls]

    def await_workers(self, number: int, seconds: float = math.inf) -> None:
        until = self._pool.now() + seconds
        while self.workers < number and self._pool.now() < until:
            self._tend()

    def await_idle(self, slots: Sequence[Slot], seconds: float = math.inf) -> bool:
        """Returns whether these workers have ended the calls that were forgotten."""
        until = self._pool.now() + seconds
        while (busy := any(s.calls and not s.lost for s in slots)) and self._pool.now() < until:
            self._tend()
        return not busy

    def submit(self, call: Call) -> None:
        """Raises `WorkerLost` if the call's home is."""
        if call.home is None:
            self.waiting.append(call)
        elif call.home.lost:
            raise WorkerLost
        else:
            self._give(call, call.home)

    def next(self) -> Done:
        """Waits for any call to finish, or raises `WorkerLost` for the home of one."""
        while True:
            self._assign()
            if done := self._tend():
                self._assign()
                return done

    def end_exchange(self) -> None:
        """Forgets the calls that are left, and bases time limits on those that finished."""
        self.waiting.clear()
        for slot in self._slots:
            for _, call in slot.calls:
                call.forgotten = True
        self._slowest |= self._seen

    def close(self) -> None:
        for slot in self._slots:
            self._pool.kill(slot.worker)
            slot.lost = True
        self._slots = []

    def _assign(self) -> None:
        """Hands out calls. One queues behind another only while plenty are left for the others."""
        ready = self.ready()
        while self.waiting and ready:
            load = min(len(slot.calls) for slot in ready)
            if load >= (self._queue if len(self.waiting) > len(ready) else 1):
                return
            free = {slot.node: slot for slot in ready[::-1] if len(slot.calls) == load}
            call = next((each for each in self.waiting if each.node in free), self.waiting[0])
            slot = free.get(call.node or "") or next(iter(free.values()))
            self.waiting.remove(call)
            self._give(call, slot)

    def _give(self, call: Call, slot: Slot) -> None:
        slot.since = slot.since if slot.calls else self._pool.now()
        slot.calls.append((call.send(slot.worker), call))

    def _tend(self) -> Done | None:
        """Looks after the pool until something happens. Returns the call, if one finished."""
        pool = self._pool
        for _ in range(pool.wanted() - len(self._slots)):
            self._slots.append(Slot(*pool.spawn(), since=pool.now()))
        busy = {s.starting or s.calls[0][0][0]: s for s in self._slots if s.starting or s.calls}
        if self.workers:
            self._last_alive = pool.now()
        if (ready := pool.first_ready(list(busy), _POLL_SECONDS)) is None:
            self._check_patience()
            return None
        slot = busy[ready]
        seconds, slot.since = pool.now() - slot.since, pool.now()
        forgotten = slot.calls and slot.calls[0][1].forgotten
        try:
            reply = pool.read(ready)
        except WorkerLost as error:
            self._replace(slot, f"was lost ({error})")
            return None
        except Exception:
            if not forgotten:
                raise
        if forgotten:
            slot.calls.popleft()
            return None
        if slot.starting:
            slot.starting, slot.node, self._failed_starts = None, reply, 0
            return None
        (_, *results), call = slot.calls.popleft()
        self.pace[call.kind] = seconds / call.cost
        self._seen[call.kind] = max(self._seen.get(call.kind, 0), seconds / call.cost)
        return Done(call, reply, results, slot.node)

    def _limit(self, call: Call) -> float:
        pace = 0 if call.beats else self._slowest.get(call.kind)
        slowest = None if pace is None else pace * call.cost
        return time_limit(slowest, self._settings.timeout_seconds) * 2.0**call.failures

    def _check_patience(self) -> None:
        now = self._pool.now()
        for slot in list(self._slots):
            if slot.calls and slot.calls[0][1].beats and self._pool.is_advancing(slot.worker):
                slot.since = now
            if slot.calls and now - slot.since > self._limit(slot.calls[0][1]):
                self._replace(slot, f"was silent for {now - slot.since:.0f} s")
            elif slot.starting and self._prompt and now - slot.since > _START_SECONDS:
                self._replace(slot, "didn't start")
        if not self.workers and now - self._last_alive > _START_SECONDS:
            raise RunError(f"No worker could be started in {_START_SECONDS} s: {self._pool}")

    def _replace(self, slot: Slot, what: str) -> None:
        self._slots.remove(slot)
        self._pool.kill(slot.worker)
        calls, slot.lost = [call for _, call in slot.calls if not call.forgotten], True
        self.waiting[:0] = calls
        self.retries, self.losses = self.retries + len(calls), self.losses + 1
        failures, pinned = 0, any(call.home for call in calls)
        if calls and not pinned:  # or else its caller counts
            failures = calls[0].failures = calls[0].failures + 1
        elif slot.starting:
            self._failed_starts += 1
            failures = self._failed_starts // (len(self._slots) + 1)
        if failures > self._settings.retries:
            raise RunError(
                f"A worker {what}, and the same {'task' if calls else 'start-up'} has now failed "
                f"{failures} times (execution.retries). Workers that run out of memory end like "
                "this: try a smaller execution.chunk_size or fewer execution.workers"
            )
        log.warning("A worker %s. It is being replaced, and its work runs again.", what)
        if pinned:
            raise WorkerLost
