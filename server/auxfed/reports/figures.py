"""The report's figures, as SVG whose text stays text."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from auxfed.network.trace import Numbers
from auxfed.reports.naming import on_one_line
from auxfed.reports.runs import Group, in_words, is_share, rises
from auxfed.reports.tables import COSTS, UNITS

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333"]
_DASHES = ["-", "--", ":", "-."]
_MARKERS = "os^Dv"
_MOST_POINTS, MOST_BARS = 600, 50
_MOST_COVERED = 0.6
"""The share of a panel that the bands may cover between them."""
STYLE: Any = {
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
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text
        yield


def svg(figure: Figure) -> str:
    if layout := figure.get_layout_engine():  # saving would draw it all once more to lay it out
        FigureCanvasSVG(figure).figure.set_dpi(72)
        layout.execute(figure)
        figure.set_layout_engine(None)
    with io.StringIO() as text:
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
        return text.getvalue()


def label(text: str, most: int = 110) -> str:
    """Returns the user's text, safe from XML and from Matplotlib's reading of dollar signs."""
    text = on_one_line(text)
    return (text if len(text) <= most else f"{text[: most - 1]}…").replace("$", r"\$")


def pen(index: int) -> dict[str, Any]:
    dashes, colour = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _DASHES[dashes % len(_DASHES)]}


def dot(index: int) -> dict[str, Any]:
    marker = _MARKERS[index % len(_MARKERS)]
    return {"color": pen(index)["color"], "linestyle": "", "marker": marker, "markersize": 4.5}


def with_legend(groups: Sequence[Group], height: float, dots: bool = False) -> Figure:
    names = [label(group.name) for group in groups]
    columns = max(1, min(len(names), 130 // (max(map(len, names)) + 8)))
    figure = Figure((9.6, height + 0.2 * -(-len(names) // columns)), layout="constrained")
    handles = [Line2D([], [], **(dot if dots else pen)(index)) for index in range(len(names))]
    legend(figure, handles, names, ncols=columns)
    return figure


def legend(figure: Figure, handles: Sequence[Line2D], names: Sequence[str], **form: Any) -> Legend:
    """Puts a legend on top. It names the lines afterwards, or Matplotlib 3.9 would hide `_a`."""
    drawn = figure.legend(handles, ["?"] * len(names), loc="outside upper center", **form)
    for text, name in zip(drawn.get_texts(), names, strict=True):
        text.set_text(name)
    return drawn


def _costs(groups: Sequence[Group]) -> list[str]:
    shown = ["round", "tokens", "epsilon", "bytes", "simulated_seconds", "seconds"]
    roles = {
        (g.settings["target.kind"], g.settings["helper.kind"]) for g in groups if g.has("f_calls")
    }
    if roles - {("average", "own")}:
        shown.insert(1, "f_calls")
    return [cost for cost in shown if any(group.has(cost) for group in groups)]


def curves(groups: Sequence[Group], metric: str, target: float | None = None) -> str:
    """Draws the metric against each cost, side by side."""
    with styled():
        figure, costs = with_legend(groups, 2.9), _costs(groups)
        panels = figure.subplots(1, len(costs), sharey=True, squeeze=False)[0]
        for panel, cost in zip(panels, costs, strict=True):
            _draw(panel, groups, cost, metric)
            if target is not None:
                panel.axhline(target, color="#777777", linestyle=":", linewidth=1)
        panels[0].set_ylabel(label(in_words(metric)))
        return svg(figure)


def by_round(groups: Sequence[Group], metrics: Sequence[str]) -> str:
    """Draws several metrics against the rounds, three in a row."""
    with styled():
        rows = -(-len(metrics) // 3)
        figure = with_legend(groups, 2.3 * rows)
        for place, metric in enumerate(metrics, 1):
            _draw(panel := figure.add_subplot(rows, 3, place), groups, "round", metric)
            panel.set_title(label(in_words(metric), 44), fontsize=9)
        return svg(figure)


def _draw(panel: Axes, groups: Sequence[Group], cost: str, metric: str) -> None:
    """Draws each group's mean, in a band from its lowest seed to its highest.

    A band that would hide the others gives way to a faint line for each seed.
    """
    found = {
        i: g.curve(cost, metric) for i, g in enumerate(groups) if g.has(cost) and g.has(metric)
    }
    found = {i: (thinned(x), thinned(seeds)) for i, (x, seeds) in found.items() if len(x)}
    every = [g.curve("round", metric)[1] for g in groups if g.has(metric)]
    frame(panel, [seed for seeds in every for seed in seeds if len(seed)], rises(groups, metric))
    scaled = np.log if panel.get_yscale() == "log" else np.asarray
    low, high = panel.get_ylim()
    for index, (x, seeds) in found.items():
        x, style, band = x / UNITS.get(cost, 1), pen(index), (seeds.min(0), seeds.max(0))
        marker = "o" if len(x) < 4 else ""
        panel.plot(x, seeds.mean(0), marker=marker, markersize=3, **style)
        covered = np.diff(scaled(np.clip(band, low, high)), axis=0) / np.ptp(scaled([low, high]))
        if covered.mean() > _MOST_COVERED / max(2, len(found)):
            panel.plot(x, seeds.T, color=style["color"], alpha=0.35, linewidth=0.5, zorder=1)
        else:
            panel.fill_between(x, *band, color=style["color"], alpha=0.15, linewidth=0)
    if is_share(metric):
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.set_xlabel(COSTS[cost])
    mark_phases(panel, groups, cost)
    totals = [x[-1] for x, _ in found.values()]
    if cost == "bytes" and totals and max(totals) > 10 * min(totals) > 0:
        panel.set_xscale("log")
    else:
        panel.set_xlim(left=0)
        panel.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=cost == "round"))
    panel.grid()


def mark_phases(panel: Axes, groups: Sequence[Group], cost: str) -> None:
    """Draws a line before each round in which all the groups begin a new phase."""
    each = [{phase["round"] for phase in g.settings.get("data.phases", ())} for g in groups]
    rounds = max((run.rounds for group in groups for run in group.runs), default=0)
    if cost == "round" and each:
        for start in sorted(set.intersection(*each) & {*range(2, rounds + 1)}):
            panel.axvline(
                start - 0.5, color="#888888", linewidth=0.6, zorder=1, gid=f"phase{start}"
            )


def thinned(values: Numbers) -> Numbers:
    """Returns evenly spaced rounds, no more than a figure can show."""
    rounds = values.shape[-1]
    kept = np.linspace(0, rounds - 1, min(rounds, _MOST_POINTS))
    return np.asarray(values[..., kept.round().astype(int)])


def frame(panel: Axes, seeds: list[Numbers], score: bool) -> None:
    """Shows every seed's end. A poor start would squeeze the differences, and may be cut."""
    if not seeds:
        return
    settled = [values[len(values) // 10 :] for values in seeds]
    lows, highs = [part.min() for part in settled], [part.max() for part in settled]
    ends = np.concatenate([values[len(values) * 3 // 4 :] for values in seeds])
    if score:
        low, high = min(np.median(lows), ends.min()), max(map(np.max, seeds))
    else:
        low, high = min(map(np.min, seeds)), max(np.median(highs), ends.max())
    if not score and low > 0 and high > 30 * low:
        panel.set_yscale("log")
        panel.set_ylim(low / 1.5, high * 1.5)
    else:
        margin = 0.06 * (high - low if high - low > 1e-9 * abs(high) else abs(high) or 1)
        panel.set_ylim(low - margin, high + margin)


def holdings(
    labels: Sequence[str], counts: Sequence[Sequence[int]], clients: Sequence[str] | None
) -> str:
    """Draws a bar for each client, coloured by label. Few `clients` are named."""
    held = np.array(counts[:MOST_BARS])
    with styled():
        figure = Figure((9.6, 2.9), layout="constrained")
        panel, few = figure.subplots(), len(labels) <= 20
        palette = mpl.colormaps["tab10" if len(labels) <= 10 else "tab20"]
        colours = [palette(index % palette.N) for index in range(len(labels))]
        tops, (owners, kinds) = held.cumsum(1), held.nonzero()
        ends = np.stack([tops - held, tops], -1)[owners, kinds]
        corners = np.stack([owners[:, None] + [-0.4, 0.4, 0.4, -0.4], ends.repeat(2, 1)], -1)
        faces = [colours[kind] for kind in kinds]
        panel.add_collection(PolyCollection([*corners], facecolors=faces, linewidths=0))
        panel.set_ylim(0, 1.05 * max(1, tops.max(initial=0)))
        panel.set(xlabel="client", ylabel="training examples", xlim=(-0.6, len(held) - 0.4))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        if clients:
            ticks = [label(name, 20) for name in clients]
            slant: Any = (
                {"rotation": 30, "ha": "right"} if len(ticks) * max(map(len, ticks)) > 90 else {}
            )
            panel.set_xticks(range(len(ticks)), ticks, **slant)
        if few:
            handles, names = [Patch(color=c) for c in colours], [label(n, 24) for n in labels]
            columns = -(-len(labels) // 10)
            figure.legend(handles, names, loc="outside right center", title="label", ncols=columns)
        return svg(figure)
