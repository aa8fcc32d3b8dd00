"""A paper's figure: one column wide, legible in grey, and the same bytes from the same runs."""

import io
import logging
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from auxfed.reports import figures
from auxfed.reports.comparison import UNNAMED, setbacks
from auxfed.reports.naming import on_one_line, pieces
from auxfed.reports.runs import Group, in_title, is_share, rises
from auxfed.reports.study import Study
from auxfed.reports.tables import UNITS
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")

AXES = {
    "rounds": ("round",),
    "bytes": ("bytes",),
    "seconds": ("simulated_seconds", "seconds"),
    "tokens": ("tokens",),
    "epsilon": ("epsilon",),
}
"""The records that each x axis may show. A panel takes the first that all its runs have."""
_TITLES = {
    "round": "Rounds",
    "bytes": "Traffic (MB)",
    "simulated_seconds": "Simulated time (s)",
    "seconds": "Wall time (s)",
    "tokens": "Tokens (millions)",
    "epsilon": "Privacy spent, ε",
}
_WIDTH, _PANEL, _SMALL_PANEL, _LINE = 3.15, 1.75, 1.45, 0.135
"""In inches."""
_MOST_STACKED, _LETTERS = 3, 46
"""More panels than the first go two in a row. The second is how many letters fit the width."""
_DASHES = ["-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (2, 2))]
_MARKERS, _MARKS = "os^DvPX<>*h", 5
_STYLE = {
    **dict.fromkeys(("font.size", "xtick.labelsize", "ytick.labelsize", "legend.fontsize"), 7.5),
    **dict.fromkeys(("axes.labelsize", "axes.titlesize"), 8),
    **dict.fromkeys(("axes.linewidth", "xtick.major.width", "ytick.major.width"), 0.6),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 2.5),
    **dict.fromkeys(("xtick.major.pad", "ytick.major.pad", "axes.labelpad"), 2),
    "axes.titlepad": 3,
    "axes.formatter.useoffset": False,
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.6,
    "lines.markeredgewidth": 0.7,
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "savefig.dpi": 300,
}
_METADATA: dict[str, Any] = {
    "pdf": {"CreationDate": None, "Creator": None, "Producer": None},
    "png": {"Software": None},
    "svg": {"Date": None, "Creator": None},
}
FORMATS = tuple(_METADATA)


def check_axis(groups: Sequence[Group], x: str) -> None:
    """Refuses an x axis that none of the runs has."""
    known = [name for name, costs in AXES.items() if any(g.has(costs[-1]) for g in groups)]
    if x not in known:
        raise InputError(f"`x`: these runs have no {x}. They have {', '.join(known)}")


