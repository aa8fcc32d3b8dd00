"""Where a sweep's runs go: this process at first, and a pool on Ray once that will pay."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from auxfed.backends import pace
from auxfed.backends.automatic import needs_ray
from auxfed.backends.base import Backend
from auxfed.backends.opening import open_pool
from auxfed.backends.resources import check_workers, choose_device, this_machine, workers_wanted
from auxfed.state.run_state import Record
from auxfed.sweeps.tasks import Files, Host, Shared, SweepRun
from auxfed_common.errors import StopRun
from auxfed_common.settings.operation import ExecutionSettings
from auxfed_common.usercode import Bundle

_ENOUGH_SECONDS = 0.25
"""Rounds are timed for this long before they count."""


class Workers:
    """Runs a sweep of at most `most` runs. Any pool that it opens lasts as long as `stack`."""

    def __init__(
        self, settings: ExecutionSettings, code: Bundle, most: int, stack: ExitStack
    ) -> None:
        self._settings, self._code, self._most, self._stack = settings, code, most, stack
        self._pool: Backend | None = None
        self._here = settings.backend == "auto" and not needs_ray(settings)
        if self._here:
            device = choose_device(settings, resources := this_machine(settings))
            check_workers(settings, device, resources)
            self._host = Host(device, alone=True)
            self._cores = workers_wanted(settings, device, resources, most)

    def run(self, shared: Shared, runs: Sequence[SweepRun]) -> Iterator[Files]:
        """Yields, as each run ends and in order, any of its files that are yet to be written."""
        done = 0
        while self._here and done < len(runs):
            later = [run.experiment.rounds for run in runs[done + 1 :]]
            watch = _Watch(
                runs[done].experiment.rounds, sum(later), min(self._cores, 1 + len(later))
            )
            files = self._host.run(shared, runs[done], watch)
            self._here = not watch.pool_pays
            if not watch.stopped:
                done += 1
                yield files
        if done < len(runs):
            pool = open_pool(self._settings, self._code, self._most, Host)
            self._pool = self._pool or self._stack.enter_context(pool)
            yield from self._pool.map(Host.run, shared, runs[done:])


class _Watch:
    """Times one run's rounds, and judges by them the `later` rounds of the other runs.

    If a pool of these `workers` will pay, it stops the run, unless that is nearly over.
    """

    def __init__(self, rounds: int, later: int, workers: int) -> None:
        self._rounds, self._later, self._workers = rounds, later, workers
        self._first: tuple[int, float, float] | None = None
        self.pool_pays = self.stopped = False

    def __call__(self, record: Record) -> None:
        now, left = (
            (record["round"], time.perf_counter(), time.process_time()),
            self._rounds - record["round"],
        )
        self._first = self._first or now  # the first round has work to do once
        rounds, seconds, work = (end - start for start, end in zip(self._first, now, strict=True))
        if not rounds and record["seconds"] > pace.START_SECONDS:
            rounds, seconds, work = 1, record["seconds"], record["seconds"]
        if self._workers == 1 or not rounds or (seconds < _ENOUGH_SECONDS and left):
            return
        saving = (seconds - work / self._workers) / rounds * (left + self._later)
        self.pool_pays = saving > pace.START_SECONDS
        if self.pool_pays and seconds / rounds * left > pace.START_SECONDS / 2:
            self.stopped = True
            raise StopRun
