"""Reading `system.trace`: a table of the clients' speeds, links and hours online.

A trace is a CSV or Parquet table, with at least one row for each client. It needs the column
`client`, and either it or `system` must give some speed.

- `client` is the client's name in the data or, if it has none, its number from 0.
- `examples_per_second`, `download_mbps`, `upload_mbps` and `latency_seconds` are its own values. A
  blank is drawn from the `system` setting of the same name.
- `online_from` and `online_until` give an interval online, in hours such as `22`, `6.5` or `06:30`.
  Give a row for each interval. A client with none is always online, and an interval that ends where
  it starts has no length.

The clock starts at hour 0, and the table repeats after `system.trace_hours`. Hours are rounded to
seconds. A missing client or a senseless value is an error that names its row. Rows of devices that
are no client go unused with a warning, unless the id is a client's in another spelling. A further
column of text is taken for remarks. One that holds numbers, or whose name resembles a known
column's or speaks of speed or time, is refused unless its name begins with `note`.

A round draws from the clients that are online when it starts, and takes all of them if they are too
few. A client that goes offline loses its work. If nobody is online, the clock moves on to when
someone is. Hours are refused under client-level privacy, since one client's speed would then decide
who else takes part. A run whose trace has changed can't be resumed.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from auxfed.config.experiment import Experiment
from auxfed.network.population import Roles
from auxfed.network.trace import SPEEDS, Hours, Numbers, Trace
from auxfed_client.data.partition import Indices
from auxfed_client.data.table import Table
from auxfed_client.data.table_files import read_file
from auxfed_client.workers.problem import Problem
from auxfed_common.errors import InputError, suggestion

log = logging.getLogger("auxfed")

HOURS = ("online_from", "online_until")
_COLUMNS = ("client", *SPEEDS, *HOURS)
_RANGE = 1e-9, 1e15
"""Of a rate, so that no time overflows."""
_NAMED_CLIENTS = 100_000
"""Up to this many clients, the first that has no row is named."""
REMARK = re.compile(r"(note|remark|comment|description).*|(.*[_ ])?(id|index)|unnamed: \d+|")
"""The names of columns that are passed over whatever they hold. pandas' row numbers have none."""
_MEANINGFUL = re.compile(
    r"latency|upload|download|bps|speed|bandwidth|per.sec|online|offline|availab|active|status"
    r"|time.?zone|\b(from|until|start|end|hours|tz|(week)?days?|date|units?)\b"
)
"""Words that make a column more than a remark, even if it holds text."""
_NUMBER_OR_TIME = r"[-+−]?[\d.,:]+([eE][-+]?\d+)?"


def read_trace(path: Path, experiment: Experiment, problem: Problem, roles: Roles) -> Trace:
    """Returns the trace in this file, or names the row that is wrong."""
    if not path.is_file():
        raise InputError(f"system.trace: {path}: there is no such file")
    table = read_file(path)
    table = replace(table, cells=table.cells.rename(columns=_known_name))
    _check_columns(path, table)
    needed = roles.population.ids
    if roles.target == "client":
        needed = np.union1d(needed, roles.target_clients.ids)
    if len(table.cells) < len(needed) > _NAMED_CLIENTS:
        raise InputError(f"{path}: it has {len(table.cells):,} rows for {len(needed):,} clients")
    names = problem.data.names or [*map(str, range(len(problem.partition)))]
    table, owners = _clients_rows(path, table, names, needed)
    table.check_points([n for n in SPEEDS if n in table.cells], "Write it as 1,25 or as 1250")
    speeds = np.stack([_speeds(table, name, owners, len(names)) for name in SPEEDS], 1)
    intervals = _hours(table, owners, experiment.system.trace_hours, roles.population.ids)
    always = np.isinf(intervals.leaves).all() and np.isin(needed, intervals.owners).all()
    hours = None if always else intervals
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


def _known_name(name: str) -> str:
    """Returns the column that a header such as `online from` spells out, or else the header."""
    return joined if (joined := re.sub(r"[ -]", "_", name)) in _COLUMNS else name


def _check_columns(path: Path, table: Table) -> None:
    """Lets remarks pass, and refuses any other unknown column: it may be meant as a known one."""
    for name in table.cells.columns[table.cells.columns.duplicated()]:
        raise InputError(f"{path}: two columns are named {name!r}")
    for name in table.cells.columns:
        if name in _COLUMNS or REMARK.fullmatch(name):
            continue
        cells = table.cells[name].dropna().astype(str)
        has_numbers = cells[cells != ""].str.fullmatch(_NUMBER_OR_TIME).mean() > 0.5
        if (
            has_numbers
            or _MEANINGFUL.search(name)
            or get_close_matches(name, _COLUMNS, cutoff=0.75)
        ):
            raise InputError(
                f"{path}: column {name!r} is unknown. {suggestion(name, _COLUMNS)} If it is a "
                "remark, begin its name with note"
            )


