"""A Flower app's run in progress: what happens to the messages that its `Grid` is given."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from flwr.app import Error, Message

from auxfed.backends.base import Backend
from auxfed.config.flower import FlowerExperiment
from auxfed.flower import nodes
from auxfed.flower.journal import AppJournal
from auxfed.flower.replay import Abort, Reply
from auxfed.flower.results import Results
from auxfed.flower.rounds import Rounds
from auxfed.flower.wire import Task
from auxfed.flower.workers import Workers
from auxfed.monitor.observer import Observer, label
from auxfed.state.run_state import Record
from auxfed.storage import model_files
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
        self._answered: set[str] = set()
        self._refused: dict[str, str | None] = {}
        """For each category of message, the reason of its first error."""
        self._traces: set[str] = set()

    @property
    def name(self) -> str:
        return label(self.experiment.monitor.name, self.out)

    @property
    def backend(self) -> Backend:
        return self.workers.backend

    def latest_weights(self) -> tuple[int, Content]:
        return self.journal.rounds, model_files.of_model(self.results.weights(), {})

    def exchange(self, tasks: Sequence[Task]) -> list[Message]:
        """Returns the tasks' replies, in order. The server's generators are left as they were."""
        try:
            self.check()
            with preserved_globals():
                replies = self._replies(tasks)
        except BaseException as error:
            self.failure = self.failure or (error.__cause__ if isinstance(error, Abort) else error)
            raise Abort from self.failure
        return [nodes.reply(task, replies[task.name].answer) for task in tasks]

    def check(self) -> None:
        if failure := self.failure or self.journal.replay.failure:
            raise failure

    def unanswered(self) -> str | None:
        """Describes the first error, if no client ever trained, or none ever answered at all."""
        if "train" in self._refused.keys() - self._answered:
            return f"Every client that was asked to train failed: {self._refused['train']}"
        if self._refused and not self._answered:
            return f"Every client failed: {next(iter(self._refused.values()))}"
        return None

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
        for task in tasks:
            self.rounds.add(task, reply := replies[task.name])
            category = task.kind.partition(".")[0]
            if isinstance(reply.answer, Error):
                self._refused.setdefault(category, reply.answer.reason)
            else:
                self._answered.add(category)
        return replies

    def _show(self, task: Task, trace: str | None) -> None:
        """Shows the first few tracebacks, of which a strategy is told only the last line."""
        if trace and trace not in self._traces and len(self._traces) < _MOST_TRACES:
            self._traces.add(trace)
            message = "Client %s raised on a `%s` message, and has replied with an error.\n%s"
            log.warning(message, task.client, task.kind, trace.rstrip())

    def _round_done(self, record: Record) -> None:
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
