"""A paper's table as Markdown."""

from auxfed.reports.layout import Layout
from auxfed.reports.naming import on_one_line
from auxfed.reports.table import Strong, Subheading

_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "\\`*_[]{}#|"}
    # Only CommonMark lets a backslash escape these.
    | {character: f"&#{ord(character)};" for character in "$~^"}
    | {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
)


def markdown(layout: Layout) -> str:
    table = layout.table()
    rows = [[*map(_cell, row)] for row in [table.header, *table.rows]]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    on_left = {0, len(widths) - 1} if layout.ends_in_text else {0}
    rules = [
        ":".ljust(width, "-") if index in on_left else ":".rjust(width, "-")
        for index, width in enumerate(widths)
    ]
    lines = []
    for row in [rows[0], rules, *rows[1:]]:
        cells = (
            cell.ljust(width) if index in on_left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([_cell(layout.caption), "", *lines, "", _cell(layout.note), ""])


def _cell(text: str) -> str:
    escaped = on_one_line(text).strip().translate(_ESCAPES)
    mark = "**" if isinstance(text, Strong) else "*" if isinstance(text, Subheading) else ""
    return f"{mark}{escaped}{mark}"
