"""The ways in which format 1's releases read their data."""

from typing import Any


def upgrade_data(
    run: dict[str, Any], experiment: dict[str, Any], encoding: dict[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a run.json and an experiment that give a run of format 1 the data that it had."""
    return run, experiment
