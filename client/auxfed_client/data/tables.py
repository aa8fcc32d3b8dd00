"""From a table to examples: the label, the client, the features, and missing values."""

import logging
import re
from dataclasses import replace

import numpy as np

from auxfed_client.data import features, rows, table_files
from auxfed_client.data.arrays import Array, from_arrays
from auxfed_client.data.examples import Data, Encoding
from auxfed_client.data.gathering import Reading
from auxfed_client.data.images import is_image
from auxfed_client.data.table import Table
from auxfed_common.errors import InputError, suggestion
from auxfed_common.settings.problem import DataSettings
from auxfed_common.settings.reading import CsvOptions, TableOptions

log = logging.getLogger("auxfed")

_LABEL_NAMES = ("label", "target", "class", "y")
_ID_NAME = re.compile(r"(?i)|unnamed: \d+|#|no\.?|index|idx|row|(.*[ _-])?id")


def read(settings: DataSettings, how: Reading) -> Data:
    if settings.source == "csv":
        options = CsvOptions.of(settings.args)
        return from_table(table_files.read_csv(settings, options), settings, options, how)
    chosen = TableOptions.of(settings.args)
    return from_table(table_files.read_parquet(settings), settings, chosen, how)


def from_table(table: Table, settings: DataSettings, options: TableOptions, how: Reading) -> Data:
    table = replace(table, missing_values=_marks(table, options), uncorrected=settings.uncorrected)
    label = table.column("data.label", settings.label or _usual_label(table))
    client = table.column("data.client", settings.client) if settings.client else None
    roles = features.Roles.of(table, options)
    chosen = _chosen(table, options, roles, {label, client})
    if as_rows := _needs_rows(table, chosen, options):
        first = {name: features.first_cell(table, name) for name in chosen}
        inputs = chosen if options.features else rows.input_columns(first, chosen, options)
        rows.note_left_out(chosen, inputs)
        chosen = inputs
    numeric = [] if as_rows else [name for name in chosen if roles.is_numeric(name)]
    table.check_points([*numeric, label], 'Set data.args.decimal to "." or ","')
    numbers = {name: features.numbers(table, name) for name in numeric}
    gaps = {
        name: table.absent(name)
        for name in (*chosen, label, client)
        if name and name not in numbers
    }
    gaps |= {name: np.isnan(x.reshape(len(x), -1).sum(1)) for name, x in numbers.items()}
    fillable = [] if as_rows or options.missing != "fill" else chosen
    kept = _kept_rows(table, gaps, fillable, options.missing)
    filled = sum(int(gaps[name][kept].sum()) for name in fillable)
    source_rows, dropped = table.training_rows, int((~kept).sum())
    if dropped:
        table, numbers = table.keeping(kept), {name: x[kept] for name, x in numbers.items()}
    y, cut = features.targets(table, label), table.training_rows
    if as_rows:
        records = table.cells[chosen].assign(**{label: [*y]}).to_dict("records")
        data = rows.from_rows(records[:cut], records[cut:], chosen, label, options, how)
        encoding = Encoding()
    else:
        x, encoding = features.encode(table, chosen, numbers, roles, options.shape, settings)
        test = (x[cut:], y[cut:]) if cut < len(x) else (None, None)
        data = from_arrays(table.files[0], x[:cut], y[:cut], test[0], test[1], has_gaps=True)
    encoding = replace(encoding, filled_cells=filled, dropped_rows=dropped)
    data = replace(data, encoding=encoding)
    if dropped:
        data = replace(data, rows=np.flatnonzero(kept[:source_rows]), source_rows=source_rows)
    return with_clients(data, table, settings)


def with_clients(data: Data, table: Table, settings: DataSettings) -> Data:
    """Gives the examples their clients: those of `data.client`, or else the table's files."""
    if not settings.client:
        return data if table.owners is None else data.owned_by(table.owners, table.names)
    column, cut = table.column("data.client", settings.client), table.training_rows
    table.check_present(column, "Filter such rows out")
    if settings.uncorrected:
        ids, owners = np.unique(table.labels(column)[:cut], return_inverse=True)
        return data.owned_by(owners, ids.astype(str).tolist())
    owners, names = table.ids(column)
    training = np.unique(owners[:cut])
    numbers = np.full(len(names), -1)
    numbers[training] = np.arange(len(training))
    return data.owned_by(numbers[owners], [names[number] for number in training])


