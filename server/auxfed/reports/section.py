"""One part of a page."""

from dataclasses import dataclass

from auxfed.reports.table import Table


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    figure: str | None = None
    table: Table | None = None
    folded: bool = False
    """Whether the table is long, and is only shown on request."""
    data: Table | None = None
    """The numbers behind the figure or the table, for export."""
