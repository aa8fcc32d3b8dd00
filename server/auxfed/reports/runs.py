"""Run folders as numbers, and runs that differ only in their seed as groups."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from auxfed.config.reading import flatten
from auxfed.config.resuming import settings_affecting
from auxfed.storage.folder import RunFolder
from auxfed_common.settings.base import Affects

Numbers = NDArray[np.float64]

_SUMMED = ("exchanges", "bytes_up", "bytes_down", "f_calls", "h_calls", "simulated_seconds")


@dataclass(frozen=True)
class Run:
    """A stored run, as numbers."""

    path: Path
    status: str
    settings: dict[str, Any]
    """By `key.path`."""
    decisive: dict[str, Any]
    """Those of them that runs must share to be pooled as seeds of one experiment."""
    columns: dict[str, Numbers]
    """A value for each round, NaN where there is none. Costs are running totals."""
    clients: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Run":
        folder = RunFolder(path)
        status = folder.metadata()["status"]
        records = [{k: v for k, v in r.items() if k != "clients"} for r in folder.records()]
        names = dict.fromkeys(name for record in records for name in record)
        columns = {n: np.array([record.get(n) for record in records], float) for n in names}
        if np.isnan(columns.get("epsilon", [0])).all():  # the run only clipped
            del columns["epsilon"]
        if records:
            columns |= {name: columns[name].cumsum() for name in _SUMMED if name in columns}
            columns["bytes"] = columns["bytes_up"] + columns["bytes_down"]
            columns["seconds"] = columns["seconds"].cumsum()
        experiment = folder.experiment_as_run()
        settings = dict(flatten(experiment.model_dump(mode="json")))
        decisive = settings_affecting(experiment, Affects.RESULT, Affects.LENGTH, Affects.LOCATION)
        return cls(
            folder.path, status, settings, dict(flatten(decisive)), columns, folder.clients()
        )

    @property
    def rounds(self) -> int:
        return len(self.columns.get("round", ()))

    def final(self, metric: str) -> float:
        """Returns the mean over the last tenth of the rounds. One alone is too noisy to rank by."""
        values = self.columns.get(metric, np.zeros(0))
        if metric == "epsilon":  # a running total
            return float(values[-1]) if len(values) else math.nan
        tail = values[len(values) - math.ceil(len(values) / 10) :]
        tail = tail[~np.isnan(tail)]
        return float(tail.mean()) if len(tail) and self.status != "diverged" else math.nan

    def reaches(self, metric: str, target: float) -> int | None:
        """Returns the index of the first round at which the metric is as good as the target."""
        values = self.columns.get(metric, np.zeros(0))
        good = values >= target if is_score(metric) else values <= target
        return int(good.argmax()) if good.any() else None

    def client_accuracies(self) -> Numbers:
        """Returns each client's accuracy under the final weights, from the worst up."""
        current = self.clients.get("round") == self.rounds
        values = np.array(self.clients["accuracy"] if current else [], float)
        return np.sort(values[~np.isnan(values)])


def is_score(metric: str) -> bool:
    """Returns whether more is better."""
    return metric.endswith("_accuracy")


def is_share(metric: str) -> bool:
    """Returns whether it is shown as a percentage."""
    return is_score(metric) or metric == "attack_success"


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    name: str
    runs: Sequence[Run]
    settings: dict[str, Any]
    """Those that its runs share, and that decide their results."""

    def finals(self, metric: str) -> Numbers:
        return np.array([run.final(metric) for run in self.runs])

    def has(self, column: str) -> bool:
        return all(column in run.columns for run in self.runs)

    def curve(self, cost: str, metric: str) -> tuple[Numbers, Numbers, Numbers]:
        """Returns the mean cost, and the metric's mean and deviation, in the rounds all have."""
        rounds = min(run.rounds for run in self.runs)
        x, y = (np.array([run.columns[n][:rounds] for run in self.runs]) for n in (cost, metric))
        measured = ~np.isnan(y).any(0)
        x, y = x[:, measured], y[:, measured]
        return x.mean(0), y.mean(0), y.std(0, ddof=min(1, len(y) - 1))


def differing(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({show(each.get(key)) for each in settings}) > 1]


def show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def grouped(runs: Iterable[Run]) -> list[Group]:
    """Groups runs. Each is named by `monitor.name` or its algorithm, and what tells it apart."""
    groups = []
    for namesakes in _split(runs, _name):
        alike = _split(namesakes, lambda run: show(run.decisive))
        found = [each for members in alike for each in _over_seeds(members)]
        keys = differing([settings for settings, _ in found])
        for settings, members in found:
            parts = (f"{key}={show(settings.get(key))}" for key in keys)
            groups.append(Group(", ".join([_name(members[0]), *parts]), members, settings))
    return groups


def _name(run: Run) -> str:
    return str(run.settings["monitor.name"] or run.settings["algorithm.name"])


def _split(runs: Iterable[Run], key: Callable[[Run], str]) -> list[list[Run]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())


def _over_seeds(runs: list[Run]) -> Iterator[tuple[dict[str, Any], list[Run]]]:
    """Pools runs, unless they fix different partitions or repeat a seed on other machinery."""
    each = [run.settings for run in runs]
    keys = ["partition.seed"] if any(s["partition.seed"] != s["seed"] for s in each) else []
    if len({(s["seed"], s["partition.seed"]) for s in each}) < len(runs):
        keys += [key for key in differing(each) if key.startswith("execution.")]
    for members in _split(runs, lambda run: show([run.settings[key] for key in keys])):
        yield members[0].decisive | {key: members[0].settings[key] for key in keys}, members
