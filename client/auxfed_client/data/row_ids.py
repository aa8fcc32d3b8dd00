"""Columns that identify rows. As a feature, a row number gives away the label of a sorted file."""

import logging
import re
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from auxfed_client.data.features import first_cell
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
    if not named and not _may_count(replace(table, cells=cells[:_ENOUGH_ROWS].to_frame()), name):
        return "measurement"
    values = table.parsed(name).iloc[: table.training_rows]
    if (values.dropna() % 1 != 0).any():
        return "measurement"
    is_text = values.isna().mean() > 0.5
    counts = not is_text and _counts_rows(values)
    if not named:
        return "unclear" if counts and _sorts_labels(table, values, label) else "measurement"
    distinct = cells.groupby(level=0).nunique().sum()
    if distinct == len(cells):
        return "id" if strong or counts or is_text else _doubt(table, values, label)
    if _UNNAMED.fullmatch(name) and name == table.cells.columns[0]:
        return "id"  # the index of frames that pandas joined
    if is_text or not strong or distinct < _ENOUGH_ROWS:
        return "measurement"
    in_order = values.groupby(level=0).is_monotonic_increasing.all()
    return "unclear" if in_order or distinct >= _NEARLY_ALL * len(cells) else "measurement"


def _may_count(head: Table, name: str) -> bool:
    """Returns whether the first rows could be a row number's. Most columns are ruled out here."""
    values = head.parsed(name).dropna()
    distinct = len({*zip(values.index.get_level_values(0), values, strict=True)})
    return len(head.cells) == _ENOUGH_ROWS and distinct == len(values) and not (values % 1).any()


def _doubt(
    table: Table, values: "pd.Series[float]", label: str
) -> Literal["measurement", "unclear"]:
    """Judges distinct whole numbers under a name such as `index` or `lipid`."""
    many = len(values) >= _ENOUGH_ROWS
    return "unclear" if many and _sorts_labels(table, values, label) else "measurement"


def _counts_rows(values: "pd.Series[float]") -> bool:
    """Returns whether each file's values are distinct, and leave few gaps or only equal ones."""

    def counts(numbers: "pd.Series[float]") -> bool:
        steps = np.diff(np.sort(numbers.dropna()))
        return not len(steps) or bool(steps.min() > 0 and steps.mean() < 2 * steps.min())

    in_each = all(counts(numbers) for _, numbers in values.groupby(level=0))
    return in_each or counts(values)


def _sorts_labels(table: Table, values: "pd.Series[float]", label: str) -> bool:
    """Returns whether rows that are neighbours by these values have far closer labels than most."""
    if is_shaped(first_cell(table, label)):
        return True  # it can't be ruled out
    numbers = table.parsed(label)
    labels = (numbers if numbers.notna().all() else table.cells[label].astype(str))[: len(values)]
    ranks = pd.factorize(labels, sort=True)[0]
    files = pd.factorize(values.index.get_level_values(0))[0]
    ranks = ranks[np.argsort(values) if values.is_unique else np.lexsort((values, files))]
    shares = np.bincount(ranks) / len(ranks)
    if len(shares) > len(ranks) / 4:  # a quantity
        return bool(np.abs(np.diff(ranks)).mean() < len(shares) / 6)
    return bool((np.diff(ranks) != 0).mean() < (1 - shares @ shares) / 2)
