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
    path: Path, separator: str | None, encoding: str | None, headless: bool, row_names: bool = True
) -> tuple[pd.DataFrame, str]:
    """Returns the cells, stripped and without empty rows, and their separator.

    The index has the file's row numbers. If the table is `headless`, its first row may have gaps.
    With `row_names`, a header that is one cell short has none for the first column, as R writes it.
    """
    with reading(f"{path} (as {f'{encoding}; see data.args.encoding' if encoding else 'UTF-8'})"):
        text = io.TextIOWrapper(io.BytesIO(contents(path)), encoding or "utf-8-sig").read()
    with reading(path):
        lines = [line[0] for line in islice(re.finditer(r".*\n|.+", text), 20 * _LOOK_AT)]
        heads = {mark: _head(lines, mark) for mark in separator or _SEPARATORS}
        chosen = max(heads, key=lambda mark: _regularity(heads[mark]))
        if not separator and (least := 2 * _regularity(heads[chosen])) < min(len(lines), _LOOK_AT):
            heads[" "] = _head(lines, " ")
            chosen = " " if _regularity(heads[" "]) > least else chosen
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
    cells = cells.loc[(cells != "").any(axis=1)]
    for row in cells.index[cells.iloc[:, -1] == ""][:1] if chosen == " " else ():
        raise InputError(f"{path}: row {row} is short, and spaces don't show which cell it lacks")
    above = [cell.strip() for cell in heads[chosen][first - 1]] if first else []
    if row_names and not headless and _is_short_header(above, cells):
        header = pd.DataFrame([["", *above]], [first], cells.columns, dtype=str)
        cells = pd.concat([header, cells])
    return cells, chosen


def _is_short_header(above: list[str], cells: pd.DataFrame) -> bool:
    """Returns whether the line above a table names all its columns but the first."""
    if len(above) != cells.shape[1] - 1 or not all(above) or any(map(_NUMBER.fullmatch, above)):
        return False
    has_numbers = any(map(_NUMBER.fullmatch, cells.iloc[0]))  # and so is no header itself
    return has_numbers and cells.iloc[0, 0] != "" and cells[0].is_unique


def _head(lines: list[str], separator: str) -> list[list[str]]:
    if spaced := separator == " ":
        lines = [line.strip() for line in lines]
    try:
        return [*islice(csv.reader(lines, delimiter=separator, skipinitialspace=spaced), _LOOK_AT)]
    except csv.Error:  # by the wrong separator, a wide row is one cell that is too long
        return []


def _regularity(rows: list[list[str]]) -> int:
    """Counts the rows of the usual width. Decimal commas don't split the header, so they lose."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _first_row(path: Path, rows: list[list[str]], headless: bool) -> int:
    """Finds where the table starts. Titles and notes above a table fill few of its columns."""
    filled = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    if max(map(len, filled), default=0) < 2:
        raise InputError(f"{path}: no table of two or more columns was found")
    commonest = statistics.multimode(len(cells) for cells in filled if len(cells) > 1)
    usual = max(commonest) if headless else commonest[0]
    width = statistics.mode(len(r) for r, cells in zip(rows, filled, strict=True) if len(cells) > 1)

    full = [row for row, cells in zip(rows, filled, strict=True) if len(cells) >= usual]
    numeric = {n for row in full for n, cell in enumerate(row) if _NUMBER.fullmatch(cell.strip())}

    def starts(row: list[str], cells: list[str]) -> bool:
        if len(cells) >= usual or (len(row) >= width and len(cells) > max(1, usual / 2)):
            return True
        # Without a header, a row with gaps has its numbers and its words where the others do.
        kinds = {n: bool(_NUMBER.fullmatch(c.strip())) for n, c in enumerate(row) if c.strip()}
        fits = all(is_number == (n in numeric) for n, is_number in kinds.items())
        return headless and fits and (len(cells) > 1 or (len(row) >= width and any(kinds.values())))

    return next(n for n, each in enumerate(zip(rows, filled, strict=True)) if starts(*each))
