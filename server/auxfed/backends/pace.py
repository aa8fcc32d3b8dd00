"""Whether Ray's workers would repay their start, judged by the work that has been timed."""

import math
import time

START_SECONDS = 6.0
"""About what it takes to start Ray and its workers, and to end them."""
_TRIP_SECONDS = 0.01
"""About what Ray adds to an exchange."""
_LEAST_GAIN = 0.25
"""A smaller share of the time is within the error of these estimates."""


class Pace:
    """The times of this process's exchanges, beside what `workers` of Ray's would have taken."""

    def __init__(self, workers: int) -> None:
        self._workers, self._round_began = workers, time.perf_counter()
        self._saving, self._last_saving = 0.0, 0.0
        self.begin(0)

    def begin(self, jobs: int) -> None:
        """Starts to time an exchange."""
        self._jobs, self._done, self._work, self._began = jobs, 0, 0.0, time.perf_counter()

    def add(self, seconds: float) -> None:
        """Notes a job, with the seconds that a process of its own would have spent on it."""
        self._done, self._work = self._done + 1, self._work + seconds
        if self._done == self._jobs:
            self._saving += self._saving_on(self._jobs)

    @property
    def exchange_pays(self) -> bool:
        """Whether to give up this exchange, and run it all on Ray.

        A first job may have work to do once, so a short start says nothing of the rest.
        """
        spent = time.perf_counter() - self._began
        is_long = self._done < self._jobs and spent > START_SECONDS / 2
        return is_long and self._saving_on(self._jobs) - spent > START_SECONDS

    def rounds_pay(self, left: int) -> bool:
        """Ends a round, and returns whether to run those that are left on Ray.

        Unless this one alone would have paid, two must agree, since the first has work to do once.
        """
        now, saving = time.perf_counter(), self._saving
        if saving < _LEAST_GAIN * (now - self._round_began):
            saving = 0
        usual = min(saving, self._last_saving)
        self._round_began, self._saving, self._last_saving = now, 0.0, saving
        return left > 0 and max(saving, usual * left) > START_SECONDS

    def _saving_on(self, jobs: int) -> float:
        here = (time.perf_counter() - self._began) / self._done * jobs
        return here - self._work / self._done * math.ceil(jobs / self._workers) - _TRIP_SECONDS
