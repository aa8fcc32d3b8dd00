"""How a run is seen from outside the round loop."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from auxfed.backends.base import Backend
from auxfed.coordinator.state import Record, State
from auxfed.preparation.setup import Setup
from auxfed.runs.progress import Journal


@dataclass
class LiveRun:
    """A run in progress. `state` is replaced and never changed, so any thread may read it."""

    setup: Setup
    backend: Backend
    journal: Journal
    out: Path | None
    state: State
    status: str = "running"
    stop_requested: threading.Event = field(default_factory=threading.Event)

    @property
    def name(self) -> str:
        return self.setup.experiment.monitor.name or (self.out.name if self.out else "run")


class Observer:
    def watching(self, run: LiveRun) -> AbstractContextManager[object]:
        """Entered before anything is written, and left once the run has been saved."""
        return nullcontext()

    def started(self, run: LiveRun) -> None:
        """The state to go on from is known, and the journal has the rounds that led to it."""

    def round_done(self, run: LiveRun, record: Record) -> None:
        """The round has been recorded."""


@dataclass
class Callback(Observer):
    function: Callable[[Record], object]

    def round_done(self, run: LiveRun, record: Record) -> None:
        self.function(dict(record))
