"""One run of a sweep, played whole by one worker."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from auxfed.backends.pool import on_one_worker
from auxfed.config.experiment import Experiment
from auxfed.config.resuming import differences
from auxfed.errors import DivergedError
from auxfed.monitor.lineup import lineup
from auxfed.preparation.data import Objects
from auxfed.runs.driver import drive
from auxfed.runs.folder import RunFolder
from auxfed.sweeps import manifest
from auxfed_client.data.examples import Data


@dataclass(frozen=True)
class Trial:
    experiment: Experiment
    path: Path
    source: str
    """Which of the sweep's datasets it reads."""
    allow_changes: bool


def play(device: str, datasets: dict[str, Data], trial: Trial) -> dict[str, bytes]:
    """A worker that can't see the sweep's folder gives back the run's files instead."""
    if (trial.path.parent / manifest.NAME).exists():
        _start_or_resume(trial, RunFolder(trial.path), device, datasets[trial.source])
        return {}
    with tempfile.TemporaryDirectory(prefix="auxfed-") as scratch:
        folder = RunFolder(Path(scratch, trial.path.name))
        _start_or_resume(trial, folder, device, datasets[trial.source])
        written = (file for file in folder.path.rglob("*") if file.is_file())
        return {str(file.relative_to(folder.path)): file.read_bytes() for file in written}


def _start_or_resume(trial: Trial, folder: RunFolder, device: str, data: Data) -> None:
    experiment = on_one_worker(trial.experiment, device)
    observers = lineup(experiment.monitor, (), progress=False)
    with suppress(DivergedError):  # that is a result, and the folder records it
        if not folder.facts_file.exists():
            drive(experiment, Objects(), folder, observers, data=data)
            return
        with folder.locked():
            stored = folder.experiment()
            experiment = stored.override(differences(stored, experiment))
            drive(
                experiment, Objects(), folder, observers, folder.facts(), trial.allow_changes, data
            )
