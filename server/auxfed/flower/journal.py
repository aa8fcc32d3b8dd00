"""A Flower app's run folder, as it is written: run.json, the records, the checkpoint, the model.

The folder has `run.json`, `metrics.jsonl` and `report.html`. It has `model.safetensors` if the app
keeps its weights in a strategy's `Result`, a `Server` or a workflow's context. If clients train on
after those weights last change, the file is named after their round instead. `auxfed report` takes
such a folder, and `auxfed.load` and `auxfed export` don't. A record has these keys:

- `round` is a round of the strategy. In an app's own loop, a new `group_id` begins one. Without
  that, a type of message that comes again does, unless it is an evaluation after training.
- `clients` lists those that trained, or else those that answered, and `failures` counts the error
  replies.
- `exchanges` counts the batches of messages. `seconds` is the wall time, and `steps_seconds` is the
  part of it spent waiting for clients, which in round 1 includes their imports and their loading of
  data.
- `bytes_up` and `bytes_down` measure the messages' contents, with arrays as Flower writes them and
  the rest in MessagePack.
- `train/NAME` and `evaluate/NAME` are the numbers that the strategy aggregated. Any other metric in
  the replies has its mean, weighted by `num-examples`. Other types of message give `query/NAME` and
  the like.
- `server/NAME` are the numbers from `evaluate_fn`. Those of round 0 are `initial_metrics` in
  `run.json`.

The report takes a metric to improve as it rises if its name has a word such as acc, auc, f1 or
score, and neither loss nor err. Any other is taken to improve as it falls.
"""

import logging
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from auxfed import signals
from auxfed.config.flower import FlowerExperiment
from auxfed.flower.replay import Replay
from auxfed.flower.store import States, Store
from auxfed.flower.weights import Weights
from auxfed.preparation.store import memory_budget
from auxfed.state.run_state import Record
from auxfed.storage import files
from auxfed.storage.checkpoints import START_AGAIN
from auxfed.storage.folder import ENDED, RunFolder
from auxfed.storage.journal import checkpoint_interval
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")


class AppJournal:
    """The progress of a run in its folder, which is locked. `about` is its run.json.

    A resumed run's records go back to its checkpoint, as the later rounds are computed again.
    """

    def __init__(
        self, folder: RunFolder, experiment: FlowerExperiment, about: dict[str, Any], strict: bool
    ) -> None:
        self._folder, self._about = folder, about
        self._every, self._cost, self._saved = (
            experiment.checkpoint.every_seconds,
            0.0,
            time.monotonic(),
        )
        self._found = folder.metadata() if folder.metadata_file.exists() else None
        folder.write_metadata(about)
        folder.metrics_file.touch()
        self._store = store = Store(file := folder.checkpoints / "replay.sqlite")
        room = file.stat().st_size + shutil.disk_usage(folder.path).free / 2
        most = min(experiment.checkpoint.replies_gb * 1e9, room)
        self.states = States(store, memory_budget(experiment.execution))
        self.replay = Replay(store, self.states, most, strict, self._sync)
        self.rounds: int = self.replay.rounds
        if (recorded := folder.count_records()) < self.rounds:
            store.close()
            raise InputError(
                f"{folder.metrics_file} has {recorded} of the run's {self.rounds} rounds. "
                f"{START_AGAIN}"
            )
        self._earlier = folder.metrics_file.read_bytes()
        folder.keep_records(self.rounds)

    @property
    def saved_at(self) -> float | None:
        return self.replay.saved_at

    def append(self, record: Record) -> bool:
        """Records a round, unless it is a replayed one. Returns whether it is new."""
        if is_new := record["round"] > self.rounds:
            with signals.deferred():
                self._folder.append(record)
                self.rounds += 1
        return bool(is_new)

    def save_if_due(self) -> None:
        if (began := time.monotonic()) - self._saved >= checkpoint_interval(
            self._every, self._cost
        ):
            self.replay.save()
            self._saved = time.monotonic()
            self._cost = self._saved - began
            self._about["checkpoint_seconds"] += self._cost
            self._write_metadata()

    def records(self) -> Iterable[Record]:
        return self._folder.records()

    def follow(self) -> Iterator[Record | None]:
        return self._folder.follow()

    def close(self, status: str, weights: Weights, initial: dict[str, Any]) -> None:
        """Saves all that there is to save. A run that has ended needs no checkpoint."""
        folder, has_ended = self._folder, status in ENDED
        try:
            if self.replay.pending and self._found:  # it is left as it was found
                files.write_bytes(folder.metrics_file, self._earlier)
                folder.write_metadata(self._found)
                return
            if not has_ended:
                self.replay.save()
            self._write_model(weights)
            self._sync()
            self._write_metadata(status=status, initial_metrics=initial)
        finally:
            self._store.close()
        if has_ended:
            with suppress(OSError):
                shutil.rmtree(folder.checkpoints)

    def _write_model(self, weights: Weights) -> None:
        if not (content := weights.file()):
            return
        file = self._folder.model_file
        if weights.is_current:
            files.write(file, content)
            return
        files.write(earlier := file.with_stem(f"round-{weights.round:06d}"), content)
        file.unlink(missing_ok=True)
        message = (
            "The last weights that the app left in Flower's objects are those of round %s, %s."
        )
        log.warning(message, weights.round, f"so they are in {earlier.name}, and not {file.name}")

    def _sync(self) -> int:
        files.sync(self._folder.metrics_file)
        return self.rounds

    def _write_metadata(self, **changes: Any) -> None:
        self._about |= changes | {"round": self.rounds}
        self._folder.write_metadata(self._about)
