"""The report's figures, as SVG whose text stays text."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from auxfed.reports.runs import Group, Numbers, is_share
from auxfed.reports.tables import COSTS, UNITS

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333"]
_DASHES = ["-", "--", ":", "-."]
_MOST_POINTS, MOST_BARS = 600, 50
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "auxfed",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
}


@contextmanager
def styled() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text
        yield


def svg(figure: Figure) -> str:
    with io.StringIO() as text:
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
        return text.getvalue()


def label(text: str, most: int = 110) -> str:
    """Returns the user's text, safe from XML and from Matplotlib's reading of dollar signs."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return (text if len(text) <= most else f"{text[: most - 1]}…").replace("$", r"\$")


def pen(index: int) -> dict[str, Any]:
    dashes, colour = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _DASHES[dashes % len(_DASHES)]}


def _with_legend(groups: Sequence[Group], height: float) -> Figure:
    names = [label(group.name) for group in groups]
    columns = max(1, min(len(names), 130 // (max(map(len, names)) + 8)))
    figure = Figure((9.6, height + 0.2 * -(-len(names) // columns)), layout="constrained")
    handles = [Line2D([], [], **pen(index)) for index in range(len(names))]
    figure.legend(handles, names, loc="outside upper center", ncols=columns)
    return figure


def _costs(groups: Sequence[Group]) -> list[str]:
    shown = ["round", "epsilon", "bytes", "simulated_seconds", "seconds"]
    if any(
        (g.settings["target.kind"], g.settings["helper.kind"]) != ("average", "own") for g in groups
    ):
        shown.insert(1, "f_calls")
    return [cost for cost in shown if any(group.has(cost) for group in groups)]


def curves(groups: Sequence[Group], metric: str, target: float | None = None) -> str:
    """Draws the metric against each cost, side by side."""
    with styled():
        figure, costs = _with_legend(groups, 2.9), _costs(groups)
        panels = figure.subplots(1, len(costs), sharey=True, squeeze=False)[0]
        means = []
        for panel, cost in zip(panels, costs, strict=True):
            for index, group in enumerate(groups):
                if group.has(cost) and group.has(metric):
                    x, mean, deviation = (_thinned(v) for v in group.curve(cost, metric))
                    x, style = x / UNITS.get(cost, 1), pen(index)
                    panel.plot(x, mean, marker="o" if len(x) < 4 else "", markersize=3, **style)
                    band = mean - deviation, mean + deviation
                    panel.fill_between(x, *band, color=style["color"], alpha=0.15, linewidth=0)
                    means.append(mean)
            if target is not None:
                panel.axhline(target, color="#777777", linestyle=":", linewidth=1)
            panel.set_xlabel(COSTS[cost])
            panel.set_xlim(left=0)
            panel.xaxis.set_major_locator(
                MaxNLocator(5, steps=[1, 2, 5, 10], integer=cost == "round")
            )
            panel.grid()
        panels[0].set_ylabel(label(metric.replace("_", " ")))
        _frame(panels[0], [mean for mean in means if len(mean)], is_share(metric))
        return svg(figure)


def _thinned(values: Numbers) -> Numbers:
    kept = np.linspace(0, len(values) - 1, min(len(values), _MOST_POINTS))
    return np.asarray(values[kept.round().astype(int)])


def _frame(panel: Axes, means: list[Numbers], score: bool) -> None:
    """Shows every curve's end. A poor start would squeeze the differences, and may be cut."""
    if score:
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    if not means:
        return
    settled = [mean[len(mean) // 10 :] for mean in means]
    lows, highs = [part.min() for part in settled], [part.max() for part in settled]
    ends = np.concatenate([mean[len(mean) * 3 // 4 :] for mean in means])
    if score:
        low, high = min(np.median(lows), ends.min()), max(highs)
    else:
        low, high = min(lows), max(np.median(highs), ends.max())
    if not score and low > 0 and high > 30 * low:
        panel.set_yscale("log")
        panel.set_ylim(low / 1.5, high * 1.5)
    elif high > low:
        panel.set_ylim(low - 0.06 * (high - low), high + 0.06 * (high - low))


def holdings(labels: Sequence[str], counts: Sequence[Sequence[int]]) -> str:
    """Draws a bar for each client, coloured by label."""
    held = np.array(counts[:MOST_BARS])
    with styled():
        figure = Figure((9.6, 2.9), layout="constrained")
        panel, few = figure.subplots(), len(labels) <= 20
        palette = mpl.colormaps["tab10" if len(labels) <= 10 else "tab20"]
        colours = [palette(index % palette.N) for index in range(len(labels))]
        for colour, heights, tops in zip(colours, held.T, held.cumsum(1).T, strict=True):
            clients = np.flatnonzero(heights)
            panel.bar(clients, heights[clients], bottom=(tops - heights)[clients], color=colour)
        panel.set(xlabel="client", ylabel="training examples", xlim=(-0.6, len(held) - 0.4))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        if few:
            handles, names = [Patch(color=c) for c in colours], [label(n, 24) for n in labels]
            columns = -(-len(labels) // 10)
            figure.legend(handles, names, loc="outside right center", title="label", ncols=columns)
        return svg(figure)


def fairness(groups: Sequence[Group]) -> str:
    """Draws each client's accuracy, from the worst up, with all seeds pooled."""
    with styled():
        figure = _with_legend(groups, 2.7)
        panel = figure.subplots()
        panel.axvspan(0, 0.1, color="#f0f0f0", zorder=0)
        panel.text(0.05, 0.97, "worst tenth", ha="center", va="top", transform=panel.transAxes)
        for index, group in enumerate(groups):
            values = np.sort(np.concatenate([run.client_accuracies() for run in group.runs]))
            if len(values):
                edges = np.linspace(0, 1, len(values) + 1)
                panel.stairs(values, edges, baseline=None, linewidth=1.4, **pen(index))
        panel.set(xlabel="clients, from the worst served", ylabel="test accuracy", xlim=(0, 1))
        panel.xaxis.set_major_formatter(PercentFormatter(1))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid()
        return svg(figure)
