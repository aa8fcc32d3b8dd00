"""Reading `system.trace`: a table of the clients' speeds, links and hours online."""

import numpy as np

from auxfed.config.experiment import Experiment
from auxfed.coordinator.population import Roles
from auxfed.coordinator.trace import SPEEDS, Hours, Numbers, Trace
from auxfed_client.data.partition import Indices
from auxfed_client.data.table import Table
from auxfed_client.data.table_files import read_file
from auxfed_client.workers.job import Job
from auxfed_common.errors import InputError, suggestion

HOURS = ("online_from", "online_until")
_COLUMNS = ("client", *SPEEDS, *HOURS)
_RANGE = 1e-9, 1e15
"""Of a rate, so that no time overflows."""


def read_trace(experiment: Experiment, job: Job, roles: Roles) -> Trace | None:
    """Returns the experiment's trace, if it has one, or names the row that is wrong."""
    if (path := experiment.system.trace) is None:
        return None
    if not path.is_file():
        raise InputError(f"system.trace: {path}: there is no such file")
    table = read_file(path)
    for name in table.cells.columns:
        if name and name not in _COLUMNS:  # pandas writes its row numbers under no name
            raise InputError(f"{path}: column {name!r} is unknown. {suggestion(name, _COLUMNS)}")
    table.check_points([n for n in SPEEDS if n in table.cells], "Write it as 1,25 or as 1250")
    names = job.data.names or [*map(str, range(len(job.partition)))]
    owners = _owners(table, names)
    needed = np.union1d(
        roles.population.ids, roles.target_clients.ids if roles.target == "client" else []
    )
    if len(missing := np.setdiff1d(needed.astype(np.int64), owners)):
        others = f", nor have {len(missing) - 1:,} others" if len(missing) > 1 else ""
        raise InputError(f"{path}: client {names[missing[0]]!r} has no row{others}")
    speeds = np.stack([_speeds(table, name, owners, len(names)) for name in SPEEDS], 1)
    hours = _hours(table, owners, experiment.system.trace_hours)
    if hours and roles.target == "client" and hours.leaving(0, roles.target_clients.ids) < np.inf:
        raise InputError(f"{path}: target.client is in every round, so it must always be online")
    if hours and experiment.privacy.protects == "client":
        raise InputError(
            f"{path}: with hours online, one client's speed decides who else takes part, which "
            "client-level privacy's accounts don't allow"
        )
    if not (np.nansum(speeds) or any(getattr(experiment.system, name) for name in SPEEDS)):
        raise InputError(
            f"{path}: it gives no speeds, so the clock would stand still. Add a column or a "
            f"setting of system, from {', '.join(SPEEDS)}"
        )
    return Trace(speeds, hours)


def _owners(table: Table, names: list[str]) -> Indices:
    """Returns each row's client. An apostrophe may keep a spreadsheet from running a name."""
    numbers = {mark + name: number for mark in ("'", "") for number, name in enumerate(names)}
    cells = table.cells[table.column("system.trace", "client")].astype(str).str.normalize("NFKC")
    if (unknown := ~cells.isin(numbers)).any():
        table.refuse(
            "client", unknown, f"is no client. {suggestion(cells[unknown].iloc[0], names)}"
        )
    return np.asarray(cells.map(numbers), np.int64)


def _numbers(table: Table, name: str, least: float, most: float) -> Numbers:
    """Returns a column, with NaN where it is blank."""
    if name not in table.cells:
        return np.full(len(table.cells), np.nan)
    cells, values = table.cells[name], table.parsed(name).to_numpy()
    if name in HOURS:
        clock = cells.astype(str).str.extract(r"^(\d+):([0-5]\d)(?::([0-5]\d))?$").astype(float)
        times = clock[0] + clock[1] / 60 + clock[2].fillna(0) / 3600
        values = np.where(np.isnan(values), times, values)
    wrong = (cells.notna() & (cells != "")).to_numpy() & ~((least <= values) & (values <= most))
    if wrong.any():
        table.refuse(name, wrong, f"isn't a number from {least:g} to {most:g}")
    return np.asarray(values)


def _speeds(table: Table, name: str, owners: Indices, clients: int) -> Numbers:
    values = _numbers(table, name, 0 if name == "latency_seconds" else _RANGE[0], _RANGE[1])
    given, first = np.flatnonzero(~np.isnan(values))[::-1], np.full(clients, np.nan)
    first[owners[given]] = values[given]
    if (differs := ~np.isnan(values) & (values != first[owners])).any():
        table.refuse(name, differs, "differs from an earlier row of the same client")
    return first


def _hours(table: Table, owners: Indices, period_hours: float) -> Hours | None:
    starts, ends = (np.round(3600 * _numbers(table, name, 0, period_hours)) for name in HOURS)
    period, blank = float(round(3600 * period_hours)), np.isnan(starts) & np.isnan(ends)
    for name, other, values in zip(HOURS, HOURS[::-1], (starts, ends), strict=True):
        if (alone := np.isnan(values) & ~blank).any():
            table.refuse(other, alone, f"has no {name} beside it")
    if (empty := (starts == ends) | ((starts == period) & (ends == 0))).any():
        advice = f"is its online_from, to the second. For always, write 0 and {period_hours:g}"
        table.refuse(HOURS[1], empty, advice)
    always = blank & ~np.isin(owners, owners[~blank])
    starts[always], ends[always], kept = 0, period, ~blank | always
    hours = Hours.of(period, owners[kept], starts[kept], ends[kept])
    return hours if np.isfinite(hours.leaves).any() else None
