"""The backend that begins in this process, and brings in Ray's workers once they will pay.

On auxfed's kernels, a run in your process has a thread for each core, up to eight, which run side
by side while they are in machine code. A task with a hook of yours takes one thread. The run times
its work, and moves to Ray's actors if the rest would then end at least six seconds sooner. A sweep
does the same with its runs. The weights are the same either way.

- Ray is used from the start with `execution.address`, a Ray that is already running, more than one
  GPU worker, or `execution.timeout_seconds`.
- The run stays in your process, with a warning, if the model can't be sent or if Ray's workers give
  other bits on a sample of the work. It also stays, or comes back, if a callback changes a global
  that your model, loss or hooks read.
- Only a worker on Ray can be replaced when it crashes. A crash in your process ends the run, which
  can then be resumed.
"""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from aux_opt import Vectors
from auxfed.backends.base import Backend, Item, Outcome, Places, Shared, States, TrialTask
from auxfed.backends.inline import Job
from auxfed.backends.pace import Pace
from auxfed.backends.resources import check_workers, workers_per_gpu, workers_wanted
from auxfed.backends.sums import Tree
from auxfed.backends.threads import ThreadedBackend
from auxfed_client import gpus
from auxfed_client.hooks.memory import same
from auxfed_client.hooks.outside import snapshot_of
from auxfed_client.workers.trial import Trial
from auxfed_client.workers.worker import Worker
from auxfed_common.settings.operation import ExecutionSettings
from auxfed_common.usercode import Bundle

log = logging.getLogger("auxfed")

_Work = Callable[[Backend, Any], Any]
"""Runs on a backend, with the task as that backend needs it."""

_MOST_THREADS = 8
"""They take turns at Python, so more would mostly wait."""


def needs_ray(settings: ExecutionSettings) -> bool:
    """Returns whether to use Ray from the start. Only a process of its own can be timed out."""
    if settings.backend != "auto":
        return settings.backend == "ray"
    if settings.address or settings.timeout_seconds:
        return True
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        return True
    return settings.device != "cpu" and len(gpus.survey().usable) * workers_per_gpu(settings) > 1


class _MoveToRay(Exception):
    """Ends an exchange that would be over sooner if it began again on Ray."""


