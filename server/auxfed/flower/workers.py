"""Where an app's clients run. A `ClientApp` may crash its process, so by default that is on Ray."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from auxfed.backends.base import Backend
from auxfed.backends.inline import InlineBackend
from auxfed.flower.host import Host, Job, Trial
from auxfed.flower.wire import Outcome, Packed, Task
from auxfed_common.settings.operation import ExecutionSettings
from auxfed_common.usercode import Bundle

_LEAST_SECONDS, _MOST_SECONDS, _MOST_BYTES = 0.04, 0.2, 16e6
"""Quick tasks go to a worker together, within these."""
_PATIENCE_SECONDS = 12 * 3600
"""A message's time to live in Flower. One client's pace says nothing of another's."""


class Workers:
    """Answers tasks for one run after another. Whatever it starts lasts as long as `stack`."""

    def __init__(
        self, settings: ExecutionSettings, code: Bundle, useful: int, stack: ExitStack
    ) -> None:
        self._code, self._useful, self._is_started = code, useful, False
        self._seconds: dict[str, float] = {}
        """How long the last task of each kind took."""
        self._bytes: dict[str, int] = {}
        """And how much it returned."""
        self.backend: Backend
        if settings.backend == "inline":
            self.backend = InlineBackend(settings, stack)
        else:
            from auxfed.backends.ray_backend import RayBackend

            patience = {"timeout_seconds": settings.timeout_seconds or _PATIENCE_SECONDS}
            self.backend = RayBackend(settings.model_copy(update=patience), stack, 2, False)

    def load(self, trial: Trial) -> None:
        """Begins a run. Its `ClientApp` is imported here in any case, so as to fail early."""
        is_remote, self._trial = self.backend.is_remote, trial
        host = Host("cpu" if is_remote else self.backend.device, self._code.folder)
        host.load(trial)
        if not is_remote:
            self.backend.start(lambda _: host, self._code, self._useful)

    def start(self) -> None:
        """Starts Ray's workers, unless an earlier run has."""
        if self.backend.is_remote and not self._is_started:
            self.backend.start(Host, self._code, self._useful)
            self._is_started = True

    def answer(
        self, tasks: Sequence[Task], state_of: Callable[[int], Packed | None]
    ) -> Iterator[tuple[Task, Outcome]]:
        """Yields the outcomes of tasks for distinct clients, in order."""
        waiting, counts = deque(tasks), Counter(task.digest for task in tasks)
        common = {task.digest: task.content for task in tasks if counts[task.digest] > 1}

        def job(task: Task) -> Job:
            bare = replace(task, content=Packed(b"", ())) if task.digest in common else task
            return bare, state_of(task.client)

        def chunks() -> Iterator[list[Job]]:
            while waiting:
                size = self._chunk_size(waiting, is_common=waiting[0].digest in common)
                yield [job(waiting.popleft()) for _ in range(size)]

        answered = self.backend.map(Host.answer, (self._trial, common), chunks())
        outcomes = (each for chunk in answered for each in chunk)
        for task, (outcome, seconds) in zip(tasks, outcomes, strict=True):
            self._seconds[task.kind] = seconds
            self._bytes[task.kind] = sum(p.nbytes for p in (outcome.content, outcome.state) if p)
            yield task, outcome

    def _chunk_size(self, waiting: deque[Task], is_common: bool) -> int:
        """Chunks shrink towards the end of an exchange, so that the workers finish together."""
        first = waiting[0]
        seconds = max(1e-6, self._seconds.get(first.kind, _MOST_SECONDS))
        nbytes = 1 + self._bytes.get(first.kind, 0) + (0 if is_common else first.content.nbytes)
        share = max(len(waiting) / (2 * self.backend.workers or 1), _LEAST_SECONDS / seconds)
        return max(1, int(min(len(waiting), share, _MOST_SECONDS / seconds, _MOST_BYTES / nbytes)))