def _marks(table: Table, options: TableOptions) -> dict[str, list[str]]:
    """Returns the user's marks for a missing value, in each column that has any."""
    if isinstance(given := options.missing_values, list):
        return dict.fromkeys(table.cells.columns, given)
    return {
        c: given[name] for name in given for c in features.named(table, "missing_values", [name])
    }


def _usual_label(table: Table) -> str:
    found = [name for name in _LABEL_NAMES if name in table.cells]
    if len(found) != 1:
        names = suggestion("", table.cells.columns)
        if table.separators:
            names += " If the file has no header, set data.args.header: false."
            names += " If its columns are split wrongly, set data.args.separator"
        raise InputError(f"data.label: name the column to predict. {names}")
    return found[0]


def _chosen(
    table: Table, options: TableOptions, roles: features.Roles, others: set[str | None]
) -> list[str]:
    """Returns the features: those that are listed, or else all that have no other use."""
    chosen = features.named(table, "features", options.features)
    others = others | {*features.named(table, "ignore", options.ignore)}
    chosen = chosen or [
        name
        for name in table.cells.columns
        if name not in others
        and not rows.is_stored_index(name)
        and (name in roles.codes or not (name in table.unlisted or _is_id(table, name)))
    ]
    if not chosen:
        raise InputError(f"{table.files[0]}: no column is left to be a feature")
    return chosen


def _is_id(table: Table, name: str) -> bool:
    """Returns whether the column is an id, and warns if it is.

    As a feature, a row number gives away the label of a sorted file.
    """
    if not _ID_NAME.fullmatch(name) or rows.is_shaped(features.first_cell(table, name)):
        return False
    by_file = table.cells[name].iloc[: table.training_rows].groupby(level=0)
    if is_id := all(cells.is_unique for _, cells in by_file):
        log.warning("Column %r is left out as an id. To use it, list data.args.features.", name)
    return is_id


def _needs_rows(table: Table, chosen: list[str], options: TableOptions) -> bool:
    """Returns whether the features are no block of numbers: text, images or unequal sequences."""
    for name in chosen:
        if is_image(first := features.first_cell(table, name)):
            return True
        if rows.is_shaped(first) and table.cells[name].dropna().map(len).nunique() > 1:
            return True
    return bool(options.tokenizer)


def _kept_rows(table: Table, gaps: dict[str, Array], fillable: list[str], missing: str) -> Array:
    """Returns the rows that have every value that can't be filled, and says what was missing."""
    lost = np.zeros(len(table.cells), bool)
    for name, absent in gaps.items():
        if missing == "error" and absent.any():
            table.refuse(name, absent, "is a missing value. Set data.args.missing to drop or fill")
        lost |= absent & (name not in fillable)
    if lost[: table.training_rows].all():
        worst = max(gaps, key=lambda name: gaps[name].sum())
        raise InputError(
            f"data.args.missing: every training row lacks a value, most often in column {worst!r}. "
            "List it in data.args.ignore, or fill"
        )
    if lost.any():
        causes = _counts({name: absent for name, absent in gaps.items() if name not in fillable})
        log.warning(
            "Dropped %s of %s rows, for missing values: %s.",
            f"{lost.sum():,}",
            f"{len(lost):,}",
            causes,
        )
    filled = {name: gaps[name] & ~lost for name in fillable}
    if total := sum(absent.sum() for absent in filled.values()):
        log.warning("Filled %s missing values: %s.", f"{total:,}", _counts(filled))
    return ~lost


def _counts(gaps: dict[str, Array]) -> str:
    counts = sorted(((int(absent.sum()), name) for name, absent in gaps.items()), reverse=True)
    listed = [f"{count:,} in {name!r}" for count, name in counts if count]
    return ", ".join(listed if len(listed) <= 8 else [*listed[:8], "and more"])
