"""From a table to examples: the label, the client, the features, and missing values.

The label is `data.label`, or else the one column named label, target, class or y. Names match in
any case, and without a header the columns are numbered from 1. The client's column is a feature too
if it is in `categorical` or `codes`. A column that is listed for two conflicting uses is refused.
The run's `inputs.json` has each feature's column, and what the codes stand for.

**Ids** would give away the labels of a sorted file. A column is left out, with a warning, if both
its name and its values suit an id, as with a `PatientID` of distinct whole numbers. A column of
fractions is always a measurement. Where there is doubt, as when a column of any name has whole
numbers that rise through a file that is sorted by label, the run is refused until `ignore` or
`features` lists the column.

**A column that marks held-out rows**, such as `is_test` or one that says train and test, is refused
in the same way. To keep that split, give those rows as `data.test_path`.

**Missing values** are empty cells, `?`, `N/A`, `NaN` and `null`, and among numbers also `NA` and
infinities. `missing: fill` gives a number its column's mean over the training rows that remain once
the test and validation rows are held out, and gives a missing category one of its own. Under `fill`
and `drop` alike, a row without a label or a client is dropped. The counts are printed, and are in
`inputs.json`.
"""

import logging
import re
from dataclasses import replace

import numpy as np

from auxfed_client.data import features, layout, row_ids, rows, table_files
from auxfed_client.data.arrays import Array, from_arrays
from auxfed_client.data.examples import Data, Encoding, digest
from auxfed_client.data.gathering import Reading
from auxfed_client.data.images import is_image
from auxfed_client.data.table import Table
from auxfed_common.errors import InputError, suggestion
from auxfed_common.settings.problem import DataSettings
from auxfed_common.settings.reading import CsvOptions, TableOptions

log = logging.getLogger("auxfed")

_LABEL_NAMES = ("label", "target", "class", "y")
_NO_DROPPING = (
    "is a missing value. Under privacy no row is dropped, as that would change which of the others "
    "are held out. Remove the row from the file or, for a feature, set data.args.missing: fill"
)


def read(settings: DataSettings, how: Reading) -> Data:
    if settings.source == "csv":
        options = CsvOptions.of(settings.args)
        table = table_files.read_csv(settings, options, how.private)
        return from_table(table, settings, options, how)
    chosen = TableOptions.of(settings.args)
    return from_table(table_files.read_parquet(settings), settings, chosen, how)


def from_table(table: Table, settings: DataSettings, options: TableOptions, how: Reading) -> Data:
    table = replace(table, missing_values=_marks(table, options))
    labels = label_columns(table, settings)
    client = table.column("data.client", settings.client) if settings.client else None
    roles = features.Roles.of(table, options)
    chosen = _stored_columns(table, roles, how.encoding)
    chosen = chosen or _chosen(table, options, roles, labels, client, how.private)
    if as_rows := _needs_rows(table, chosen, options):
        first = {name: features.first_cell(table, name) for name in chosen}
        inputs = chosen if options.features else rows.input_columns(first, chosen, options)
        rows.note_left_out(chosen, inputs)
        chosen = inputs
    numeric = [] if as_rows else [name for name in chosen if roles.is_numeric(name)]
    table.check_points([*numeric, *labels], 'Set data.args.decimal to "." or ","')
    numbers = {name: features.numbers(table, name) for name in numeric}
    gaps = {
        name: table.absent(name)
        for name in (*chosen, *labels, client)
        if name and name not in numbers
    }
    gaps |= {name: np.isnan(x.reshape(len(x), -1).sum(1)) for name, x in numbers.items()}
    fillable = [] if as_rows or options.missing != "fill" else chosen
    kept = _kept_rows(table, gaps, fillable, options.missing, how.private)
    filled = sum(int(gaps[name][kept].sum()) for name in fillable)
    source_rows, dropped = table.training_rows, int((~kept).sum())
    if dropped:
        table, numbers = table.keeping(kept), {name: x[kept] for name, x in numbers.items()}
    y, label, cut = features.targets(table, labels, how.private), labels[0], table.training_rows
    if as_rows:
        records = table.cells[chosen].assign(**{label: [*y]}).to_dict("records")
        data = rows.from_rows(records[:cut], records[cut:], chosen, label, options, how)
        encoding = Encoding()
    else:
        x, encoding = features.encode(table, chosen, numbers, roles, options.shape, settings, how)
        test = (x[cut:], y[cut:]) if cut < len(x) else (None, None)
        data = from_arrays(table.files[0], x[:cut], y[:cut], test[0], test[1], has_gaps=True)
    encoding = replace(encoding, filled_cells=filled, dropped_rows=dropped)
    data = replace(data, encoding=encoding)
    if dropped:
        data = replace(data, rows=np.flatnonzero(kept[:source_rows]), source_rows=source_rows)
    return with_clients(data, table, settings)


