"""A run's folder: its experiment, its metadata, its records and its model.

The folder is the one that `--out` names, or else a new one under `runs/`. It holds these files:

- `experiment.yaml` has every setting, with the defaults filled in. Running it repeats the run.
- `run.json` has the `format_version`, the `round` and the `status`, which is running, finished,
  stopped, failed, diverged or untrained. It has the run's `warnings`, its `best_round`, the
  `device`, and the `engine` and the `kernels` that the workers used, with the reason if faster ones
  were ruled out. `batched_share` is the share of operations that were batched in the `passes` that
  it has counted, which include replays and not a killed process's. The file also has the packages'
  versions, what each class number stands for, the clients that were left out, where each tensor
  lies in a checkpoint, the settings that decide the result, and fingerprints of the data and your
  code.
- `metrics.jsonl` has a record for each round, in strict JSON, with `null` for what isn't finite.
- `model.safetensors` has the global model, under its `state_dict` names.
- `best.safetensors` has the same after the round that `evaluation.select` picked.
- `report.html` is the report, which opens offline and has no script.
- `clients.json` has every client's name and number of examples, and the labels of the first 500.
  Each resume writes it again.
- `clients.jsonl` has a line for each round in which clients were scored, with a list of the clients
  and a list for each metric. Without `evaluation.by_client`, one line has the final scores.
- `partition.safetensors` has each client's examples, those that were held out, the fill values, and
  the means and deviations.
- `inputs.json` has the features of a table or a text, their categories and codes, and how much was
  filled or dropped.
- `checkpoint/` has the last two checkpoints, as safetensors files with checksums and no pickle.
  Personal weights are only there.
- `snapshots/` and `tensorboard/` exist if they were asked for.

A resumed run uses `partition.safetensors` and `inputs.json`, so a later version of auxfed gives it
the same examples. It still reads the data, and is refused if the examples or their clients have
changed. If either file is damaged, it is made again.
"""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from auxfed import migrate
from auxfed.config import stored
from auxfed.config.experiment import Experiment
from auxfed.config.flower import FlowerExperiment
from auxfed.config.reading import as_yaml
from auxfed.storage import files, lock
from auxfed_common.errors import InputError, advised, reading

ENDED = ("finished", "diverged", "untrained")
"""The statuses of a run that has nothing left to do."""


