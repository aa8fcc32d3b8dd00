"""Finding the table in a CSV file as people save it, and reading its cells as text."""

import csv
import io
import re
import statistics
from collections import Counter
from itertools import islice
from pathlib import Path

import pandas as pd

from auxfed_client.data.files import contents
from auxfed_common.errors import InputError, reading

_SEPARATORS = ";\t|,"  # a tie goes to the earlier
_LOOK_AT = 60
_NUMBER = re.compile(r"[-+−]?[\d.,]+([eE][-+]?\d+)?|\?")


def read_cells(
    path: Path, separator: str | None, encoding: str | None, headless: bool
) -> tuple[pd.DataFrame, str]:
    """Returns the cells, stripped and without empty rows, and their separator.

    The index has the file's row numbers. If the table is `headless`, its first row may have gaps.
    """
    with reading(f"{path} (as {f'{encoding}; see data.args.encoding' if encoding else 'UTF-8'})"):
        text = io.TextIOWrapper(io.BytesIO(contents(path)), encoding or "utf-8-sig").read()
    with reading(path):
        lines = [*islice(re.finditer(r".*\n|.+", text), 20 * _LOOK_AT)]
        heads = {
            mark: _head([line[0] for line in lines], mark)
            for mark in f"{_SEPARATORS} {separator or ''}"
        }
        chosen = max(separator or _SEPARATORS, key=lambda mark: _regularity(heads[mark]))
        if not separator and _regularity(heads[" "]) > 2 * _regularity(heads[chosen]):
            chosen = " "
        first = _first_row(path, heads[chosen], headless)
        cells = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=r"\s+" if chosen == " " else chosen,
            header=None,
            skiprows=first,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells.index += first + 1
    return cells.loc[(cells != "").any(axis=1)], chosen


def _head(lines: list[str], separator: str) -> list[list[str]]:
    if spaced := separator == " ":
        lines = [line.strip() for line in lines]
    return list(islice(csv.reader(lines, delimiter=separator, skipinitialspace=spaced), _LOOK_AT))


def _regularity(rows: list[list[str]]) -> int:
    """Counts the rows of the usual width. Decimal commas don't split the header, so they lose."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _first_row(path: Path, rows: list[list[str]], headless: bool) -> int:
    """Finds where the table starts. Titles and notes above a table fill few of its columns."""
    filled = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    if max(map(len, filled), default=0) < 2:
        raise InputError(f"{path}: no table of two or more columns was found")
    usual = statistics.mode(len(cells) for cells in filled if len(cells) > 1)
    width = statistics.mode(len(r) for r, cells in zip(rows, filled, strict=True) if len(cells) > 1)

    def starts(row: list[str], cells: list[str]) -> bool:
        has_values = headless and (len(cells) > 1 or any(map(_NUMBER.fullmatch, cells)))
        is_enough = has_values or len(cells) > max(1, usual / 2)
        return len(cells) >= usual or (len(row) >= width and is_enough)

    return next(n for n, each in enumerate(zip(rows, filled, strict=True)) if starts(*each))