def with_clients(data: Data, table: Table, settings: DataSettings) -> Data:
    """Gives the examples their clients: those of `data.client`, or else the table's files."""
    data = replace(data, has_columns=True)
    if settings.client:
        column, cut = table.column("data.client", settings.client), table.training_rows
        table.check_present(column, "Filter such rows out")
        owners, names = table.ids(column)
        training = np.unique(owners[:cut])
        numbers = np.full(len(names), -1)
        numbers[training] = np.arange(len(training))
        if settings.layout != "clients":
            _match_spellings(numbers, names)
        if len(unknown := owners[numbers[owners] < 0]):
            log.warning(
                "%s held-out rows belong to no training client, as those of %r. They count in the "
                "shared scores, and in no client's own.",
                f"{len(unknown):,}",
                names[unknown[0]],
            )
        data = data.owned_by(numbers[owners], [names[number] for number in training])
        data = replace(data, client_cells=digest(table.cells[column].astype(str).tolist()))
    elif table.owners is not None:
        data = data.owned_by(table.owners, table.names)
    return data.with_validation(int(table.files.isin(table.validation).sum()))


def _match_spellings(numbers: Array, names: list[str]) -> None:
    """Gives a held-out name the number of the one client that it spells in another way."""
    if numbers.min() >= 0:
        return
    plain = [re.sub(r"[\s_-]+", " ", name.casefold()) for name in names]
    clients: dict[str, int] = {}
    for place in np.flatnonzero(numbers >= 0):
        clients[plain[place]] = -1 if plain[place] in clients else numbers[place]
    for place in np.flatnonzero(numbers < 0):
        numbers[place] = clients.get(plain[place], -1)


def label_columns(table: Table, settings: DataSettings) -> list[str]:
    named = settings.label or _usual_label(table)
    return [table.column("data.label", n) for n in ([named] if isinstance(named, str) else named)]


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


def _stored_columns(table: Table, roles: features.Roles, encoding: Encoding) -> list[str]:
    """Returns the features of a run that goes on, in their order."""
    columns: list[str] = []
    for place, feature in enumerate(encoding.features):
        hot = [name for name in roles.categorical if feature.startswith(f"{name}=")]
        column = feature if feature in table.cells or not hot else max(hot, key=len)
        if column not in table.cells:
            raise InputError(
                f"The data has changed since this run began: {table.files[0]} has no {column!r}"
            )
        # A list or a one-hot column makes several features in a row.
        is_wide = place and (
            column != feature or rows.is_shaped(features.first_cell(table, column))
        )
        columns += [] if is_wide and columns[-1] == column else [column]
    return columns


def _chosen(
    table: Table,
    options: TableOptions,
    roles: features.Roles,
    labels: list[str],
    client: str | None,
    private: bool,
) -> list[str]:
    """Returns the features: those that are listed, or else all that have no other use."""
    listed, ignored = (
        features.named(table, k, getattr(options, k)) for k in ("features", "ignore")
    )
    wanted = {"features": listed, "categorical": roles.categorical, "codes": roles.codes}
    for key, name in ((key, name) for key, names in wanted.items() for name in names):
        reasons = {
            "is the label": name in labels,
            "is in data.args.ignore": name in ignored,
            "isn't in data.args.features": listed and name not in listed,
        }
        for reason in filter(reasons.get, reasons):
            raise InputError(f"data.args.{key}: column {name!r} {reason}. Change one of the two")
    unused = {*labels, client, *ignored, *table.unlisted}
    offered = [n for n in table.cells.columns if n not in unused and not rows.is_stored_index(n)]
    for name in offered if not listed else ():
        _check_no_split(table, name)
    judged = [n for n in offered if roles.is_numeric(n) and not listed]
    used = {n for n in judged if not row_ids.is_id(table, n, labels[0], private)}
    chosen = listed or [n for n in table.cells.columns if n in used or not roles.is_numeric(n)]
    if not chosen:
        raise InputError(f"{table.files[0]}: no column is left to be a feature")
    return chosen


def _check_no_split(table: Table, name: str) -> None:
    """Refuses a column that says which rows are held out, as a word or as a flag."""
    first = features.first_cell(table, name)
    is_flag = layout.only_split(re.sub(r"^(is|in|for)[\W_]?", "", name)) and not rows.is_shaped(
        first
    )
    if not (is_flag or (isinstance(first, str) and layout.only_split(first))):
        return
    marks = {*table.parsed(name).iloc[: table.training_rows]}
    words = table.cells[name].iloc[: table.training_rows].dropna().astype(str).unique()
    splits = {layout.only_split(word) for word in words if word}
    if (is_flag and marks == {0, 1}) or (len(splits) > 1 and None not in splits):
        raise InputError(
            f"{table.files[0]}: column {table.spellings.get(name, name)!r} seems to say which rows "
            "are held out. To keep that split, save those rows as a file for data.test_path, and "
            "list the column in data.args.ignore. To divide all the rows anew, only list it there. "
            "If it is a feature, list all the columns to use in data.args.features"
        )


def _needs_rows(table: Table, chosen: list[str], options: TableOptions) -> bool:
    """Returns whether the features are no block of numbers: text, images or unequal sequences."""
    for name in chosen:
        if is_image(first := features.first_cell(table, name)):
            return True
        if rows.is_shaped(first) and table.cells[name].dropna().map(len).nunique() > 1:
            return True
    return bool(options.tokenizer)


def _kept_rows(
    table: Table, gaps: dict[str, Array], fillable: list[str], missing: str, private: bool
) -> Array:
    """Returns the rows that have every value that can't be filled, and says what was missing."""
    lost = np.zeros(len(table.cells), bool)
    for name, absent in gaps.items():
        if missing == "error" and absent.any():
            table.refuse(name, absent, "is a missing value. Set data.args.missing to drop or fill")
        if private and absent.any() and name not in fillable:
            table.refuse(name, absent, _NO_DROPPING)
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
