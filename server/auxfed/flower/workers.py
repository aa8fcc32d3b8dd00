"""Where an app's clients run: in this process at first, and on Ray once that will pay."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from auxfed.backends.automatic import needs_ray
from auxfed.backends.base import Backend
from auxfed.backends.inline import InlineBackend
from auxfed.backends.pace import START_SECONDS
from auxfed.backends.resources import workers_wanted
from auxfed.flower.host import Host, Job, Trial
from auxfed.flower.wire import Outcome, Packed, Task
from auxfed_common import usercode
from auxfed_common.settings.operation import ExecutionSettings

log = logging.getLogger("auxfed")

_CHUNK_SECONDS, _CHUNK_BYTES = 0.05, 16e6
"""Quick tasks go to a worker together, up to these."""
_TRIP_SECONDS, _BYTES_PER_SECOND = 0.005, 2e9
"""About what Ray adds to an exchange, and how fast it carries a reply."""
_PATIENCE_SECONDS = 12 * 3600
"""A message's time to live in Flower. One client's pace says nothing of another's."""


class Workers:
    """Answers tasks for one run after another. Whatever it starts lasts as long as `stack`."""

    def __init__(
        self, settings: ExecutionSettings, folder: Path, useful: int, stack: ExitStack
    ) -> None:
        patience = {"timeout_seconds": settings.timeout_seconds or _PATIENCE_SECONDS}
        self._settings, self._folder = settings.model_copy(update=patience), folder
        self._useful, self._stack, self._is_started = useful, stack, False
        self._seconds: dict[str, float] = {}
        """About how long a task of each kind has taken of late."""
        self._bytes: dict[str, int] = {}
        self._forgone = 0.0
        """The seconds that Ray would have saved so far."""
        self._parallel = 1
        """How many workers it would bring, while a move there is possible."""
        self.backend: Backend
        if needs_ray(settings) or (settings.backend == "auto" and (settings.workers or 1) > 1):
            self.backend = self._on_ray(stack)
        else:
            self.backend = here = InlineBackend(settings, stack)
            if settings.backend == "auto":
                self._parallel = workers_wanted(settings, here.device, here.resources, useful)

    def load(self, trial: Trial) -> usercode.Bundle:
        """Begins a run, whose `ServerApp` is imported. Returns the code of both components."""
        here = isinstance(self.backend, InlineBackend)
        host, server = Host(self.backend.device if here else "cpu", self._folder), self._bundle()
        with host.load(trial).active():
            self._code = usercode.Bundle(self._folder, server.files | self._bundle().files)
        self._trial = trial
        if here:
            self.backend.start(lambda _: host, self._code, self._useful)
        return self._code

    def answer(
        self, tasks: Sequence[Task], state_of: Callable[[int], Packed | None]
    ) -> Iterator[tuple[Task, Outcome]]:
        """Yields the outcomes of tasks for distinct clients, in order."""
        waiting, sent = deque(tasks), deque[Task]()

        def chunks() -> Iterator[list[Job]]:
            while waiting and not self._ray_pays(waiting):
                chunk = [waiting.popleft() for _ in range(self._chunk_size(waiting))]
                sent.extend(chunk)
                yield [(task, state_of(task.client)) for task in chunk]

        self._forgone -= _TRIP_SECONDS if self._forgone > 0 else 0
        while waiting:
            if self._ray_pays(waiting):
                self._move()
            if self.backend.is_remote and not self._is_started:
                self.backend.start(Host, self._code, self._useful)
                self._is_started = True
            for outcomes in self.backend.map(Host.answer, self._trial, chunks()):
                for outcome, seconds in outcomes:
                    self._time(task := sent.popleft(), outcome, seconds, len(tasks))
                    yield task, outcome

    def _bundle(self) -> usercode.Bundle:
        return usercode.bundle(self._folder)

    def _time(self, task: Task, outcome: Outcome, seconds: float, together: int) -> None:
        """Notes a task. The first of a kind may have data to load, so it says nothing."""
        is_first = task.kind not in self._bytes
        self._bytes[task.kind] = sum(p.nbytes for p in (outcome.content, outcome.state) if p)
        if not is_first:
            self._seconds[task.kind] = (self._seconds.get(task.kind, seconds) + seconds) / 2
            self._forgone += self._saving(task.kind, together) / together

    def _saving(self, kind: str, tasks: int) -> float:
        turns = math.ceil(tasks / self._parallel)
        carrying = tasks * self._bytes.get(kind, 0) / _BYTES_PER_SECOND
        return max(0, self._seconds.get(kind, 0) * (tasks - turns) - carrying)

    def _ray_pays(self, waiting: deque[Task]) -> bool:
        """An app doesn't say how long it will run. It is expected to go on as long again."""
        coming = self._saving(waiting[0].kind, len(waiting))
        return self._parallel > 1 and 2 * self._forgone + coming > START_SECONDS

    def _chunk_size(self, waiting: deque[Task]) -> int:
        first = waiting[0]
        by_time = _CHUNK_SECONDS / (self._seconds.get(first.kind) or _CHUNK_SECONDS)
        by_bytes = _CHUNK_BYTES / (first.content.nbytes + self._bytes.get(first.kind, 0))
        by_share = len(waiting) / (2 * self.backend.workers or 1)
        return max(1, int(min(by_time, by_bytes, by_share)))

    def _on_ray(self, stack: ExitStack) -> Backend:
        from auxfed.backends.ray_backend import RayBackend

        return RayBackend(self._settings, stack, queue=2, whole_runs=False)

    def _move(self) -> None:
        """Starts Ray. If that fails, the run has lost nothing but time."""
        self._parallel = 1
        try:
            with ExitStack() as stack:
                (ray := self._on_ray(stack)).start(Host, self._code, self._useful)
                self._stack.enter_context(stack.pop_all())
        except Exception as error:
            log.warning("The run stays in this process, though Ray would be faster: %s", error)
        else:
            self.backend, self._is_started = ray, True
