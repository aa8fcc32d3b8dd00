"""A table that is shown rounded, and exported in full."""

import csv
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_PAGE, _WRAPPED, _GAP = 128, 30, 3
"""In characters: the page's width, that at which a cell wraps, and the space between two."""


class Strong(str):
    """A cell that is shown in bold."""


class Subheading(str):
    """A first cell that is the title of the rows below it."""


@dataclass(frozen=True)
class Estimate:
    mean: float
    spread: float = math.nan
    percent: bool = False

    @classmethod
    def of(cls, values: Any, percent: bool = False) -> "Estimate":
        """Returns the mean and the standard deviation of one value for each seed."""
        mean = float(np.mean(values)) if len(values) else math.nan
        if len(values) < 2:
            return cls(mean, percent=percent)
        # Equal values would have the rounding of their mean as a deviation.
        return cls(mean, float(np.std(values, ddof=1)) if np.ptp(values) else 0.0, percent)

    def __str__(self) -> str:
        if math.isnan(self.mean):
            return "–"
        spread = f" ± {self._number(self.spread, 2)}" if self.spread > 0 else ""
        return self._number(self.mean, 4) + spread + ("%" if self.percent else "")

    def _number(self, value: float, digits: int) -> str:
        if self.percent:
            return f"{100 * value:.2f}"
        return f"{value:,.0f}" if 10**digits / 10 <= value < 1e12 else f"{value:.{digits}g}"


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    spread: str = "sd"
    """What the estimates' spreads are."""

    def columns(self, kept: Sequence[int]) -> "Table":
        header, *rows = ([row[index] for index in kept] for row in [self.header, *self.rows])
        return Table(header, rows, self.spread)

    def blocks(self) -> list["Table"]:
        """Splits it into tables that each fit the page, and each start with its first column."""
        headings = [max(heading.split() or [""], key=len) for heading in self.header]  # they wrap
        cells = zip(headings, *self.shown(), strict=True)
        widths = [min(_WRAPPED, max(map(len, column))) + _GAP for column in cells]
        blocks, room = [[0]], _PAGE - widths[0]
        for index, width in enumerate(widths[1:], 1):
            if width > room:
                blocks, room = [*blocks, [0]], _PAGE - widths[0]
            blocks[-1].append(index)
            room -= width
        return [self.columns(block) for block in blocks]

    def shown(self) -> list[list[str]]:
        return [[*map(_shown, row)] for row in self.rows]

    def csv(self) -> str:
        """Returns the table as CSV, in which a column of estimates becomes two."""
        header: list[str] = []
        for name, cell in zip(self.header, self.rows[0] if self.rows else self.header, strict=True):
            header += [name, f"{name} {self.spread}"] if isinstance(cell, Estimate) else [name]
        with io.StringIO() as text:
            for row in [header, *self.rows]:
                cells = ([c.mean, c.spread] if isinstance(c, Estimate) else [c] for c in row)
                csv.writer(text).writerow(_inert(value) for cell in cells for value in cell)
            return "\N{BYTE ORDER MARK}" + text.getvalue()  # or Excel won't read it as UTF-8


def _shown(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    return str(Estimate(cell) if isinstance(cell, float) else cell)


def _inert(value: Any) -> Any:
    """Quotes text that starts like a formula, which a spreadsheet would run."""
    if isinstance(value, str) and value.lstrip()[:1] in ("=", "+", "-", "@"):
        return f"'{value}"
    return "" if isinstance(value, float) and math.isnan(value) else value
