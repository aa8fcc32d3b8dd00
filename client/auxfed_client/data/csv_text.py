"""Finding the table in a CSV file as people save it, and reading its cells as text."""

import csv
import io
import statistics
from collections import Counter
from itertools import islice
from pathlib import Path

import pandas as pd

from auxfed_common.errors import InputError, reading

_SEPARATORS = ";\t|,"  # a tie goes to the earlier
_LOOK_AT = 60


def read_cells(
    path: Path, separator: str | None, header: bool, encoding: str | None
) -> pd.DataFrame:
    """Reads the cells, stripped, with the file's row numbers as the index and no empty rows."""
    with reading(f"{path} (as {f'{encoding}; see data.args.encoding' if encoding else 'UTF-8'})"):
        text = path.read_text(encoding=encoding or "utf-8-sig")
    with reading(path):
        heads = {mark: _head(text, mark) for mark in separator or _SEPARATORS}
        separator = max(heads, key=lambda mark: _regularity(heads[mark]))
        first = _first_row(path, heads[separator])
        cells = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            header=None,
            skiprows=first,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells.index += first + 1
    cells = cells.loc[(cells != "").any(axis=1), (cells != "").any(axis=0)]
    if not header:
        return cells.set_axis([str(n + 1) for n in range(cells.shape[1])], axis=1)
    return cells.iloc[1:].set_axis(list(cells.iloc[0]), axis=1)


def _head(text: str, separator: str) -> list[list[str]]:
    return list(islice(csv.reader(io.StringIO(text), delimiter=separator), _LOOK_AT))


def _regularity(rows: list[list[str]]) -> int:
    """Counts the rows of the usual width. Decimal commas don't split the header, so they lose."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _first_row(path: Path, rows: list[list[str]]) -> int:
    """Finds where the table starts. Titles and notes above a table fill few of its columns."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if max(filled, default=0) < 2:
        raise InputError(f"{path}: no table of two or more columns was found")
    usual = statistics.mode(count for count in filled if count > 1)
    width = statistics.mode(len(row) for row, n in zip(rows, filled, strict=True) if n > 1)
    return next(
        number
        for number, (row, count) in enumerate(zip(rows, filled, strict=True))
        if count >= usual or (len(row) >= width and count > max(1, usual / 2))
    )