def strict(value: Any) -> Any:
    """Turns NaN and infinities, which JSON lacks, into None, in a list too."""
    if isinstance(value, list):
        return [*map(strict, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class RunFolder:
    """Reads and writes the files of one run."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.experiment_file = self.path / stored.EXPERIMENT
        self.metadata_file = self.path / stored.METADATA
        self.metrics_file = self.path / "metrics.jsonl"
        self.model_file = self.path / "model.safetensors"
        self.best_file = self.path / "best.safetensors"
        self.client_scores_file = self.path / "clients.jsonl"
        self.clients_file = self.path / "clients.json"
        self.report_file = self.path / "report.html"
        self.checkpoints = self.path / "checkpoint"

    def check_unused(self) -> None:
        """Refuses a folder that holds anything but what a start that died before run.json left."""
        if self.metadata_file.exists():
            raise InputError(
                f"`out`: {self.path} already holds a run. Choose another folder, or continue it "
                "with `resume`"
            )
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"`out`: {self.path} is a file")
        names = {entry.name for entry in self.path.glob("*")}
        locks = names & {lock.LOCK, lock.LEASE}
        debris = {*locks, "experiment.yaml"} if locks else set()
        if any(name not in debris and not name.endswith(files.PARTIAL) for name in names):
            raise InputError(f"`out`: {self.path} isn't empty. Choose another folder")

    def locked(self, wait_seconds: float = 0) -> AbstractContextManager[None]:
        return lock.locked(self.path, wait_seconds)

    def metadata(self) -> dict[str, Any]:
        if (self.path / "sweep.json").is_file():
            raise InputError(f"{self.path}: this is a sweep. Name one of the runs in it")
        if not self.metadata_file.is_file():
            raise InputError(f"{self.path}: this is not a run folder, as it has no run.json")
        return stored.read_metadata(self.path)

    def write_metadata(self, metadata: dict[str, Any]) -> None:
        versioned = {"format_version": stored.FORMAT_VERSION, **metadata}
        files.write_text(
            self.metadata_file, json.dumps(versioned, indent=2, allow_nan=False) + "\n"
        )

    def is_flower(self) -> bool:
        """Returns whether it holds a Flower app's run, whose settings are all in run.json."""
        return self.metadata_file.is_file() and "flower" in self.metadata()

    def flower_experiment(self) -> FlowerExperiment:
        if not self.is_flower():
            raise InputError(f"{self.path}: this is not a Flower app's run")
        return FlowerExperiment.from_dict(self.metadata()["flower"])

    def experiment(self) -> Experiment:
        if not self.experiment_file.exists() and self.is_flower():
            raise InputError(
                f"{self.path}: this is a Flower app's run, which the commands `auxfed resume` and "
                "`auxfed report` take. Its results are metrics.jsonl and model.safetensors"
            )
        return Experiment.from_file(self.experiment_file)

    def experiment_as_run(self) -> Experiment:
        """Returns the experiment, less any edit to the settings that decided the run's result."""
        return self.experiment().override(self.metadata()["settings"])

    def write_experiment(self, experiment: Experiment) -> None:
        files.write_text(self.experiment_file, as_yaml(experiment.model_dump(mode="json")))

    def records(self) -> Iterator[dict[str, Any]]:
        """Yields the finished rounds."""
        if self.metrics_file.exists():
            with reading(self.metrics_file), self.metrics_file.open("rb") as lines:
                yield from parse_records(lines)

    def follow(self) -> Iterator[dict[str, Any] | None]:
        """Yields the rounds as they are written, with None whenever the next isn't there yet."""
        with self.metrics_file.open("rb") as file:
            line = b""
            while True:
                line += file.readline()
                if line.endswith(b"\n"):
                    yield json.loads(line)
                    line = b""
                else:
                    yield None

    def clients(self) -> dict[str, Any]:
        """Returns clients.json, or nothing if the run was killed before it wrote that."""
        if not self.clients_file.exists():
            return {}
        with advised("Resuming the run writes it again"), reading(self.clients_file):
            return migrate.upgrade_clients(json.loads(self.clients_file.read_bytes()))

    def has_clients(self) -> bool:
        """Returns whether clients.json is whole."""
        with suppress(InputError):
            return bool(self.clients())
        return False

    def write_clients(self, values: dict[str, Any]) -> None:
        files.write_text(self.clients_file, json.dumps(values, allow_nan=False) + "\n")

    def client_scores(self) -> Callable[[], Iterable[dict[str, Any]]]:
        """Returns a function that gives the lines of clients' scores, as they are now."""
        if self.client_scores_file.exists():
            return partial(parse_records, self.client_scores_file.read_bytes().splitlines(True))
        return migrate.upgrade_client_scores(self.clients()).copy

    def write_client_scores(self, lines: Iterable[dict[str, Any]]) -> None:
        if text := "".join(json.dumps(line, allow_nan=False) + "\n" for line in lines):
            files.write_text(self.client_scores_file, text)

    def append_client_scores(self, line: dict[str, Any]) -> None:
        _append(self.client_scores_file, line)

    def append(self, record: dict[str, Any]) -> None:
        _append(self.metrics_file, record)

    def replace_last_record(self, record: dict[str, Any]) -> None:
        with files.replacing(self.metrics_file) as new:
            shutil.copyfile(self.metrics_file, new)
            _keep_lines(new, record["round"] - 1)
            _append(new, record)

    def copy_results(self) -> Path:
        """Copies the model and the records into a new folder inside this one, and returns that."""
        kept = Path(tempfile.mkdtemp(prefix="replaced-", dir=self.path))
        records = self.metrics_file, self.clients_file, self.client_scores_file
        for file in (self.model_file, self.best_file, *records):
            if file.exists():
                files.write_bytes(kept / file.name, file.read_bytes())
        return kept

    def count_records(self) -> int:
        if not self.metrics_file.exists():
            return 0
        with self.metrics_file.open("rb") as lines:
            return sum(line.endswith(b"\n") for line in lines)

    def keep_records(self, rounds: int) -> None:
        """Drops the rounds after a checkpoint, which are about to be run again."""
        _keep_lines(self.metrics_file, rounds)
        if self.client_scores_file.exists():
            with reading(self.client_scores_file), self.client_scores_file.open("rb") as lines:
                kept = sum(line["round"] <= rounds for line in parse_records(lines))
            _keep_lines(self.client_scores_file, kept)


def _append(path: Path, record: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record, allow_nan=False) + "\n")


def _keep_lines(path: Path, count: int) -> None:
    with path.open("rb") as lines:
        length = sum(map(len, islice(lines, count)))
    os.truncate(path, length)


def parse_records(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Yields the finished rounds. A last line that a crash cut short isn't one."""
    return (json.loads(line) for line in lines if line.endswith(b"\n"))
