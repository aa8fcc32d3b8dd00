"""How a run is seen from outside the round loop."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import torch

from auxfed.backends.base import Backend
from auxfed.config.experiment import Experiment
from auxfed.network.population import Roles
from auxfed.preparation.export import Exporter
from auxfed.privacy.accountant import Accountant
from auxfed.state.run_state import Record, RunState
from auxfed.storage import model_files, spent_privacy
from auxfed.storage.files import Content
from auxfed.storage.journal import Journal
from auxfed_client.numerics import numerics
from auxfed_client.workers.plan import Plan
from auxfed_client.workers.problem import Problem
from auxfed_client.workers.trial import Trial
from auxfed_common.errors import StopRun


class Progress(Protocol):
    """What an observer may ask of a run's journal."""

    @property
    def rounds(self) -> int: ...

    @property
    def saved_at(self) -> float | None: ...

    def records(self) -> Iterable[Record]: ...

    def follow(self) -> Iterator[Record | None]: ...


class Watched(Protocol):
    """What an experiment's run and a Flower app's both show."""

    status: str
    stop_requested: threading.Event

    @property
    def name(self) -> str: ...

    @property
    def out(self) -> Path | None: ...

    @property
    def planned_rounds(self) -> int | None: ...

    @property
    def backend(self) -> Backend: ...

    @property
    def journal(self) -> Progress: ...

    def latest_weights(self) -> tuple[int, Content]:
        """Returns the last round, and the content of its model.safetensors."""


Run = TypeVar("Run", bound=Watched, contravariant=True)


def label(name: str | None, out: Path | None) -> str:
    """Returns a run's label, with escapes for what UTF-8 can't hold."""
    return (name or (out.name if out else "run")).encode(errors="backslashreplace").decode()


@dataclass
class LiveRun:
    """An experiment's run in progress."""

    experiment: Experiment
    problem: Problem
    plan: Plan
    trial: Trial
    model_name: str
    roles: Roles
    accountant: Accountant | None
    backend: Backend
    journal: Journal
    out: Path | None
    exporter: Exporter
    earlier_privacy: list[spent_privacy.Spent]
    """What the weights that it started from had spent."""
    status: str = "running"
    stop_requested: threading.Event = field(default_factory=threading.Event)

    @property
    def state(self) -> RunState:
        return self.journal.state

    @property
    def name(self) -> str:
        return label(self.experiment.monitor.name, self.out)

    @property
    def planned_rounds(self) -> int:
        return self.experiment.rounds

    def latest_weights(self) -> tuple[int, Content]:
        state = self.state
        return state.round, self.model_file(state)

    def model_file(self, state: RunState) -> Content:
        """Returns the content of a state's model.safetensors, with the privacy spent so far."""
        spent = spent_privacy.in_run(self.experiment, self.journal.latest, self.earlier_privacy)
        notes = self.exporter.notes | spent_privacy.as_notes(spent)
        return model_files.of_model(self.exporter.tensors(state), notes)


class Observer(Generic[Run]):
    """Is told of a run's progress. It may stop the run, and changes nothing else."""

    def watching(self, run: Run) -> AbstractContextManager[object]:
        """Returns what is entered before anything is written, and left once the run is saved."""
        return nullcontext()

    def started(self, run: Run) -> None:
        """Is called once the state to go on from is known, and the log has the earlier rounds."""

    def round_done(self, run: Run, record: Record) -> None:
        """Is called once for each new round, after it has been recorded."""

    def evaluated_late(self, run: Run, scores: Record) -> None:
        """Is called if the last round, recorded before this run was resumed, gains its scores."""


@dataclass
class Callback(Observer[Watched]):
    """Gives the user's function a copy of each record, and resets torch's threads afterwards."""

    function: Callable[[Record], object]

    def round_done(self, run: Watched, record: Record) -> None:
        with numerics("cpu", torch.get_num_threads(), deterministic=True):
            try:
                self.function({name: copy.copy(value) for name, value in record.items()})
            except StopRun:
                run.stop_requested.set()