def figure(
    study: Study, metrics: Sequence[str], x: str, target: float | None, format: str
) -> bytes:
    """Draws a panel for each metric in each scenario. `target` is a line in the first metric's."""
    groups, scenarios = study.compared(), study.scenarios()
    places = [(scenario, metric) for scenario in scenarios for metric in metrics]
    columns = 1 if len(places) <= _MOST_STACKED else 2
    pens = {name: _pen(index) for index, name in enumerate(dict.fromkeys(g.name for g in groups))}
    styles: Any = ["default", figures.STYLE, _STYLE]
    with matplotlib.style.context(styles), warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        drawn = Figure(layout="constrained")
        engine: Any = drawn.get_layout_engine()
        engine.set(w_pad=0.03, h_pad=0.03)
        rows, lines = math.ceil(len(places) / columns), _legend(drawn, pens)
        for number, (scenario, metric) in enumerate(places, 1):
            panel = drawn.add_subplot(rows, columns, number)
            own = [group for group in groups if group.scenario == scenario]
            remarks = _draw(panel, own, pens, metric, x)
            if target is not None and metric == metrics[0]:
                panel.axhline(target, color="#555555", linewidth=0.6)
            title = (scenario or UNNAMED) if study.has_scenarios else ""
            lines += _write_around(panel, title, remarks, _LETTERS // columns) / columns
        height = rows * (_PANEL if columns == 1 else _SMALL_PANEL) + lines * _LINE
        drawn.set_size_inches(_WIDTH, height)
        with io.BytesIO() as file:
            drawn.savefig(file, format=format, metadata=_METADATA[format])
            content = file.getvalue()
    if format != "svg" and any("missing from" in str(each.message) for each in given):
        log.warning("The figure's font lacks some letters of a name. An .svg uses the viewer's.")
    return content


def _pen(index: int) -> dict[str, Any]:
    """Returns a style that differs from its neighbours' in colour, dashes and marker."""
    colour = figures.pen(index)["color"]
    return {
        "color": colour,
        "linestyle": _DASHES[index % len(_DASHES)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "markerfacecolor": "white" if index % 2 else colour,
    }


def _wrapped(text: str, letters: int) -> str:
    """Breaks lines between words, or else after a mark within a word, or else anywhere."""
    lines = [""]
    for word in on_one_line(text).split():
        parts = pieces(word) if len(word) > letters else [word]
        lines[-1] += " " if lines[-1] else ""
        for part in (part for each in parts for part in textwrap.wrap(each, letters)):
            if len(lines[-1]) + len(part) > letters:
                lines.append("")
            lines[-1] += part
    return "\n".join(line.rstrip() for line in lines)


def _legend(drawn: Figure, pens: dict[str, dict[str, Any]]) -> float:
    """Puts a legend above the panels, in as many columns as fit. Returns its number of lines."""
    names = [_wrapped(name, _LETTERS - 8) for name in pens]
    handles = [Line2D([], [], **pen) for pen in pens.values()]
    drawn.set_figwidth(_WIDTH)
    for columns in range(min(len(names), 4), 0, -1):
        spacing: Any = {"handlelength": 3, "columnspacing": 1, "handletextpad": 0.4}
        spacing |= {"borderpad": 0, "borderaxespad": 0.3, "labelspacing": 0.3}
        legend = figures.legend(drawn, handles, names, ncols=columns, **spacing)
        box = legend.get_window_extent()
        if box.width / drawn.dpi <= _WIDTH - 0.05 or columns == 1:
            break
        legend.remove()
    return float(box.height / drawn.dpi / _LINE)


def _write_around(panel: Axes, title: str, remarks: Sequence[str], letters: int) -> float:
    """Puts a title above a panel and remarks below it. Returns their number of lines."""
    above = _wrapped(title, letters * 7 // 8 - 2)
    below = "\n".join(_wrapped(remark, letters - 4) for remark in remarks)
    panel.set_title(above)
    panel.set_ylabel(_wrapped(panel.get_ylabel(), 24 if letters == _LETTERS else 18))
    if below:
        place: Any = {"xycoords": panel.xaxis.label, "textcoords": "offset points"}
        panel.annotate(below, (0.5, 0), (0, -2), ha="center", va="top", style="italic", **place)
    return len(above.splitlines()) + len(below.splitlines())


def _draw(
    panel: Axes, groups: Sequence[Group], pens: dict[str, dict[str, Any]], metric: str, x: str
) -> list[str]:
    """Draws each group's mean, in a band from its lowest seed to its highest.

    A curve ends with its shortest seed. Returns a remark on each that is cut short or missing.
    """
    begun = [group for group in groups if group.has("round")]
    cost = next((c for c in AXES[x] if all(group.has(c) for group in begun)), AXES[x][-1])
    curves = {g.name: g.curve(cost, metric) for g in begun if g.has(cost) and g.has(metric)}
    curves = {name: curve for name, curve in curves.items() if len(curve[0])}
    remarks = {group.name: setbacks(group) for group in groups}
    whole = [curve for name, curve in curves.items() if not remarks[name]] or curves.values()
    figures.frame(panel, [seed for _, seeds in whole for seed in seeds], rises(groups, metric))
    for index, (name, (spent, seeds)) in enumerate(curves.items()):
        spent, seeds = figures.thinned(spent) / UNITS.get(cost, 1), figures.thinned(seeds)
        # Each curve has its markers at other places, so that they show where curves coincide.
        steps = (np.arange(_MARKS) + (index + 0.5) / len(curves)) / _MARKS
        marked = np.unique((steps * len(spent)).astype(int)).tolist()
        panel.plot(spent, seeds.mean(0), markevery=marked, **pens[name])
        if len(seeds) > 1:
            band: Any = {"color": pens[name]["color"], "alpha": 0.13, "linewidth": 0}
            panel.fill_between(spent, seeds.min(0), seeds.max(0), **band)
    figures.mark_phases(panel, begun, cost)
    _label_axes(panel, cost, metric, [spent[-1] for spent, _ in curves.values()])
    for group in (each for each in groups if each.name not in curves and not remarks[each.name]):
        remarks[group.name] = f"no {metric if group.has(cost) else x}"
    return [f"{name}: {remark}" for name, remark in remarks.items() if remark]


def _label_axes(panel: Axes, cost: str, metric: str, totals: Sequence[float]) -> None:
    panel.set(xlabel=_TITLES[cost], ylabel=in_title(metric))
    if cost == "bytes" and totals and max(totals) > 10 * min(totals) > 0:
        panel.set_xscale("log")
    else:
        panel.set_xlim(left=0)
        steps = [1, 2, 5, 10]
        panel.xaxis.set_major_locator(MaxNLocator("auto", steps=steps, integer=cost == "round"))
    if panel.get_yscale() != "log":
        panel.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    for axis, scale in ((panel.xaxis, 1), (panel.yaxis, 100 if is_share(metric) else 1)):
        if scale != 1 or axis.get_scale() == "log":  # an exponent would be too small to read
            axis.set_major_formatter(FuncFormatter(lambda value, _, by=scale: f"{value * by:g}"))
            axis.set_minor_formatter(NullFormatter())
    panel.grid()
