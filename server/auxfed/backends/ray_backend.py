"""The Ray backend: a pool of actors, each of which hosts many clients."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import ray
from ray.exceptions import RayError
from torch import Tensor

from auxfed.backends import cluster, connection
from auxfed.backends.actor import (
    INLINE_BYTES,
    SAVING_SECONDS,
    Actor,
    Environment,
    RunActor,
    SumLost,
)
from auxfed.backends.base import Backend, Item, Outcome, Shared, States
from auxfed.backends.exchange import Exchange
from auxfed.backends.lasting import Lasting
from auxfed.backends.payloads import OpenedOnce, pack, unpack
from auxfed.backends.resources import (
    Resources,
    check_workers,
    choose_device,
    this_machine,
    workers_wanted,
)
from auxfed.backends.scheduler import Call, Scheduler, WorkerLost
from auxfed.backends.shared_memory import StateFile
from auxfed.backends.sums import Tree
from auxfed.signals import deferred
from auxfed_common import usercode
from auxfed_common.errors import InputError, RunError
from auxfed_common.settings.operation import ExecutionSettings

log = logging.getLogger("auxfed")

_AHEAD = 4
"""Results wait in memory for the earlier ones, so each actor may be this many tasks ahead."""
_SURVEY_SECONDS, _SPREADING_SECONDS = 2, 10


class _Actors:
    """The scheduler's pool. `useful` workers are the most that would have work.

    `unusable` are the nodes whose GPUs torch can't use.
    """

    def __init__(
        self,
        settings: ExecutionSettings,
        device: str,
        resources: Resources,
        unusable: Mapping[str, str],
        useful: int,
        whole_runs: bool,
    ) -> None:
        self._settings, self._device, self._useful = settings, device, useful
        self.resources, self._unusable, self._surveyed = resources, unusable, self.now()
        self._questions: dict[Any, Any] = {}
        self._warned: set[str] = set()
        self._class: Any = ray.remote(RunActor if whole_runs else Actor).options(
            max_concurrency=3 if whole_runs else 1,  # a run, is_advancing and stop
            num_cpus=settings.threads,
            num_gpus=settings.gpus_per_worker if device == "cuda" else 0,
            scheduling_strategy="SPREAD",
            enable_task_events=False,
            **cluster.avoiding(unusable if device == "cuda" else {}),
        )
        self.start_arguments: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return str(self.resources)

    def wanted(self) -> int:
        if not self.resources.crowd and self.now() - self._surveyed > _SURVEY_SECONDS:
            self.resources = replace(self.resources, nodes=cluster.nodes(self._unusable))
            self._surveyed = self.now()
        return workers_wanted(self._settings, self._device, self.resources, self._useful)

    def spawn(self) -> tuple[Any, Any]:
        actor = self._class.remote()
        return actor, actor.start.remote(*self.start_arguments)

    def first_ready(self, replies: Sequence[Any], seconds: float) -> Any | None:
        return next(iter(ray.wait(list(replies), timeout=seconds)[0]), None)

    def read(self, reply: Any) -> Any:
        try:
            failed, payload, warnings = ray.get(reply)
        except RayError as error:
            raise WorkerLost(type(error).__name__) from None
        for message in warnings:
            if message not in self._warned:
                self._warned.add(message)
                log.warning("%s", message)
        if failed:
            raise unpack(payload)
        return unpack(payload)

    def is_advancing(self, worker: Any) -> bool:
        asked = self._questions.get(worker)
        if asked and not ray.wait([asked], timeout=0)[0]:
            return False
        self._questions[worker] = worker.is_advancing.remote(self._settings.timeout_seconds)
        try:
            return bool(asked and ray.get(asked))
        except RayError:
            return False  # its call's reply says the same

    def kill(self, worker: Any) -> None:
        self._questions.pop(worker, None)
        ray.kill(worker)

    now = staticmethod(time.monotonic)


@contextmanager
def _sending() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(
            f"The model, data or algorithm can't be sent to workers: {error}. Define it in a "
            "module, without open files or locks, or set execution.backend: inline"
        ) from error


class RayBackend(Backend):
    """Workers as Ray actors. `queue` and `whole_runs` are those of `open_backend`."""

    def __init__(
        self, settings: ExecutionSettings, stack: ExitStack, queue: int, whole_runs: bool
    ) -> None:
        super().__init__(settings, stack)
        self._queue, self._whole_runs, self.where = queue, whole_runs, settings.address or "Ray"
        connection.check_direct(settings.address)
        if settings.address and not ray.is_initialized():
            stack.enter_context(connection.joined(settings.address))
        self._private = not connection.is_callers()
        self._unusable = {} if self._private else cluster.unusable_gpus(settings)
        self._resources = (
            this_machine(settings) if self._private else cluster.resources(self._unusable)
        )
        self.device = choose_device(settings, self._resources)
        check_workers(settings, self.device, self._resources)
        self._scheduler: Scheduler | None = None
        self._lasting = Lasting()
        self._file: StateFile | None = None

    @property
    def workers(self) -> int:  # type: ignore[override]
        return self._scheduler.workers if self._scheduler else 0

    @property
    def retries(self) -> int:  # type: ignore[override]
        return self._scheduler.retries if self._scheduler else 0

    def start(self, make_host: Callable[[str], Any], code: usercode.Bundle, useful: int) -> None:
        settings = self._settings
        with _sending():
            payload = pack((make_host, usercode.named_in_main))
        self._actors = actors = _Actors(
            settings, self.device, self._resources, self._unusable, useful, self._whole_runs
        )
        if self._private:
            gpus = self._resources.gpu_ids if self.device == "cuda" else []
            with deferred():
                cores = actors.wanted() * settings.threads
                self._stack.enter_context(connection.private_ray(cores, len(gpus), gpus))
        self._scheduler = Scheduler(actors, settings, self._queue, prompt=self._private)
        self._stack.callback(self._end_actors, self._scheduler)
        search_path = [] if settings.address else list(sys.path)
        numerics = self.device, settings.threads, settings.deterministic
        environment = Environment(*numerics, *code, search_path)
        # The payload has the data, of which Ray keeps one copy on each node.
        actors.start_arguments = environment, ray.put(payload)
        self._store_bytes = connection.object_store_bytes()
        shared = self.device == "cuda" and settings.gpus_per_worker < 1
        nodes = cluster.nodes(self._unusable) if shared else []
        with cluster.spreading(settings, nodes, actors.wanted()):
            # Not for long: if another job takes the room that was left, ours need the rest.
            self._scheduler.await_workers(1, _SPREADING_SECONDS)
        self._scheduler.await_workers(actors.wanted() if self._private else 1)

    def map(
        self, task: Callable[[Any, Shared, Item], Outcome], shared: Shared, items: Iterable[Item]
    ) -> Iterator[Outcome]:
        scheduler, common, items = self._started(), ray.put(pack((task, shared))), iter(items)
        calls: list[Call] = []
        finished: dict[Call, Outcome] = {}

        def send(item: Item, actor: Any) -> list[Any]:
            return [actor.run.remote(common, pack(item))]

        try:
            while True:
                room = max(0, _AHEAD * max(1, scheduler.workers) - len(calls))
                fresh = [
                    Call(task, partial(send, item), beats=self._whole_runs)
                    for item in islice(items, room)
                ]
                calls += fresh
                scheduler.waiting += fresh
                if not calls:
                    return
                if calls[0] in finished:
                    yield finished.pop(calls.pop(0))
                else:
                    done = scheduler.next()
                    finished[done.call] = done.reply
        finally:
            scheduler.end_exchange()

    def share(self, value: Any) -> Any:
        with _sending():
            return OpenedOnce(value)

    def will_resend(self, tensors: Iterable[Tensor]) -> None:
        self._lasting.add(tensors)

    def total(
        self,
        task: Callable[..., Any],
        shared: Any,
        tree: Tree[Any],
        store: States | None = None,
    ) -> Any:
        scheduler = self._started()
        for _ in range(self._settings.retries + 1):
            try:
                places = self._place_for(store, tree.size)
                return Exchange(scheduler, task, shared, store, *places, self._lasting).total(tree)
            except SumLost:
                log.warning("A node left with a partial sum, so the exchange runs again.")
            finally:
                scheduler.end_exchange()
        raise RunError("Nodes keep leaving with their results (execution.retries)")

    def _place_for(self, store: States | None, clients: int) -> tuple[bool, StateFile | None]:
        """Returns whether large new states stay on a cluster's nodes, or else any file for them."""
        if store is None or store.state_bytes < INLINE_BYTES:
            return False, None
        needed = clients * store.state_bytes
        if not self._private:
            return store.remote_bytes + needed <= self._store_bytes / 2, None
        if hasattr(os, "memfd_create") and self._file is None:
            self._file = StateFile()
        return False, self._file if needed <= store.room else None

    def _started(self) -> Scheduler:
        assert self._scheduler is not None
        return self._scheduler

    def _end_actors(self, scheduler: Scheduler) -> None:
        if self._whole_runs and (saving := [w.stop.remote() for w in scheduler.busy_workers()]):
            ray.wait(saving, num_returns=len(saving), timeout=SAVING_SECONDS)
        scheduler.close()
        self._actors.start_arguments = ()
