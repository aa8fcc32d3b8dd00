"""Columns that identify rows. As a feature, a row number gives away the label of a sorted file."""

import logging
import re
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from auxfed_client.data.features import first_cell
from auxfed_client.data.partition import Indices
from auxfed_client.data.rows import is_shaped
from auxfed_client.data.table import Table
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")

_UNNAMED = re.compile(r"|unnamed: \d+|\.\.\.1|row[ ._]?names?")
_ID = re.compile(r"(.*[\W_])?(id|uid|uuid|guid|identifier)|id[\W_].*")
_CAMEL_ID = re.compile(r".*[a-z\d](ID|Id)")
_COUNTER = re.compile(
    r"(.*[\W_])?(#|no\.?|nr\.?|num|number|index|idx|key|row|serial|seq|mrn|level_0)|.*id|row.*"
    r"|sample|case|record|subject|patient|participant|obs|observation|s\.?no\.?|s/n"
)
"""Names that a row number has, and that a measurement may have too."""
_ENOUGH_ROWS = 12
"""With fewer, a measurement could count the rows, or follow the labels, by chance."""
_ENOUGH_VALUES = 10
"""With fewer distinct values, a column whose values repeat is taken for a category."""
_NEARLY_ALL = 0.9


def is_id(table: Table, name: str, label: str, private: bool) -> bool:
    """Returns whether to leave a column out, and refuses one that may be an id or a measurement.

    It takes both a name and values that suit an id. Under privacy the values can only refuse what
    the name suggests, so that no row decides which features the others have.
    """
    spelt = table.spellings.get(name, name)
    strong = bool(_UNNAMED.fullmatch(name) or _ID.fullmatch(name) or _CAMEL_ID.fullmatch(spelt))
    if is_shaped(first_cell(table, name)):
        return False
    verdict = _verdict(table, name, label, strong)
    if verdict == "unclear" or (private and (verdict == "id") != strong):
        raise InputError(
            f"data.args.ignore: column {spelt!r} of {table.files[0]} may be an id, which would "
            "give labels away, or a measurement. List it in data.args.ignore, or list all the "
            "columns to use in data.args.features"
        )
    if verdict == "id":
        log.warning("Column %r is left out as an id. To use it, list data.args.features.", spelt)
    return verdict == "id"


def _verdict(
    table: Table, name: str, label: str, strong: bool
) -> Literal["id", "measurement", "unclear"]:
    cells = table.cells[name].iloc[: table.training_rows]
    named = strong or bool(_COUNTER.fullmatch(name))
    if not named and not _may_count(table, name):
        return "measurement"
    values = table.parsed(name).iloc[: table.training_rows]
    if (values.dropna() % 1 != 0).any():
        return "measurement"
    is_text = values.isna().mean() > 0.5
    counts = not is_text and _counts_rows(values)
    if not named:
        counts = counts or _mostly_counts(values)
        sorts = counts and _sorts_labels(table, values, label, trends=False)
        return "unclear" if sorts or _follows_sorted_file(table, values, label) else "measurement"
    distinct = cells.groupby(level=0).nunique().sum()
    if distinct == len(cells):
        return "id" if strong or counts or is_text else _doubt(table, values, label)
    if _UNNAMED.fullmatch(name) and name == table.cells.columns[0]:
        return "id"  # the index of frames that pandas joined
    if is_text or distinct < _ENOUGH_VALUES:
        return "measurement"
    suits = _in_order(values) or distinct >= _NEARLY_ALL * len(cells)
    if strong and suits and distinct >= _ENOUGH_ROWS:
        return "unclear"
    has_one_label = not is_shaped(first_cell(table, label))
    return _doubt(table, values, label) if has_one_label and (strong or suits) else "measurement"