class AutomaticBackend(Backend):
    """This process's threads, and then perhaps Ray. Tasks are pure, so the bits are the same."""

    def __init__(self, settings: ExecutionSettings, stack: ExitStack) -> None:
        super().__init__(settings, stack)
        self._here = ThreadedBackend(settings, stack, self._after_job)
        self._now: Backend = self._here
        self._pace: Pace | None = None
        """It is kept for as long as a move to Ray is possible."""
        self._trials: dict[int, Trial] = {}
        self._sent: dict[int, Any] = {}
        """What stands for each of those trials on Ray, while the run is there."""
        self._compared: set[object] = set()
        self.device = self._here.device
        check_workers(settings, self.device, self._here.resources)

    @property
    def workers(self) -> int:  # type: ignore[override]
        return self._now.workers

    @property
    def retries(self) -> int:  # type: ignore[override]
        return self._now.retries

    @property
    def where(self) -> str:  # type: ignore[override]
        return self._now.where

    @property
    def reduction(self) -> str | None:  # type: ignore[override]
        return self._now.reduction

    def try_out(self, make_host: Callable[[str], Any], code: Bundle, task: Job) -> Any:
        return self._here.try_out(make_host, code, task)

    def start(self, make_host: Callable[[str], Any], code: Bundle, useful: int) -> None:
        self._arguments = make_host, code, useful
        self._here.start(*self._arguments)
        settings, host = self._settings, self._here.host
        if (wanted := workers_wanted(settings, self.device, self._here.resources, useful)) > 1:
            slots = self._here.resources.slots(settings, self.device)
            self._pace = Pace(min(wanted, slots) or 1)  # more would share the cores
            if isinstance(host, Worker) and host.plan.kernels and settings.threads == 1:
                self._here.widen(min(wanted, _MOST_THREADS), make_host)

    @contextmanager
    def observed(self) -> Iterator[None]:
        """Keeps the run here if a callback changes a global, which Ray's workers wouldn't see."""
        if not (isinstance(host := self._here.host, Worker) and (self._pace or self._sent)):
            yield
            return
        host.refresh()
        parts = (part for each in self._trials.values() for part in each.users_parts())
        snapshots = [*map(snapshot_of, parts)]
        yield
        if host.refresh() or not all(each.is_current() for each in snapshots):
            self._stay("a callback changes a global that your model, loss or hooks read")

    def between_rounds(self, left: int) -> None:
        if self._pace and self._pace.rounds_pay(left):
            self._move()

    def share(self, value: Trial) -> Trial:
        return self._trials.setdefault(id(value), value)

    def with_states(
        self, function: Callable[[Item, Vectors], Outcome], jobs: Sequence[tuple[Item, Places]]
    ) -> list[Outcome]:
        return self._now.with_states(function, jobs)

    def will_resend(self, tensors: Iterable[Tensor]) -> None:
        self._now.will_resend(tensors)

    def map(
        self, task: Callable[[Any, Shared, Item], Outcome], shared: Shared, items: Iterable[Item]
    ) -> Iterator[Outcome]:
        items = [*items]
        yield from self._run(task, len(items), lambda on, own: [*on.map(own, shared, items)])

    def total(
        self,
        task: Callable[..., Any],
        shared: Any,
        tree: Tree[Any],
        store: States | None = None,
    ) -> Any:
        def over(part: Tree[Any]) -> _Work:
            return lambda backend, own: backend.total(own, shared, part, store)

        last = tree
        while last.halves:
            last = last.halves[-1]
        jobs = sum(1 for _ in tree.items()) if self._pace else 0
        return self._run(task, jobs, over(tree), sample=over(last))

    def _run(self, task: Any, jobs: int, exchange: _Work, sample: _Work | None = None) -> Any:
        """Before Ray is first given a task, a `sample` of it has the chance to rule Ray out."""
        if self._pace:
            self._pace.begin(jobs)
            with suppress(_MoveToRay):
                return exchange(self._here, task)
            self._move()
        if self._sent and sample and task not in self._compared:
            self._compared.add(task)
            here, there = sample(self._here, task), sample(self._now, self._for_ray(task))
            if not same(_results(here), _results(there)):
                self._stay("its workers compute other results, perhaps for a global that was set")
        return exchange(self._now, self._for_ray(task) if self._sent else task)

    def _for_ray(self, task: Any) -> Any:
        is_trials = isinstance(task, TrialTask)
        return replace(task, trial=self._sent[id(task.trial)]) if is_trials else task

    def _stay(self, reason: str) -> None:
        if self._sent:
            log.warning("The run goes on in this process, and not on Ray, since %s.", reason)
        self._now, self._pace, self._sent = self._here, None, {}

    def _after_job(self, seconds: float) -> None:
        if self._pace:
            self._pace.add(seconds)
            if self._pace.exchange_pays:
                raise _MoveToRay

    def _move(self) -> None:
        """Starts Ray. If that fails, the run has lost nothing but time."""
        from auxfed.backends.ray_backend import RayBackend

        self._pace = None
        try:
            with ExitStack() as stack:
                ray = RayBackend(self._settings, stack, queue=2, whole_runs=False)
                sent = {key: ray.share(trial.as_begun()) for key, trial in self._trials.items()}
                ray.start(*self._arguments)
                self._stack.enter_context(stack.pop_all())
        except Exception as error:
            log.warning("The run stays in this process, though Ray would be faster: %s", error)
        else:
            self._now, self._sent = ray, sent


def _results(outcome: Any) -> Any:
    """Leaves out what depends on a worker's caches, which fill only once."""
    left_out = "changed_attributes", "passes"
    return {name: value for name, value in vars(outcome).items() if name not in left_out}
