"""A Flower app's run in progress: what happens to the messages that its `Grid` is given."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from flwr.app import Message

from auxfed.backends.base import Backend
from auxfed.config.flower import FlowerExperiment
from auxfed.flower import nodes
from auxfed.flower.journal import AppJournal
from auxfed.flower.replay import Abort, Reply
from auxfed.flower.results import Results
from auxfed.flower.rounds import Rounds
from auxfed.flower.weights import Weights
from auxfed.flower.wire import Task
from auxfed.flower.workers import Workers
from auxfed.monitor.observer import Observer, label
from auxfed.state.run_state import Record
from auxfed.storage.files import Content
from auxfed_client.randomness import preserved_globals

log = logging.getLogger("auxfed")

_MOST_TRACES = 3


class Stopped(Exception):
    """The run was asked to stop."""


@dataclass
class Federation:
    """Answers each task from the replay, or else on the workers, and keeps the records."""

    experiment: FlowerExperiment
    out: Path
    workers: Workers
    results: Results
    observers: Sequence[Observer["Federation"]]
    journal: AppJournal = field(init=False)
    status: str = "running"
    stop_requested: threading.Event = field(default_factory=threading.Event)
    planned_rounds: None = None
    """A `ServerApp` doesn't say."""

    def __post_init__(self) -> None:
        self.rounds = Rounds(self.results, self._round_done)
        self.failure: BaseException | None = None
        """Why an exchange didn't end. The app may have caught it, but it still ends the run."""
        self.weights = Weights(0, {}, is_current=True)
        self._traces: set[str] = set()

    @property
    def name(self) -> str:
        return label(self.experiment.monitor.name, self.out)

    @property
    def backend(self) -> Backend:
        return self.workers.backend

    def latest_weights(self) -> tuple[int, Content]:
        weights = self.weights
        return weights.round, weights.file()

    def exchange(self, tasks: Sequence[Task]) -> list[Message]:
        """Returns the tasks' replies, in order."""
        with self._beneath_the_app():
            replies = self._replies(tasks)
        return [nodes.reply(task, replies[task.name].answer) for task in tasks]

    def announce(self, begins: bool) -> None:
        with self._beneath_the_app():
            self.rounds.announce(begins)

    def check(self) -> None:
        if failure := self.failure or self.journal.replay.failure:
            raise failure

    @contextmanager
    def _beneath_the_app(self) -> Iterator[None]:
        """Leaves the server's generators as they were, and lets it swallow no exception."""
        try:
            self.check()
            with preserved_globals():
                yield
        except BaseException as error:
            self.failure = self.failure or (error.__cause__ if isinstance(error, Abort) else error)
            raise Abort from self.failure

    def _replies(self, tasks: Sequence[Task]) -> dict[str, Reply]:
        journal, replay = self.journal, self.journal.replay
        replay.enter_exchange()
        self.rounds.begin_exchange(tasks)
        replies = {task.name: reply for task in tasks if (reply := replay.recorded(task))}
        for wave in _waves([task for task in tasks if task.name not in replies]):
            if threading.current_thread() is threading.main_thread():
                replay.check_replayed()
            if self.stop_requested.is_set():
                raise Stopped
            for task, outcome in self.workers.answer(wave, journal.states.get):
                replies[task.name] = replay.record(task, outcome)
                self._show(task, outcome.trace)
                journal.save_if_due()
        self.rounds.end_exchange((task, replies[task.name]) for task in tasks)
        return replies

    def _show(self, task: Task, trace: str | None) -> None:
        """Shows the first few tracebacks, of which a strategy is told only the last line."""
        if trace and trace not in self._traces and len(self._traces) < _MOST_TRACES:
            self._traces.add(trace)
            message = "Client %s raised on a `%s` message, and has replied with an error.\n%s"
            log.warning(message, task.client, task.kind, trace.rstrip())

    def _round_done(self, record: Record, has_trained: bool) -> None:
        self.weights = self.weights.after(record["round"], self.results.arrays(), has_trained)
        if self.journal.append(record):
            for observer in self.observers:
                observer.round_done(self, record)


def _waves(tasks: Sequence[Task]) -> list[list[Task]]:
    """Splits tasks so that a client's second message comes after its first, and sees its state."""
    waves: dict[int, list[Task]] = {}
    first: dict[int, int] = {}
    for task in tasks:
        waves.setdefault(task.visit - first.setdefault(task.client, task.visit), []).append(task)
    return [*waves.values()]
