"""Keeping a run's progress: in its folder, or only in memory."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from auxfed.backends.base import StateLost
from auxfed.coordinator.evaluation import Evaluator
from auxfed.coordinator.state import Record, State
from auxfed.coordinator.store import ClientStore
from auxfed.preparation.setup import Setup
from auxfed.runs import clients
from auxfed.storage import files
from auxfed.storage.checkpoints import Checkpoints
from auxfed.storage.folder import RunFolder
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")

_LEAST_SECONDS = 30
_WORK_PER_CHECKPOINT = 40
"""By default, rounds get this many times as long as the last checkpoint took."""


class Journal:
    """The journal of a run that has no folder."""

    saved_at: float | None = None
    """When the last checkpoint was written, as Unix time."""
    caught_up = True
    """Whether the store has the rows of the run's latest round. While it replays, it doesn't."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._records: list[Record] = []

    def open(self) -> State:
        """The state to go on from."""
        return self._setup.first_state

    def rewind(self) -> State:
        """Returns the last state that was saved, and puts its rows in the emptied store."""
        return self._setup.first_state

    def save_if_due(self, state: State) -> None:
        """Writes a checkpoint, if it is time for one."""

    def records(self) -> Iterable[Record]:
        return self._records

    def follow(self) -> Iterator[Record | None]:
        """The records as they come, with None whenever the next isn't there yet."""
        for index in count():
            while index == len(self._records):
                yield None
            yield self._records[index]

    def add(self, state: State, record: Record) -> None:
        self._records.append(record)

    def score_clients(self, state: State, evaluator: Evaluator) -> None:
        """Notes how well the final weights serve each client."""

    def close(self, state: State, status: str) -> None:
        """Saves all that there is to save."""


class FolderJournal(Journal):
    def __init__(
        self, setup: Setup, folder: RunFolder, store: ClientStore, metadata: dict[str, Any]
    ) -> None:
        super().__init__(setup)
        self._folder, self._facts, self._store = folder, metadata, store
        self._checkpoints = Checkpoints(folder.checkpoints, store)
        self._last_cost = 0.0
        self._last_save = time.monotonic()

    def open(self) -> State:
        folder = self._folder
        recorded = folder.count_records() if folder.metrics_file.exists() else 0
        state = self._checkpoints.load(lambda round: round <= recorded) or self._setup.first_state
        if state.round > self._setup.experiment.rounds:  # after a crash, run.json is behind
            raise InputError(f"rounds: this run has already finished {state.round} rounds")
        folder.write_experiment(self._setup.experiment)
        folder.write_metadata(self._facts | {"round": state.round})
        folder.metrics_file.touch()
        folder.keep_records(state.round)
        if not folder.clients_file.exists():
            folder.write_clients(clients.holdings(self._setup.job))
        self._save(state)
        return state

    def rewind(self) -> State:
        self._checkpoints = Checkpoints(self._folder.checkpoints, self._store)
        return self._checkpoints.load(lambda round: True) or self._setup.first_state

    def records(self) -> Iterable[Record]:
        return self._folder.records()

    def follow(self) -> Iterator[Record | None]:
        return self._folder.follow()

    def score_clients(self, state: State, evaluator: Evaluator) -> None:
        if (by_example := evaluator.test_accuracies(state)) is not None:
            scores = {"round": state.round, **clients.accuracies(self._setup.job, by_example)}
            self._folder.write_clients(self._folder.clients() | scores)

    def add(self, state: State, record: Record) -> None:
        settings = self._setup.experiment.checkpoint
        self._folder.append(record)
        if settings.snapshot_every and state.round % settings.snapshot_every == 0:
            (self._folder.path / "snapshots").mkdir(exist_ok=True)
            self._write_model(state, f"snapshots/round-{state.round:06d}.safetensors")

    def save_if_due(self, state: State) -> None:
        interval = self._setup.experiment.checkpoint.every_seconds
        if interval is None:
            interval = max(_LEAST_SECONDS, _WORK_PER_CHECKPOINT * self._last_cost)
        if time.monotonic() - self._last_save >= interval:
            self._save(state)

    def close(self, state: State, status: str) -> None:
        try:
            if self.caught_up and self._folder.count_records() >= state.round:
                with suppress(StateLost):  # resuming then replays from the last checkpoint
                    self._save(state)
            self._write_model(state, self._folder.model_file.name)
            self._folder.write_metadata(self._facts | {"status": status, "round": state.round})
        except OSError as error:
            if status != "failed":
                raise
            # The error that ended the run is the one to report.
            log.warning("Resuming will start from round %s: %s", self._checkpoints.round, error)

    def _save(self, state: State) -> None:
        started = time.monotonic()
        files.sync(self._folder.metrics_file)  # no checkpoint may be ahead of the records
        self._checkpoints.save(state)
        self._last_save, self.saved_at = time.monotonic(), time.time()
        self._last_cost = self._last_save - started
        self._facts["checkpoint_seconds"] = (
            self._facts.get("checkpoint_seconds", 0) + self._last_cost
        )

    def _write_model(self, state: State, name: str) -> None:
        files.write_bytes(self._folder.path / name, self._setup.model_file(state))
