"""One run of a sweep, which one worker takes whole."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from auxfed.backends import heartbeat
from auxfed.backends.opening import one_worker
from auxfed.config.experiment import Experiment
from auxfed.preparation.data import Objects
from auxfed.runs import launch
from auxfed.runs.driver import Options
from auxfed.state.run_state import Record
from auxfed.storage import manifest
from auxfed.storage.folder import RunFolder
from auxfed_client.data.examples import Data
from auxfed_client.kernels.memo import Memo
from auxfed_common.errors import DivergedError, NoUpdateError

Files = dict[str, bytes]

_LOCK_SECONDS = 60
"""A worker that hung keeps its run's lock until Ray has ended it."""


@dataclass(frozen=True)
class SweepRun:
    """An experiment of a sweep, with its seed, and where it is stored."""

    experiment: Experiment
    path: Path
    source: str | None
    """Which of the sweep's datasets it takes, unless it reads its own."""
    options: Options


@dataclass(frozen=True)
class Shared:
    """What all of a sweep's runs are given."""

    datasets: dict[str, Data]
    warnings: dict[str, list[str]]
    """Those that reading each of the datasets gave."""
    objects: Objects


class Host:
    """A process that takes one run after another. If it is `alone`, a run may use every core."""

    def __init__(self, device: str, alone: bool = False) -> None:
        self._where = {} if alone else one_worker(device)
        self._memo = Memo()

    def run(
        self, shared: Shared, run: SweepRun, watch: Callable[[Record], None] | None = None
    ) -> Files:
        """Starts or resumes a run. A worker that can't see the sweep's folder returns its files."""
        self._memo = Memo(self._memo)
        options = replace(
            run.options,
            objects=shared.objects,
            callbacks=[watch or (lambda _: heartbeat.beat())],
            progress=False,
            report=False,
            data=shared.datasets[run.source] if run.source else None,
            warnings=shared.warnings[run.source] if run.source else (),
            lock_seconds=_LOCK_SECONDS,
            where=self._where,
            memo=self._memo,
        )
        if (run.path.parent / manifest.NAME).exists():
            _run_in(RunFolder(run.path), run.experiment, options)
            return {}
        with tempfile.TemporaryDirectory(prefix="auxfed-") as scratch:
            _run_in(folder := RunFolder(Path(scratch, run.path.name)), run.experiment, options)
            written = (file for file in folder.path.rglob("*") if file.is_file())
            return {file.relative_to(folder.path).as_posix(): file.read_bytes() for file in written}


def _run_in(folder: RunFolder, experiment: Experiment, options: Options) -> None:
    with suppress(DivergedError, NoUpdateError):  # each is a result, and the folder records it
        launch.start_or_resume(experiment, folder, options)
