"""The Ray backend: a pool of actors in which a lost one costs only time.

Tasks are pure, so whatever a dead or silent actor was doing is simply run again elsewhere.
"""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from auxfed.backends import connection
from auxfed.backends.base import Backend, Item, Outcome, Shared
from auxfed.backends.host import Actor, Environment
from auxfed.backends.parcels import Parcel, pack, unpack
from auxfed.backends.resources import check_workers, choose_device
from auxfed.config.experiment import ExecutionSettings
from auxfed.errors import RunError
from auxfed.signals import deferred
from auxfed_client import usercode
from auxfed_client.errors import InputError, UserCodeError

log = logging.getLogger("auxfed")

_AHEAD = 4
"""Results wait in memory for the earlier ones, so each actor may be this many tasks ahead."""
_POLL_SECONDS = 0.5
_START_SECONDS = 600
_FIRST_TASK_SECONDS = 3600


@dataclass
class _Call:
    index: int
    item: Parcel
    failures: int = 0


@dataclass(eq=False)
class _Slot:
    actor: Any
    starting: Any
    """The call that makes its host, until that has returned."""
    calls: deque[tuple[Any, _Call]] = field(default_factory=deque)
    since: float = field(default_factory=time.monotonic)
    """When it began what it is doing now."""


class RayBackend(Backend):
    def __init__(self, settings: ExecutionSettings, stack: ExitStack, queue: int) -> None:
        super().__init__(settings, stack)
        self._queue = queue
        if settings.address and not ray.is_initialized():
            stack.enter_context(connection.joined(settings.address))
        self._private = not ray.is_initialized()
        self._resources = (
            connection.local_resources() if self._private else connection.cluster_resources()
        )
        self.device = choose_device(settings, self._resources)
        check_workers(settings, self.device, self._resources)
        self._slots: list[_Slot] = []
        self._again: deque[_Call] = deque()
        self._longest: dict[object, float] = {}
        self._failed_starts = 0
        self._surveyed = self._last_alive = time.monotonic()

    @property
    def workers(self) -> int:  # type: ignore[override]
        return sum(slot.starting is None for slot in self._slots)

    def start(self, make_host: Callable[[str], Any], code: Path, useful: int) -> None:
        settings, self._useful = self._settings, useful
        try:
            parcel = pack(make_host)
        except Exception as error:
            raise InputError(
                f"The model, data or algorithm can't be sent to workers: {error}. Define it in a "
                "module, without open files or locks, or set execution.backend: inline"
            ) from error
        if self._private:
            gpus = self._resources.gpus if self.device == "cuda" else 0
            with deferred():
                cores = self._wanted() * settings.threads
                self._stack.enter_context(connection.private_ray(cores, gpus))
        self._stack.callback(self._end_actors)
        search_path = [] if settings.address else list(sys.path)
        numerics = self.device, settings.threads, settings.deterministic
        self._environment = Environment(*numerics, code, usercode.snapshot(code), search_path)
        self._make_host: Any = ray.put(parcel)  # with the data: Ray keeps one copy on each node
        self._actor_class: Any = ray.remote(Actor).options(
            num_cpus=settings.threads,
            num_gpus=settings.gpus_per_worker if self.device == "cuda" else 0,
            scheduling_strategy="SPREAD",
            enable_task_events=False,
        )
        self._last_alive = time.monotonic()
        while self.workers < (self._wanted() if self._private else 1):
            self._wait(timeout=_START_SECONDS)

    def map(
        self, task: Callable[[Any, Shared, Item], Outcome], shared: Shared, items: Iterable[Item]
    ) -> Iterator[Outcome]:
        common = ray.put(pack((task, shared)))
        fresh = (_Call(index, pack(item)) for index, item in enumerate(items))
        finished: dict[int, Parcel] = {}
        issued = delivered = 0
        longest, exhausted = 0.0, False
        while not exhausted or delivered < issued:
            while slot := self._idlest():
                if self._again:
                    call = self._again.popleft()
                elif issued - delivered >= _AHEAD * len(self._slots):
                    break
                elif following := next(fresh, None):
                    call, issued = following, issued + 1
                else:
                    exhausted = True
                    break
                slot.since = slot.since if slot.calls else time.monotonic()
                slot.calls.append((slot.actor.run.remote(common, call.item), call))
            if delivered in finished:
                delivered += 1
                yield unpack(finished.pop(delivered - 1))
            elif delivered < issued or not exhausted:
                for index, parcel, seconds in self._wait(self._timeout(task)):
                    finished[index], longest = parcel, max(longest, seconds)
        self._longest[task] = max(longest, self._longest.get(task, 0))

    def _timeout(self, task: object) -> float:
        """After how many seconds an actor counts as hung."""
        if self._settings.timeout_seconds:
            return self._settings.timeout_seconds
        return max(60, 20 * self._longest[task]) if task in self._longest else _FIRST_TASK_SECONDS

    def _idlest(self) -> _Slot | None:
        free = [s for s in self._slots if s.starting is None and len(s.calls) < self._queue]
        return min(free, key=lambda slot: len(slot.calls), default=None)

    def _wait(self, timeout: float) -> list[tuple[int, Parcel, float]]:
        """Tends the pool until something happens. Gives the task that finished, if one did."""
        self._fill()
        busy = {s.starting or s.calls[0][0]: s for s in self._slots if s.starting or s.calls}
        ready, _ = ray.wait(list(busy), timeout=_POLL_SECONDS)
        if not ready:
            self._check_patience(timeout)
            return []
        slot = busy[ready[0]]
        try:
            failed, parcel = ray.get(ready[0])
        except RayError as error:
            self._replace(slot, f"was lost ({type(error).__name__})")
            return []
        if failed:
            problem: InputError | UserCodeError = unpack(parcel)
            raise problem
        seconds, slot.since = time.monotonic() - slot.since, time.monotonic()
        if slot.starting:
            slot.starting, self._failed_starts = None, 0
            return []
        return [(slot.calls.popleft()[1].index, parcel, seconds)]

    def _check_patience(self, timeout: float) -> None:
        now = time.monotonic()
        for slot in list(self._slots):
            # The limit doubles with each failure, in case the task is only slow.
            if slot.calls and now - slot.since > timeout * 2 ** slot.calls[0][1].failures:
                self._replace(slot, f"was silent for {now - slot.since:.0f} s")
            elif slot.starting and self._private and now - slot.since > _START_SECONDS:
                self._replace(slot, "didn't start")
        if not self.workers and now - self._last_alive > _START_SECONDS:
            raise RunError(f"No worker could be started in {_START_SECONDS} s: {self._resources}")

    def _replace(self, slot: _Slot, what: str) -> None:
        self._slots.remove(slot)
        ray.kill(slot.actor)
        calls = [call for _, call in slot.calls]
        self._again.extend(calls)
        self.retries += len(calls)
        if calls:
            failures = calls[0].failures = calls[0].failures + 1
        else:
            self._failed_starts += 1
            failures = self._failed_starts // (len(self._slots) + 1)
        if failures > self._settings.retries:
            raise RunError(
                f"A worker {what}, and the same {'chunk' if calls else 'start-up'} has now failed "
                f"{failures} times (execution.retries). Workers that run out of memory end like "
                "this: try a smaller execution.chunk_size or fewer execution.workers"
            )
        log.warning("A worker %s. It is being replaced, and its work runs again.", what)

    def _wanted(self) -> int:
        slots = int(
            self._resources.slots(self._settings, self.device) * self._settings.cluster_share
        )
        return self._settings.workers or max(1, min(slots, self._useful))

    def _fill(self) -> None:
        """Starts actors in place of lost ones, and on nodes that have joined."""
        now = time.monotonic()
        if self.workers:
            self._last_alive = now
        if not self._private and now - self._surveyed > 2:
            self._resources, self._surveyed = connection.cluster_resources(), now
        for _ in range(self._wanted() - len(self._slots)):
            actor = self._actor_class.remote()
            self._slots.append(_Slot(actor, actor.start.remote(self._environment, self._make_host)))

    def _end_actors(self) -> None:
        for slot in self._slots:
            ray.kill(slot.actor)
        self._slots, self._make_host = [], None
