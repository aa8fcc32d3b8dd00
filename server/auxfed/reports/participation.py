"""The report's section on who took part: how evenly the updates came, and how late."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from matplotlib.ticker import PercentFormatter

from auxfed.network.trace import Numbers
from auxfed.reports import figures
from auxfed.reports.runs import Group, Run
from auxfed.reports.section import Section
from auxfed.reports.table import Estimate, Table

_SHARES = np.linspace(0, 1, 201)


def participation_sections(groups: Sequence[Group]) -> Iterator[Section]:
    """Yields the section, unless every client was in every round of every run."""
    runs = [run for group in groups for run in group.runs]
    if not all(run.updates and run.population > 0 for run in runs):
        return
    if all(run.updates.total() == run.rounds * run.population for run in runs) and not any(
        "staleness" in run.columns for run in runs
    ):
        return
    note = "Whose updates were used. On the dotted line, every client has given as many."
    yield Section("Who took part", note, _figure(groups), _table(groups))


def _given(run: Run, shares: Numbers | float) -> Numbers:
    """Returns the share of the updates that these shares of the clients gave, the busiest first."""
    totals = np.cumsum([0, *sorted(run.updates.values(), reverse=True)])
    clients = np.arange(len(totals)) / run.population
    return np.asarray(np.interp(shares, clients, totals / totals[-1]))


def _table(groups: Sequence[Group]) -> Table:
    def column(run: Run, name: str) -> Numbers:
        return run.columns.get(name, np.full(1, math.nan))

    def unused(run: Run) -> float:
        count = np.nansum(run.columns["unused"]) if "unused" in run.columns else math.nan
        return float(count / (count + run.updates.total()))

    measures: dict[str, tuple[Callable[[Run], float], bool]] = {
        "clients that took part": (lambda run: len(run.updates) / run.population, True),
        "updates from the busiest tenth": (lambda run: float(_given(run, 0.1)), True),
        "updates unused": (unused, True),
        "mean staleness": (lambda run: column(run, "staleness").mean(), False),
        "most staleness": (lambda run: column(run, "most_staleness").max(), False),
        "loss queries": (lambda run: column(run, "loss_queries").sum(), False),
    }
    found = {
        name: [Estimate.of([*map(measure, group.runs)], percent) for group in groups]
        for name, (measure, percent) in measures.items()
    }
    found = {name: cells for name, cells in found.items() if any(c.mean == c.mean for c in cells)}
    return Table(
        ["", *found], [*zip((group.name for group in groups), *found.values(), strict=True)]
    )


def _figure(groups: Sequence[Group]) -> str:
    with figures.styled():
        figure = figures.with_legend(groups, 2.7)
        panel = figure.subplots()
        panel.plot([0, 1], [0, 1], color="#777777", linestyle=":", linewidth=1)
        for index, group in enumerate(groups):
            given = np.mean([_given(run, _SHARES) for run in group.runs], axis=0)
            panel.plot(_SHARES, given, **figures.pen(index))
        panel.set(xlabel="clients, from the busiest", ylabel="updates", xlim=(0, 1), ylim=(0, 1.02))
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        panel.grid()
        return figures.svg(figure)
