"""A run's journal, which commits each round: in a folder, with checkpoints, or only in memory.

A round counts once the journal has it, so no failure can change the result:

- If a worker on Ray dies or hangs, or its node leaves, its task runs elsewhere and it is replaced.
  After `execution.retries` the run is saved and fails.
- If that worker or node held clients' states, the rounds since the last checkpoint are replayed
  first. A run without a folder replays all of them.
- If your model, loss or algorithm raises, its traceback is shown at once, with the client and the
  round.
- If the coordinator is killed, resuming replays the rounds since the last checkpoint and records
  each once. The workers die with the coordinator, and two idle Ray agents follow in a minute or so.
- If the newest checkpoint is damaged or gone, the rounds since the one before are replayed. The
  saved model and the records stay, unless the replay ends at other weights. They are then kept in
  `replaced-…/`, with a warning.
- If the disk fills, the run fails and the last checkpoint is whole.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load

from auxfed import signals
from auxfed.backends.base import Backend, StateLost
from auxfed.config.experiment import Experiment
from auxfed.evaluation.client_scores import ClientScores
from auxfed.evaluation.selection import Goal, Selection
from auxfed.state.run_state import Record, RunState
from auxfed.state.store import ClientStore
from auxfed.storage import files
from auxfed.storage.checkpoints import START_AGAIN, Checkpoints
from auxfed.storage.folder import RunFolder, parse_records, strict
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")

_LEAST_SECONDS = 30
_WORK_PER_CHECKPOINT = 40
"""By default, rounds get this many times as long as the last checkpoint took."""


def checkpoint_interval(asked: float | None, last_cost: float) -> float:
    """Returns the seconds from one checkpoint to the next."""
    return max(_LEAST_SECONDS, _WORK_PER_CHECKPOINT * last_cost) if asked is None else asked


class Journal:
    """The progress of a run that has no folder."""

    rounds = 0
    """How many are recorded. A round up to this one that is run again is a replay."""
    saved_at: float | None = None
    """When the last checkpoint was written, as Unix time."""
    replaying = False
    """Whether the clients' states are behind the records, so that no checkpoint may be written."""

    def __init__(self, first_state: RunState, store: ClientStore, goal: Goal | None = None) -> None:
        self._first_state, self._store, self.selection = first_state, store, Selection(goal)
        self.state = first_state
        """After the last round that counts. It is replaced, so any thread may read it."""
        self.latest: Record = {}
        """The last record."""
        self._records: list[Record] = []
        self._client_scores: list[ClientScores] = []

    def open(self) -> None:
        """Finds the state to go on from."""

    def commit(
        self, state: RunState, record: Record | None = None, scores: ClientScores | None = None
    ) -> RunState:
        """Makes a round count, with its clients' states and its record, or else changes nothing.

        A round that is recorded already comes without a record. It returns the state, which has
        gained the best weights if they are this round's.
        """
        selection = self.selection.after(record) if record else self.selection
        state = selection.kept_in(state, self._store)
        with signals.deferred():
            self._store.commit(state.round)
            self.replaying = state.round < self.rounds
            self.state = self.state if self.replaying else state
            if scores:
                self.add_client_scores(scores)
            if record:
                self._append(record)
                self.rounds, self.latest, self.selection = state.round, record, selection
        return state

    def rewind(self) -> RunState:
        """Returns the last state that was saved, and puts its clients' states in the store."""
        self._store.clear()
        return self._first_state

    def confirm(self, state: RunState) -> bool:
        """Returns whether a replay has ended where the recorded rounds did, or drops them."""
        return True

    def _append(self, record: Record) -> None:
        self._records.append(record)

    def add_client_scores(self, line: ClientScores) -> None:
        """Records each client's scores, ahead of their round's record."""
        self._client_scores.append(line)

    def set_client_scores(self, line: ClientScores) -> None:
        """Records how well the final weights serve each client, where the rounds don't."""
        self._client_scores = [line]

    def save_if_due(self) -> None:
        """Writes a snapshot or a checkpoint, if it is time for one."""

    def save(self) -> None:
        """Writes a checkpoint of the last round, or raises `StateLost`."""

    def records(self) -> Iterable[Record]:
        return self._records

    def follow(self) -> Iterator[Record | None]:
        """Yields the records as they come, with None whenever the next isn't there yet."""
        for index in count():
            while index == len(self._records):
                yield None
            yield self._records[index]

    def history(self) -> Callable[[], Iterable[Record]]:
        """Returns a function that gives the records as they are now, whatever happens later."""
        return self._records.copy

    def client_history(self) -> Callable[[], Iterable[ClientScores]]:
        """Returns the same for the clients' scores."""
        return self._client_scores.copy

    def close(self, status: str) -> None:
        """Saves all that there is to save."""


