"""One run of a sweep, played whole by one worker."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from auxfed.backends.pool import on_one_worker
from auxfed.config.experiment import Experiment
from auxfed.config.resuming import differences
from auxfed.preparation.data import Objects
from auxfed.runs.driver import run_experiment
from auxfed.runs.observers import make_observers
from auxfed.storage import manifest
from auxfed.storage.folder import RunFolder
from auxfed_client.data.examples import Data
from auxfed_common.errors import DivergedError


@dataclass(frozen=True)
class SweepRun:
    experiment: Experiment
    path: Path
    source: str
    """Which of the sweep's datasets it reads."""
    allow_changes: bool


def play(device: str, datasets: dict[str, Data], trial: SweepRun) -> dict[str, bytes]:
    """A worker that can't see the sweep's folder gives back the run's files instead."""
    if (trial.path.parent / manifest.NAME).exists():
        _start_or_resume(trial, RunFolder(trial.path), device, datasets[trial.source])
        return {}
    with tempfile.TemporaryDirectory(prefix="auxfed-") as scratch:
        folder = RunFolder(Path(scratch, trial.path.name))
        _start_or_resume(trial, folder, device, datasets[trial.source])
        written = (file for file in folder.path.rglob("*") if file.is_file())
        return {str(file.relative_to(folder.path)): file.read_bytes() for file in written}


def _start_or_resume(trial: SweepRun, folder: RunFolder, device: str, data: Data) -> None:
    experiment = on_one_worker(trial.experiment, device)
    observers = make_observers(experiment.monitor, (), progress=False)
    with suppress(DivergedError):  # that is a result, and the folder records it
        if not folder.metadata_file.exists():
            run_experiment(experiment, Objects(), folder, observers, data=data)
            return
        with folder.locked():
            stored = folder.experiment()
            experiment = stored.override(differences(stored, experiment))
            run_experiment(
                experiment,
                Objects(),
                folder,
                observers,
                folder.metadata(),
                trial.allow_changes,
                data,
            )