def _clients_rows(
    path: Path, table: Table, names: list[str], needed: Indices
) -> tuple[Table, Indices]:
    """Returns the table without its spare devices, and the client of each row."""
    column = table.column("system.trace", "client")
    cells, owners = _text(table, column), clients_in(table, column, names)
    spare = np.isnan(owners)
    if (blank := spare & (cells == "")).any():
        table.refuse(column, blank, "is blank. Give each row its client")
    if len(missing := np.setdiff1d(needed, owners[~spare].astype(np.int64))):
        others = f", nor have {len(missing) - 1:,} others" if len(missing) > 1 else ""
        lack = f"client {names[missing[0]]!r} has no row{others}"
        if spare.any():
            table.refuse(column, spare, f"is no client, and {lack}")
        raise InputError(f"{path}: {lack}")
    if spare.any():
        spellings = {_loosely(normalize("NFKC", name)): name for name in names}
        meant = cells.map(_loosely).map(spellings)
        if (alike := spare & meant.notna()).any():
            table.refuse(column, alike, f"is no client. Did you mean {meant[alike].iloc[0]!r}?")
        devices = cells[spare].unique()
        log.warning(
            "%s: %d devices are no client of this run, and go unused: %s%s",
            *(path, len(devices), ", ".join(map(repr, devices[:5])), " …" * (len(devices) > 5)),
        )
    return table.keeping(~spare), owners[~spare].astype(np.int64)


def clients_in(table: Table, column: str, names: Sequence[str]) -> Numbers:
    """Returns the number of the client that each cell names, or NaN."""
    numbers = {normalize("NFKC", name): number for number, name in enumerate(names)}
    cells = _text(table, column)
    # An apostrophe keeps a spreadsheet from running a name, and pandas writes 3 as 3.0.
    plain = cells.str.removeprefix("'").str.replace(r"^(-?\d+)[.,]00?$", r"\1", regex=True)
    return np.asarray(cells.map(numbers).fillna(plain.map(numbers)), np.float64)


def _text(table: Table, column: str) -> Any:
    return table.cells[column].astype(str).fillna("").str.normalize("NFKC")


def _loosely(name: str) -> str:
    """Returns a name without what typing varies: its case, punctuation and leading zeros."""
    return " ".join(re.findall(r"[^\W\d_]+|[1-9]\d*|0(?!\d)", name.casefold()))


def numbers_in(table: Table, name: str, least: float, most: float) -> Numbers:
    """Returns a column, with NaN where it is blank."""
    if name not in table.cells:
        return np.full(len(table.cells), np.nan)
    cells, values = table.cells[name], table.parsed(name).to_numpy()
    if name in HOURS:
        clock = cells.astype(str).str.extract(r"^(\d+):([0-5]\d)(?::([0-5]\d))?$").astype(float)
        times = clock[0] + clock[1] / 60 + clock[2].fillna(0) / 3600
        values = np.where(np.isnan(values), times, values)
    blank = cells.isna() | cells.astype(str).str.lower().isin(("", "na", "n/a", "nan", "null"))
    wrong = ~blank.to_numpy() & ~((least <= values) & (values <= most))
    if wrong.any():
        table.refuse(name, wrong, f"isn't a number from {least:g} to {most:g}")
    return np.asarray(values)


def _speeds(table: Table, name: str, owners: Indices, clients: int) -> Numbers:
    values = numbers_in(table, name, 0 if name == "latency_seconds" else _RANGE[0], _RANGE[1])
    given, first = np.flatnonzero(~np.isnan(values))[::-1], np.full(clients, np.nan)
    first[owners[given]] = values[given]
    if (differs := ~np.isnan(values) & (values != first[owners])).any():
        table.refuse(name, differs, "differs from an earlier row of the same client")
    return first


def _hours(table: Table, owners: Indices, period_hours: float, training: Indices) -> Hours:
    """Returns the intervals online. One that ends where it starts has no length, and adds none."""
    starts, ends = (np.round(3600 * numbers_in(table, name, 0, period_hours)) for name in HOURS)
    period, blank = float(round(3600 * period_hours)), np.isnan(starts) & np.isnan(ends)
    for name, other, values in zip(HOURS, HOURS[::-1], (starts, ends), strict=True):
        if (alone := np.isnan(values) & ~blank).any():
            table.refuse(other, alone, f"has no {name} beside it")
    always = blank & ~np.isin(owners, owners[~blank])
    starts[always], ends[always] = 0, period
    kept = (ends > starts) | ((ends < starts) & (starts - ends < period))
    if not np.isin(owners[kept], training).any():
        raise InputError(
            f"{table.files[0]}: no interval of a client that trains has any length, so nobody is "
            f"ever online. For always, write 0 and {period_hours:g}"
        )
    return Hours.of(period, owners[kept], starts[kept], ends[kept])
