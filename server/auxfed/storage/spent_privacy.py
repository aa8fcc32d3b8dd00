"""The privacy that a file of weights has spent, which a run that starts from it adds to."""

import json
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import safe_open

from auxfed.config.experiment import Experiment
from auxfed.state.run_state import Record
from auxfed.storage.folder import RunFolder
from auxfed_common.errors import InputError, reading

_KEY = "privacy"
NOTES = "auxfed.json"
"""In an exported folder, what a model's file has in its metadata."""


@dataclass(frozen=True)
class Spent:
    """A guarantee of (ε, δ), for clients or for examples."""

    level: str
    epsilon: float
    delta: float

    def __str__(self) -> str:
        return f"ε = {self.epsilon:.4g} at δ = {self.delta:g} for each {self.level}"


def in_run(experiment: Experiment, record: Record, earlier: Iterable[Spent]) -> list[Spent]:
    """Returns the totals at each level by this record, by basic composition. Without ε, none."""
    if (epsilon := record.get("epsilon")) is None:
        return []
    privacy, totals = experiment.privacy, {each.level: each for each in earlier}
    before = totals.get(privacy.level, Spent(privacy.level, 0, 0))
    total = Spent(privacy.level, before.epsilon + epsilon, before.delta + privacy.delta)
    return [*(totals | {privacy.level: total}).values()]


def in_file(path: Path) -> list[Spent]:
    """Reads the totals from a model's metadata, or else from the run that the file lies in."""
    if path.is_dir():
        with reading(path / NOTES):
            notes = json.loads((path / NOTES).read_bytes()) if (path / NOTES).exists() else {}
    else:
        with safe_open(path, "pt") as file:
            notes = file.metadata() or {}
    if text := notes.get(_KEY):
        return [Spent(**each) for each in json.loads(text)]
    folder = RunFolder(path.parent.parent if path.parent.name == "snapshots" else path.parent)
    with suppress(InputError):  # it is no run's
        for record in deque(folder.records(), maxlen=1):
            return in_run(folder.experiment_as_run(), record, ())
    return []


def as_notes(totals: list[Spent]) -> dict[str, str]:
    """Returns the totals as a model file's metadata."""
    return {_KEY: json.dumps([*map(asdict, totals)])} if totals else {}