def _may_count(table: Table, name: str) -> bool:
    """Returns whether a few rows could be an id's. Most columns are ruled out here."""
    if table.training_rows < _ENOUGH_ROWS:
        return False
    spread = np.linspace(0, table.training_rows - 1, _ENOUGH_ROWS).astype(int)
    values = replace(table, cells=table.cells[name].iloc[spread].to_frame()).parsed(name).dropna()
    repeats = len(values) - len({*zip(values.index.get_level_values(0), values, strict=True)})
    return not (values % 1).any() and (repeats < 2 or (values.nunique() > 2 and _in_order(values)))


def _in_order(values: "pd.Series[float]") -> bool:
    """Returns whether the values rise through each file, or fall."""
    files, numbers = values.index.codes[0], values.to_numpy()
    steps = np.diff(numbers)[np.diff(files) == 0]
    return not ((steps > 0).any() and (steps < 0).any())


def _mostly_counts(values: "pd.Series[float]") -> bool:
    """Returns whether the values count the rows, but for a few repeats and jumps."""
    steps = np.diff(np.unique(values.dropna()))
    return bool(len(steps) and (steps == steps.min()).sum() >= _NEARLY_ALL * (len(values) - 1))


def _follows_sorted_file(table: Table, values: "pd.Series[float]", label: str) -> bool:
    """Returns whether the values rise through files that are sorted by label.

    Labels that only change slowly, as the weather does beside the year, aren't sorted.
    """
    if values.nunique() < _ENOUGH_VALUES or is_shaped(first_cell(table, label)):
        return False
    if not _in_order(values):
        return False
    ranks = pd.Series(_label_ranks(table, label), values.index)
    by_file = ranks.groupby(level=0)
    changes, kinds = by_file.diff().fillna(0).ne(0).sum(), (by_file.nunique() - 1).sum()
    grouped = _in_order(ranks) if ranks.nunique() > len(ranks) / 4 else changes <= 2 * kinds
    return bool(grouped and changes and _sorts_labels(table, values, label))


def _label_ranks(table: Table, label: str) -> Indices:
    numbers = table.parsed(label)
    labels = numbers if numbers.notna().all() else table.cells[label].astype(str)
    return np.asarray(pd.factorize(labels[: table.training_rows], sort=True)[0])


def _doubt(
    table: Table, values: "pd.Series[float]", label: str
) -> Literal["measurement", "unclear"]:
    """Judges whole numbers under a name such as `index` or `lipid`."""
    many = len(values) >= _ENOUGH_ROWS
    return "unclear" if many and _sorts_labels(table, values, label) else "measurement"


def _counts_rows(values: "pd.Series[float]") -> bool:
    """Returns whether each file's values are distinct, and leave few gaps or only equal ones."""

    def counts(numbers: "pd.Series[float]") -> bool:
        steps = np.diff(np.sort(numbers.dropna()))
        return not len(steps) or bool(steps.min() > 0 and steps.mean() < 2 * steps.min())

    in_each = all(counts(numbers) for _, numbers in values.groupby(level=0))
    return in_each or counts(values)


def _sorts_labels(
    table: Table, values: "pd.Series[float]", label: str, trends: bool = True
) -> bool:
    """Returns whether rows that are neighbours by these values have far closer labels than most.

    Without `trends`, a quantity must be in order, and not only grow on the whole, as with the year.
    """
    if is_shaped(first_cell(table, label)):
        return True  # it can't be ruled out
    files = pd.factorize(values.index.get_level_values(0))[0]
    ties = np.random.default_rng(0).permutation(len(values))  # the file's order mustn't count
    order = np.argsort(values) if values.is_unique else np.lexsort((ties, values, files))
    ranks = _label_ranks(table, label)[order]
    shares = np.bincount(ranks) / len(ranks)
    if len(shares) > len(ranks) / 4:  # a quantity
        steps = np.diff(ranks)
        in_order = max((steps >= 0).mean(), (steps <= 0).mean()) >= _NEARLY_ALL
        return bool(np.abs(steps).mean() < len(shares) / 6 and (trends or in_order))
    return bool((np.diff(ranks) != 0).mean() < (1 - shares @ shares) / 2)
