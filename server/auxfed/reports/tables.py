"""The report's tables. Each is shown rounded, and exported in full."""

import csv
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from auxfed.reports.runs import Group, differing, is_score, show

COSTS = {
    "round": "rounds",
    "exchanges": "exchanges",
    "bytes": "MB, both ways",
    "f_calls": "calls on f",
    "h_calls": "calls on h",
    "simulated_seconds": "simulated seconds",
    "seconds": "wall seconds",
}
UNITS = {"bytes": 1e6}


@dataclass(frozen=True)
class Measured:
    """One value for each seed."""

    values: Any
    percent: bool = False

    def summary(self) -> tuple[float, float]:
        values = np.asarray(self.values, float)
        return (
            float(values.mean()) if len(values) else math.nan,
            float(values.std(ddof=1)) if len(values) > 1 else math.nan,
        )

    def __str__(self) -> str:
        mean, deviation = self.summary()
        if math.isnan(mean):
            return "–"
        spread = f" ± {self._number(deviation, 2)}" if deviation > 0 else ""
        return self._number(mean, 4) + spread + "%" * self.percent

    def _number(self, value: float, digits: int) -> str:
        if self.percent:
            return f"{100 * value:.2f}"
        return f"{value:,.0f}" if 10**digits / 10 <= value < 1e12 else f"{value:.{digits}g}"


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def csv(self) -> str:
        """A measured column becomes two: its mean, and its standard deviation over seeds."""
        first = self.rows[0] if self.rows else self.header
        header = [
            name
            for heading, cell in zip(self.header, first, strict=True)
            for name in ([heading, f"{heading} sd"] if isinstance(cell, Measured) else [heading])
        ]
        with io.StringIO() as text:
            for row in [header, *self.rows]:
                cells = (c.summary() if isinstance(c, Measured) else [c] for c in row)
                csv.writer(text).writerow(_inert(value) for cell in cells for value in cell)
            return "\N{BYTE ORDER MARK}" + text.getvalue()  # or Excel won't read it as UTF-8


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.lstrip()[:1] in ("=", "+", "-", "@"):
        return f"'{value}"
    return "" if isinstance(value, float) and math.isnan(value) else value


def _status(group: Group) -> str:
    statuses = [run.status for run in group.runs]
    if len(set(statuses)) == 1:
        return statuses[0]
    return ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))


def results(groups: Sequence[Group]) -> Table:
    names = dict.fromkeys(name for g in groups for run in g.runs for name in run.columns)
    metrics = [n for n in sorted(names) if n.startswith(("test_", "train_", "validation_", "grad"))]
    rows = [
        [
            *(group.name, len(group.runs), _status(group)),
            Measured([run.rounds for run in group.runs]),
            *(Measured(group.finals(metric), is_score(metric)) for metric in metrics),
        ]
        for group in groups
    ]
    return Table(["", "seeds", "status", "rounds", *(m.replace("_", " ") for m in metrics)], rows)


def costs(groups: Sequence[Group], metric: str, target: float) -> Table:
    names = [name for name in COSTS if all(g.has(name) for g in groups if g.has("round"))]
    rows = []
    for group in groups:
        hits = [(r, at) for r in group.runs if (at := r.reaches(metric, target)) is not None]
        spent = (Measured([r.columns[n][at] / UNITS.get(n, 1) for r, at in hits]) for n in names)
        rows.append([group.name, f"{len(hits)} of {len(group.runs)}", *spent])
    return Table(["", "seeds that reach it", *(COSTS[name] for name in names)], rows)


def fairness(groups: Sequence[Group]) -> Table:
    summaries: dict[str, Any] = {
        "mean": np.mean,
        "deviation across clients": np.std,
        "worst tenth": lambda values: values[: math.ceil(len(values) / 10)].mean(),
        "worst client": np.min,
    }
    rows = []
    for group in groups:
        if seeds := [values for run in group.runs if len(values := run.client_accuracies())]:
            cells = (Measured([summary(v) for v in seeds], True) for summary in summaries.values())
            rows.append([group.name, *cells])
    return Table(["", *summaries], rows)


def settings(groups: Sequence[Group]) -> Table:
    """Those that differ, or all that are set if there is one group."""
    each = [group.settings for group in groups]
    keys = differing(each) if len(each) > 1 else [k for k, v in each[0].items() if v is not None]
    rows = [[key, *(_plain(values.get(key)) for values in each)] for key in keys]
    return Table(["", *(group.name for group in groups)], rows)


def _plain(value: Any) -> Any:
    return value if type(value) in (int, float) else show(value)


def curves(groups: Sequence[Group], metrics: Sequence[str]) -> Table:
    """Every evaluation of every run."""
    names, rows = [*COSTS, *metrics], []
    for group in groups:
        for run in (run for run in group.runs if "train_loss" in run.columns):
            missing = np.full(run.rounds, math.nan)
            values = np.array([run.columns.get(name, missing) for name in names]).T
            evaluated = values[~np.isnan(run.columns["train_loss"])].tolist()
            rows += [[group.name, run.settings["seed"], *row] for row in evaluated]
    return Table(["name", "seed", *names], rows)