class FolderJournal(Journal):
    """The progress of a run in its folder. `model_file` gives a state's model.safetensors.

    The list of warnings in `metadata` may grow meanwhile.
    """

    def __init__(
        self,
        first_state: RunState,
        goal: Goal | None,
        folder: RunFolder,
        store: ClientStore,
        experiment: Experiment,
        metadata: dict[str, Any],
        model_file: Callable[[RunState], files.Content],
        backend: Backend,
    ) -> None:
        super().__init__(first_state, store, goal)
        self._folder, self._experiment = folder, experiment
        self._metadata, self._model_file = metadata, model_file
        self._new_checkpoints = partial(Checkpoints, folder.checkpoints, store, backend)
        self._checkpoints = self._new_checkpoints()
        self._last_cost, self._warnings_written = 0.0, 0
        self._last_save = time.monotonic()

    def open(self) -> None:
        """Finds the state to go on from. It writes nothing until it knows that it can go on.

        The rounds that led to the saved model stand, even if the checkpoint is older than they.
        """
        folder, recorded = self._folder, self._folder.count_records()
        earlier = folder.metadata() if folder.metadata_file.exists() else self._metadata
        unwritten = 1 if earlier["status"] == "failed" else 0  # a full disk loses its last
        if recorded < earlier["round"] - unwritten:
            raise InputError(
                f"{folder.metrics_file} has {recorded} of the run's {earlier['round']} rounds. "
                f"{START_AGAIN}"
            )
        state = self._checkpoints.load(lambda round: round <= recorded)
        if state is None and (recorded or folder.model_file.exists()):
            raise InputError(f"{folder.checkpoints}: there is no checkpoint. {START_AGAIN}")
        state = state or self._first_state
        self.rounds = max(state.round, min(earlier["round"], recorded))
        if self.rounds > self._experiment.rounds:
            raise InputError(f"rounds: this run has already finished {self.rounds} rounds")
        self.replaying = self._unconfirmed = state.round < self.rounds
        if not folder.client_scores_file.exists():  # an earlier format had them in clients.json
            with suppress(InputError):
                folder.write_client_scores(folder.client_scores()())
        folder.write_experiment(self._experiment)
        self._write_metadata(round=self.rounds)
        folder.metrics_file.touch()
        self._keep_records()
        self._save(state)
        self.state = state

    def rewind(self) -> RunState:
        self._checkpoints.wait()
        self._store.clear()
        self._checkpoints = self._new_checkpoints()
        return self._checkpoints.load(lambda round: round <= self.rounds) or self._first_state

    def confirm(self, state: RunState) -> bool:
        """Compares a replay with the saved model. Other code, or another machine, may differ."""
        folder, unconfirmed, self._unconfirmed = self._folder, self._unconfirmed, False
        if not unconfirmed or _same_weights(self._model_file(state), folder.model_file):
            return True
        kept, self.rounds = folder.copy_results(), self._checkpoints.round or 0
        log.warning(
            "The replay differs from the saved model, so the rounds after %s are recorded anew. "
            "The earlier model and records are in %s.",
            *(self.rounds, kept),
        )
        self._write_metadata(round=self.rounds)
        self._keep_records()
        return False

    def _keep_records(self) -> None:
        self._folder.keep_records(self.rounds)
        self.selection = Selection.of(self.selection.goal, self._folder.records())
        (self.latest,) = deque(self._folder.records(), maxlen=1) or [{}]

    def _append(self, record: Record) -> None:
        self._folder.append(record)

    def add_client_scores(self, line: ClientScores) -> None:
        self._folder.append_client_scores({name: strict(each) for name, each in line.items()})

    def set_client_scores(self, line: ClientScores) -> None:
        self._folder.write_client_scores([{name: strict(each) for name, each in line.items()}])

    def save_if_due(self) -> None:
        every, round = self._experiment.checkpoint.snapshot_every, self.state.round
        if every and round % every == 0:
            (self._folder.path / "snapshots").mkdir(exist_ok=True)
            self._write_model(self.state, f"snapshots/round-{round:06d}.safetensors")
        interval = checkpoint_interval(self._experiment.checkpoint.every_seconds, self._last_cost)
        if len(self._metadata["warnings"]) > self._warnings_written:
            self._write_metadata()
        if time.monotonic() - self._last_save >= interval:
            self._save(self.state)
        else:
            started = time.monotonic()
            self._checkpoints.write_ahead(round)
            self._metadata["checkpoint_seconds"] += time.monotonic() - started

    def save(self) -> None:
        with suppress(OSError):  # its states are then the checkpoint's to write
            self._checkpoints.wait()
        if self.state.round == self.rounds and not self.replaying:
            self._save(self.state)

    def records(self) -> Iterable[Record]:
        return self._folder.records()

    def follow(self) -> Iterator[Record | None]:
        return self._folder.follow()

    def history(self) -> Callable[[], Iterable[Record]]:
        lines = self._folder.metrics_file.read_bytes().splitlines(keepends=True)
        return partial(parse_records, lines)  # a long run's are much smaller as text

    def client_history(self) -> Callable[[], Iterable[ClientScores]]:
        return self._folder.client_scores()

    def close(self, status: str) -> None:
        state = self.state
        try:
            try:
                with suppress(StateLost):
                    self.save()
                if (saved := self._checkpoints.round or 0) < self.rounds:
                    log.warning(
                        "The last checkpoint is round %s's. Resuming replays the rest.", saved
                    )
            finally:
                if state.round >= self.rounds:  # or else the folder has a later model
                    self._write_model(state, self._folder.model_file.name)
                    if best := self.selection.best_state(state):
                        self._write_model(best, self._folder.best_file.name)
            round = max(state.round, self.rounds)
            self._write_metadata(status=status, round=round, best_round=self.selection.round)
        except OSError as error:
            if status != "failed":
                raise
            # The error that ended the run is the one to report.
            log.warning("Resuming will start from round %s: %s", self._checkpoints.round, error)

    def _save(self, state: RunState) -> None:
        started = time.monotonic()
        self._store.discard()  # what a round that never ended had staged
        files.sync(self._folder.metrics_file)  # no checkpoint may be ahead of the records
        if self._folder.client_scores_file.exists():
            files.sync(self._folder.client_scores_file)
        self._checkpoints.save(state)
        self._last_save, self.saved_at = time.monotonic(), time.time()
        self._last_cost = self._last_save - started
        self._metadata["checkpoint_seconds"] += self._last_cost

    def _write_metadata(self, **changes: Any) -> None:
        self._metadata |= changes
        self._warnings_written = len(self._metadata["warnings"])
        self._folder.write_metadata(self._metadata)

    def _write_model(self, state: RunState, name: str) -> None:
        files.write(self._folder.path / name, self._model_file(state))


def _same_weights(content: files.Content, file: Path) -> bool:
    """Returns whether two models' files agree on the tensors that both have."""
    with suppress(OSError, SafetensorError):
        new, saved = load(b"".join(content)), load(file.read_bytes())
        return all(new[name].equal(saved[name]) for name in new.keys() & saved.keys())
    return False
