"""What a report's tables hold."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from auxfed.network.trace import Numbers
from auxfed.reports.grouping import differing, show
from auxfed.reports.naming import describe
from auxfed.reports.runs import (
    TRAFFIC,
    Group,
    Run,
    all_metrics,
    is_apps,
    is_evaluated,
    is_share,
    repeats_personal,
)
from auxfed.reports.table import Estimate, Table

COSTS = {
    "round": "rounds",
    "tokens": "millions of tokens",
    "exchanges": "exchanges",
    "bytes": "MB, both ways",
    "f_calls": "calls on f",
    "h_calls": "calls on h",
    "simulated_seconds": "simulated seconds",
    "seconds": "wall seconds",
    "epsilon": "privacy spent, ε",
}
UNITS = {"bytes": 1e6, "tokens": 1e6}


def _status(group: Group) -> str:
    statuses = [run.status for run in group.runs] + ["waiting"] * group.waiting
    if len(set(statuses)) == 1:
        return statuses[0]
    return ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))


def results(groups: Sequence[Group]) -> Table:
    """Returns the final scores, and the values that a sweep chose."""
    chosen = [describe(group.chosen or {}) for group in groups]
    tuned = ["chosen settings"] if any(chosen) else []
    runs = [run for group in groups for run in group.runs]
    metrics = ["epsilon"] if any("epsilon" in run.columns for run in runs) else []
    evaluated = filter(is_evaluated, all_metrics(groups))
    metrics += [metric for metric in evaluated if not repeats_personal(groups, metric)]
    picked = ["best round"] if any(run.selection.goal for run in runs) else []
    rows = [
        [
            group.name,
            *(own for _ in tuned),
            *(group.seeds, _status(group)),
            Estimate.of([run.rounds for run in group.runs]),
            *(Estimate.of([run.selection.round or math.nan for run in group.runs]) for _ in picked),
            *(Estimate.of(group.finals(metric), is_share(metric)) for metric in metrics),
        ]
        for group, own in zip(groups, chosen, strict=True)
    ]
    headings = (metric if is_apps(metric) else metric.replace("_", " ") for metric in metrics)
    return Table(["", *tuned, "seeds", "status", "rounds", *picked, *headings], rows)


def warnings(groups: Sequence[Group]) -> Table:
    """Returns each distinct warning, with the groups whose runs gave it."""
    given: dict[str, dict[str, None]] = defaultdict(dict)
    for group in groups:
        for message in (message for run in group.runs for message in run.warnings):
            given[message][group.name] = None
    everywhere = len(groups)
    rows = [[m, "all" if len(own) == everywhere else "; ".join(own)] for m, own in given.items()]
    return Table(["warning", "runs"], rows)


def costs(groups: Sequence[Group], metric: str, target: float) -> Table:
    names = [name for name in COSTS if all(g.has(name) for g in groups if g.has("round"))]
    rows = []
    for group in groups:
        hits = [(r, at) for r in group.runs if (at := r.reaches(metric, target)) is not None]
        spent = (Estimate.of([r.columns[n][at] / UNITS.get(n, 1) for r, at in hits]) for n in names)
        rows.append([group.name, f"{len(hits)} of {len(group.runs)}", *spent])
    return Table(["", "seeds that reach it", *(COSTS[name] for name in names)], rows)


def traffic(groups: Sequence[Group]) -> Table:
    """Returns each run's megabytes by kind of link, and the rounds that it lost."""
    kinds = "from clients", "to clients", "between clients", "on the backhaul"

    def total(run: Run, name: str) -> float:
        return float(run.columns[name][-1]) / UNITS["bytes"] if name in run.columns else 0

    rows = [
        [
            group.name,
            *(Estimate.of([total(run, name) for run in group.runs]) for name in TRAFFIC),
            Estimate.of([np.nansum(run.columns.get("skipped", 0)) for run in group.runs]),
        ]
        for group in groups
    ]
    return Table(["", *(f"MB {kind}" for kind in kinds), "rounds lost"], rows)


def fairness(groups: Sequence[Group], metric: str) -> Table:
    summaries: dict[str, Any] = {
        "mean": np.mean,
        "deviation across clients": np.std,
        "worst tenth": lambda values: values[: math.ceil(len(values) / 10)].mean(),
        "worst client": lambda values: values[0],
    }
    rows = []
    for group in groups:
        if seeds := [values for run in group.runs if len(values := run.worst_first(metric))]:
            share = is_share(f"test_{metric}")
            cells = (Estimate.of([of(v) for v in seeds], share) for of in summaries.values())
            rows.append([group.name, *cells])
    return Table(["", *summaries], rows)


def settings(groups: Sequence[Group]) -> Table:
    """Returns the settings that differ, or all that are set if there is one group."""
    each = [group.settings for group in groups]
    keys = differing(each) if len(each) > 1 else [k for k, v in each[0].items() if v is not None]
    rows = [[key, *(_plain(values.get(key)) for values in each)] for key in keys]
    return Table(["", *(group.name for group in groups)], rows)


def _plain(value: Any) -> Any:
    return value if type(value) in (int, float) else show(value)


def evaluations(run: Run) -> dict[str, Numbers]:
    """Returns a run's costs so far and its metrics, in the rounds that were evaluated."""
    scores = [run.columns[name] for name in run.metrics if is_evaluated(name)]
    evaluated = ~np.isnan([np.full(run.rounds, math.nan), *scores]).all(0)
    names = [*(name for name in (*COSTS, *TRAFFIC) if name in run.columns), *run.metrics]
    return {name: run.columns[name][evaluated] for name in names}


def curves(groups: Sequence[Group], metrics: Sequence[str]) -> Table:
    """Returns every evaluation of every run."""
    absent = [name for name in ("epsilon", "tokens") if not any(g.has(name) for g in groups)]
    names, rows = [*(name for name in COSTS if name not in absent), *metrics], []
    for group in groups:
        for run in (run for run in group.runs if run.rounds):
            columns = evaluations(run)
            missing = np.full(len(columns["round"]), math.nan)
            evaluated = np.array([columns.get(name, missing) for name in names]).T.tolist()
            rows += [[group.name, run.settings["seed"], *row] for row in evaluated]
    return Table(["name", "seed", *names], rows)
