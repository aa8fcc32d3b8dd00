"""Workers as threads of this process, which run side by side while they are in machine code."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

from auxfed.backends.inline import InlineBackend, Job
from auxfed_client.baton import Baton
from auxfed_common.settings.operation import ExecutionSettings

Timed = Generator[tuple[float, Any], None, None]

_AHEAD = 3
"""Results wait in memory for the earlier ones, so each thread may be this many jobs ahead."""


class ThreadedBackend(InlineBackend):
    """One worker until it is `widened`. It calls `after_job` with the seconds that each took."""

    def __init__(
        self, settings: ExecutionSettings, stack: ExitStack, after_job: Callable[[float], None]
    ) -> None:
        super().__init__(settings, stack)
        self._after_job = after_job
        self._pool: ThreadPoolExecutor | None = None

    def widen(self, threads: int, make_host: Callable[[str], Any]) -> None:
        """Allows this many workers. Each is made when a job first finds the others busy."""
        self.workers, self._make_host, self._idle = threads, make_host, [self.host]
        self._pool = self._stack.enter_context(ThreadPoolExecutor(threads, "auxfed-worker"))

    def _outcomes(
        self, task: object, jobs: Iterable[Job], costs: Sequence[float]
    ) -> Generator[Any, None, None]:
        together = self._pool and len(costs) > 1 and not getattr(task, "hooked", False)
        timed = self._side_by_side(iter(jobs), costs) if together else self._one_by_one(jobs)
        with closing(timed):
            for seconds, outcome in timed:
                self._after_job(seconds)
                yield outcome

    def _one_by_one(self, jobs: Iterable[Job]) -> Timed:
        for job in jobs:
            began, outcome = time.perf_counter(), job(self.host)
            yield time.perf_counter() - began, outcome

    def _side_by_side(self, jobs: Iterator[Job], costs: Sequence[float]) -> Timed:
        """Yields in order, so the error that is raised is the one that a single worker would meet.

        This thread doesn't hold the baton. So between the outcomes, it may only read the clients'
        states and add up.
        """
        baton, running, first = Baton(), dict[int, Future[Any]](), _AHEAD * self.workers

        def start(job: Job) -> Future[Any]:
            assert self._pool
            return self._pool.submit(self._in_thread, baton, job)

        try:
            for n, job in sorted(enumerate(islice(jobs, first)), key=lambda each: -costs[each[0]]):
                running[n] = start(job)  # the dearest first, so that the threads end together
            for n in range(len(costs)):
                found = running[n].result()
                del running[n]
                if following := next(jobs, None):
                    running[n + first] = start(following)
                yield found
        except KeyboardInterrupt:
            running.clear()  # the run is saved first, and the pool waits for them afterwards
            raise
        finally:
            baton.dropped = True
            wait(running.values())

    def _in_thread(self, baton: Baton, job: Job) -> tuple[float, Any]:
        with baton.held(), self._numerics():
            host = self._idle.pop() if self._idle else self._make_host(self.device)
            try:
                began, outcome = time.thread_time(), job(host)
                return time.thread_time() - began, outcome
            finally:
                self._idle.append(host)
