"""Reads a run's run.json and experiment.yaml, in today's format whichever release wrote them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from auxfed import migrate
from auxfed.config.reading import read_experiment
from auxfed_common.errors import InputError, reading

FORMAT_VERSION = 2
EXPERIMENT, METADATA = "experiment.yaml", "run.json"


def is_outdated(version: object, path: Path) -> bool:
    """Returns whether a file needs an upgrade, or refuses a format that is unknown."""
    if version not in (1, FORMAT_VERSION):
        raise InputError(
            f"{path}: format_version is {version!r}, and this auxfed reads up to {FORMAT_VERSION}. "
            "Upgrade auxfed"
        )
    return version != FORMAT_VERSION


def read_versioned(path: Path) -> tuple[dict[str, Any], bool]:
    """Returns the rest of a JSON file that has a `format_version`, and whether it is outdated."""
    with reading(path):
        values: dict[str, Any] = json.loads(path.read_bytes())
        return values, is_outdated(values.pop("format_version"), path)


def read_metadata(folder: Path) -> dict[str, Any]:
    run, outdated = read_versioned(folder / METADATA)
    return _upgraded(folder, run, read_experiment(folder / EXPERIMENT))[0] if outdated else run


def read_settings(path: str | Path) -> dict[str, Any]:
    """Returns an experiment file's values. One in a run's folder has that run's format."""
    path, outdated = Path(path).absolute(), False
    values = read_experiment(path)
    if path.name == EXPERIMENT:
        with suppress(InputError):  # the file still repeats a run whose run.json is lost
            run, outdated = read_versioned(path.with_name(METADATA))
    return _upgraded(path.parent, run, values)[1] if outdated else values


def _upgraded(
    folder: Path, run: dict[str, Any], experiment: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    clients = {}
    with suppress(OSError, ValueError):  # a resume writes it again
        clients = json.loads((folder / "clients.json").read_bytes())
    with reading(folder):
        return migrate.upgrade_run(run, experiment, clients)
