"""Callbacks for experiment trackers. Neither tracker is imported until its callback runs."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any


def numbers(record: Mapping[str, Any]) -> dict[str, float]:
    """Returns a record's numbers, without its round, its list of clients and its nulls."""
    found = {n: float(value) for n, value in record.items() if isinstance(value, int | float)}
    del found["round"]
    return found


def log_to_mlflow(record: Mapping[str, Any]) -> None:
    """Logs a round's numbers to MLflow's active run, with the round as their step."""
    import_module("mlflow").log_metrics(numbers(record), step=record["round"])


def log_to_wandb(record: Mapping[str, Any]) -> None:
    """Logs a round's numbers to the run that `wandb.init` started, with the round as their step."""
    import_module("wandb").log(numbers(record), step=record["round"], commit=True)
