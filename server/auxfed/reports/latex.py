"""A paper's table as a LaTeX float, which needs only booktabs and fits the page."""

import re
from collections.abc import Iterator, Sequence

from auxfed.reports.latex_text import escaped
from auxfed.reports.layout import Layout
from auxfed.reports.naming import pieces
from auxfed.reports.table import Strong

_COLUMN, _PAGE = 228.0, 344.0
"""In points: the narrowest column of two, and the narrowest text of one, in LaTeX's articles."""
_GAP, _INDENT = 8.0, 6.0
_NAMES, _WORDS = 84.0, 60.0
"""The widths down to which names and settings, and any other words, may be wrapped."""
_NARROW, _WIDE = " .,:;'!|()[]fijlrtI-", "mwMW%&#@=+±−<>"


def latex(layout: Layout, name: str) -> str:
    """Returns the float, labelled `tab:name`. One too wide for a column spans both."""
    parts = _parts(layout)
    widths = [_fitted(layout, columns, _COLUMN) for columns in parts]
    is_wide = len(parts) > 1 or _total(widths[0]) > _COLUMN
    if is_wide:
        widths = [_fitted(layout, columns, _PAGE) for columns in parts]
    kind = "table*" if is_wide else "table"
    lines = [
        r"% This needs \usepackage{booktabs}.",
        rf"\begin{{{kind}}}[tp]",
        r"\centering",
        rf"\caption{{{escaped(layout.caption)}}}",
        rf"\label{{tab:{re.sub('[^A-Za-z0-9]+', '-', name)}}}",
        rf"\footnotesize\setlength{{\tabcolsep}}{{{_GAP / 2:g}pt}}\smallskip",
    ]
    for columns, own in zip(parts, widths, strict=True):
        lines += [*_tabular(layout, columns, own), r"\par\medskip"]
    lines += [rf"\parbox{{\linewidth}}{{{escaped(layout.note)}}}", rf"\end{{{kind}}}", ""]
    return "\n".join(lines)


def _width(text: str) -> float:
    """Estimates, from above, a text's width in points at the table's size."""
    plain = sum(
        3.0 if c in _NARROW else 7.6 if c in _WIDE else 6.5 if c.isupper() else 4.4 for c in text
    )
    plain += 36 * sum(ord(c) > 0x17F and "U+" in escaped(c) for c in text)
    return plain * 1.15 if isinstance(text, Strong) else plain


def _cells(layout: Layout, column: int) -> list[str]:
    return [layout.header[column], *(row[column] for b in layout.blocks for row in b.rows)]


def _is_estimate(text: str) -> bool:
    return bool(re.fullmatch(r"[\d.e+−]+( ± [\d.e+−]+)?( \(\d+\))?", text))


def _least(layout: Layout, column: int) -> float:
    """Returns the width that a column needs once its words are wrapped. Numbers never are."""
    is_text = column == 0 or (layout.ends_in_text and column == len(layout.header) - 1)
    words = _NAMES if is_text else _WORDS
    cells = _cells(layout, column)
    return max(_width(c) if _is_estimate(c) else min(_width(c), words) for c in cells)


def _total(widths: Sequence[float]) -> float:
    return sum(widths) + _GAP * (len(widths) - 1)


def _parts(layout: Layout) -> list[list[int]]:
    """Deals the columns evenly to as few tables as fit the page. Each has the first column."""
    others = range(1, len(layout.header))
    for size in sorted({-(-len(others) // count) for count in others}, reverse=True):
        parts = [[0, *others[start : start + size]] for start in range(0, len(others), size)]
        if all(_total([_least(layout, column) for column in part]) <= _PAGE for part in parts):
            break
    return parts


def _fitted(layout: Layout, columns: Sequence[int], room: float) -> list[float]:
    """Returns the columns' widths. What room there is goes to those that would wrap."""
    least = [_least(layout, column) for column in columns]
    most = [max(map(_width, _cells(layout, column))) for column in columns]
    wanted = sum(most) - sum(least)
    share = min(1, max(0, room - 1 - _total(least)) / wanted) if wanted else 0
    return [low + share * (high - low) for low, high in zip(least, most, strict=True)]


def _tabular(layout: Layout, columns: Sequence[int], widths: Sequence[float]) -> Iterator[str]:
    last = len(layout.header) - 1
    on_left = [column == 0 or (layout.ends_in_text and column == last) for column in columns]

    def line(row: Sequence[str], edge: str) -> str:
        each = zip(columns, widths, on_left, strict=True)
        return " & ".join(_cell(row[c], width, left, edge) for c, width, left in each) + r" \\"

    yield rf"\begin{{tabular}}{{@{{}}{''.join('l' if left else 'c' for left in on_left)}@{{}}}}"
    yield r"\toprule"
    yield line(layout.header, "b")
    for title, rows in layout.blocks:
        yield r"\midrule"
        if title:
            text = _cell(title, _total(widths), on_left=True, edge="t")
            yield rf"\multicolumn{{{len(columns)}}}{{@{{}}l@{{}}}}{{\itshape {text}}} \\"
        yield from (line(row, "t") for row in rows)
    yield r"\bottomrule"
    yield r"\end{tabular}"


def _cell(text: str, width: float, on_left: bool, edge: str) -> str:
    if isinstance(text, Strong):
        return rf"\textbf{{\boldmath {escaped(text)}}}"
    if _width(text) <= width + 0.01:
        plain = escaped(text)
        return f"{{}}{plain}" if plain.lstrip().startswith("(") else plain  # not a rule's trim
    shape = rf"\raggedright\hangindent={_INDENT:g}pt" if on_left else r"\centering"
    wrapped = " ".join(_breakable(word, width - _INDENT) for word in text.split())
    return rf"\parbox[{edge}]{{{width:.0f}pt}}{{{shape}\strut {wrapped}\strut}}"


def _breakable(word: str, width: float) -> str:
    """Lets a word that is wider than its column break after a mark, or failing that anywhere."""
    parts = []
    for piece in pieces(word) if _width(word) > width else [word]:
        parts += [*piece] if _width(piece) > width else [piece]
    return r"\allowbreak{}".join(map(escaped, parts))
