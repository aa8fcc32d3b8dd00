"""The Ray backend: a pool of actors, each of which hosts many clients."""

import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import ray
from ray.exceptions import RayError
from torch import Tensor

from aux_opt import Vectors
from auxfed.backends import cluster, connection
from auxfed.backends.actor import (
    INLINE_BYTES,
    SAVING_SECONDS,
    Actor,
    Environment,
    RunActor,
    SumLost,
)
from auxfed.backends.base import (
    Backend,
    Item,
    Outcome,
    Places,
    RemoteState,
    Shared,
    StateLost,
    States,
)
from auxfed.backends.exchange import Exchange, ResidentExchange
from auxfed.backends.lasting import Lasting
from auxfed.backends.payloads import OpenedOnce, pack, unpack
from auxfed.backends.residence import Residence, holders
from auxfed.backends.resources import (
    Resources,
    check_workers,
    choose_device,
    this_machine,
    workers_per_gpu,
    workers_wanted,
)
from auxfed.backends.scheduler import Call, Scheduler, WorkerLost
from auxfed.backends.sent_states import as_given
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


def _called(host: Any, task: Callable[[Any], Any], _: None) -> Any:
    return task(host)


class RayBackend(Backend):
    """Workers as Ray actors. `queue` and `whole_runs` are those of `open_backend`."""

    is_remote = True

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
        self._failures = Counter[object]()

    @property
    def workers(self) -> int:  # type: ignore[override]
        return self._scheduler.workers if self._scheduler else 0

    @property
    def retries(self) -> int:  # type: ignore[override]
        return self._scheduler.retries if self._scheduler else 0

    @property
    def reduction(self) -> str | None:  # type: ignore[override]
        return self._residence.reduction if self._scheduler and self._residence.exchanges else None

    def try_out(
        self, make_host: Callable[[str], Any], code: usercode.Bundle, task: Callable[[Any], Outcome]
    ) -> Outcome:
        settings = self._settings.model_copy(update={"workers": 1, "device": self.device})
        with ExitStack() as stack:
            one = RayBackend(settings, stack, queue=1, whole_runs=False)
            opened = one.share(task)
            one.start(make_host, code, useful=1)
            (outcome,) = one.map(_called, opened, [None])
        return outcome  # type: ignore[no-any-return]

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
        own_gpus = self.device == "cuda" and workers_per_gpu(settings) == 1
        self._residence = Residence(self._scheduler, nccl=own_gpus, loopback=self._private)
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
                self._residence.tidy()
                found = self._exchange(task, shared, tree, store).total(tree)
            except (SumLost, WorkerLost) as error:
                self._failures[task] += isinstance(error, WorkerLost)
                if isinstance(error, SumLost):
                    log.warning("A partial sum was lost, so the exchange runs again.")
            else:
                del self._failures[task]
                return found
            finally:
                scheduler.end_exchange()
        raise RunError(
            "Workers or nodes keep leaving with their results (execution.retries). Those that run "
            "out of memory end like this"
        )

    def with_states(
        self, function: Callable[[Item, Vectors], Outcome], jobs: Sequence[tuple[Item, Places]]
    ) -> list[Outcome]:
        def send(item: Item, places: Places, actor: Any) -> list[Any]:
            given = as_given(places, actor, handles := dict[Any, int]())
            return [actor.with_state.remote(pack((function, item, given)), [*handles])]

        calls = []
        for item, places in jobs:
            node = next((p.node for p in places.values() if isinstance(p, RemoteState)), None)
            home = next(iter(holders(places.values())), None)
            calls.append(Call(function, partial(send, item, places), node=node, home=home))
        self._residence.await_idle([call.home for call in calls if call.home])
        try:
            return [done.reply for done in self._residence.run(calls)]
        except WorkerLost:
            raise StateLost from None

    def _exchange(self, task: Any, shared: Any, tree: Tree[Any], store: States | None) -> Exchange:
        scheduler, lasting = self._started(), self._lasting
        if store and self._has_homes(store, tree):
            failures = self._failures[task]
            return ResidentExchange(
                scheduler, task, shared, store, lasting, self._residence, failures
            )
        return Exchange(scheduler, task, shared, store, *self._place_for(store, tree.size), lasting)

    def _has_homes(self, store: States, tree: Tree[Any]) -> bool:
        """Returns whether each chunk can have a worker, and its states room there."""
        scheduler = self._started()
        if store.homes > self._actors.wanted():
            return False
        if self._private:
            if self.device == "cpu" and tree.size * store.state_bytes > store.room:
                return False
            scheduler.await_workers(self._actors.wanted())  # one may be replacing another
        return max(store.homes, sum(1 for _ in tree.leaves())) <= scheduler.workers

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
