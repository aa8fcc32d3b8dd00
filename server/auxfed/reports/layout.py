"""A paper's table as rows of text, which LaTeX, Markdown and the page each only have to mark up."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from auxfed.config.reading import flatten
from auxfed.reports.comparison import UNNAMED, Comparison, setbacks
from auxfed.reports.naming import as_override, describe
from auxfed.reports.runs import in_title, is_share
from auxfed.reports.table import Estimate, Strong, Subheading, Table

_ABSENT = "–"
_DIGITS, _MOST_DECIMALS, _LARGEST = 4, 6, 1e7


class Block(NamedTuple):
    """Some rows, under a title if the table has several blocks."""

    title: str
    rows: list[list[str]]


@dataclass(frozen=True)
class Layout:
    """The first column has the rows' names. A lead is `Strong`."""

    caption: str
    header: list[str]
    blocks: list[Block]
    note: str
    ends_in_text: bool = False
    """Whether the last column holds settings, and not numbers."""

    def table(self) -> Table:
        """Returns it as one table, in which each block's title is a row."""
        rows = []
        for title, own in self.blocks:
            rows += [[Subheading(title), *[""] * (len(self.header) - 1)]] if title else []
            rows += own
        return Table(self.header, rows)


def lay_out(comparison: Comparison) -> Layout:
    """Gives each scenario a column, or each metric if there is only one scenario."""
    counts = {group.seeds for group in comparison.groups.values()}
    metrics = comparison.metrics
    caption = in_title(metrics[0]) if len(metrics) == 1 else "Final scores"
    if len(comparison.scenarios) == 1 and comparison.scenarios[0]:
        caption += f" in {comparison.scenarios[0]}"
    if counts == {1}:
        caption += ", with one seed"
    else:
        over = f"{min(counts)} seeds" if len(counts) == 1 else "seeds"
        caption += f": mean ± standard deviation over {over}"
    with_counts = len(counts) > 1
    caption += ", with their number in brackets." if with_counts else "."
    arrange = _by_metric if len(comparison.scenarios) == 1 else _by_scenario
    return arrange(comparison, caption, with_counts)


def _by_metric(comparison: Comparison, caption: str, with_counts: bool) -> Layout:
    is_tuned = any(group.chosen for group in comparison.groups.values())
    texts = [_texts(comparison, metric, with_counts) for metric in comparison.metrics]
    header = ["", *map(in_title, comparison.metrics)]
    rows = []
    for place, group in comparison.groups.items():
        rows.append([group.name, *(each[place] for each in texts)])
        rows[-1] += [describe(group.chosen or {}) or _ABSENT] if is_tuned else []
    header += ["Chosen settings"] if is_tuned else []
    return Layout(caption, header, [Block("", rows)], comparison.note(), ends_in_text=is_tuned)


def _by_scenario(comparison: Comparison, caption: str, with_counts: bool) -> Layout:
    scenarios, blocks = comparison.scenarios, []
    for metric in comparison.metrics:
        texts = _texts(comparison, metric, with_counts)
        rows = [[n, *(texts.get((n, s), _ABSENT) for s in scenarios)] for n in comparison.rows]
        blocks.append(Block(in_title(metric) if len(comparison.metrics) > 1 else "", rows))
    chosen = {place: dict(flatten(g.chosen or {})) for place, g in comparison.groups.items()}
    rows = []
    for name in comparison.rows:
        own = [chosen.get((name, scenario), {}) for scenario in scenarios]
        for key in dict.fromkeys(key for each in own for key in each):
            values = (as_override(each[key]) if key in each else _ABSENT for each in own)
            rows.append([f"{name}: {key}", *values])
    blocks += [Block("Chosen settings", rows)] if rows else []
    return Layout(caption, ["", *(s or UNNAMED for s in scenarios)], blocks, comparison.note())


def _texts(comparison: Comparison, metric: str, with_counts: bool) -> dict[tuple[str, str], str]:
    """Returns a metric's cells, by row and scenario, all with the same number of decimals."""
    scores = {place: comparison.scores[*place, metric] for place in comparison.groups}
    decimals = _decimals([score.estimate.mean for score in scores.values()])
    texts: dict[tuple[str, str], str] = {}
    for place, score in scores.items():
        group = comparison.groups[place]
        if math.isnan(score.estimate.mean):
            texts[place] = setbacks(group) or _ABSENT
            continue
        text = _estimate(score.estimate, is_share(metric), decimals)
        text += f" ({group.seeds})" if with_counts else ""
        texts[place] = Strong(text) if score.is_lead else text
    return texts


def _decimals(means: Sequence[float]) -> int:
    sizes = [abs(mean) for mean in means if math.isfinite(mean) and mean]
    return max(0, _DIGITS - 1 - math.floor(math.log10(statistics.median_low(sizes or [1]))))


def _estimate(estimate: Estimate, percent: bool, decimals: int) -> str:
    numbers = [each for each in (estimate.mean, estimate.spread) if not math.isnan(each)]
    size = abs(estimate.mean)
    if percent:
        parts = [f"{100 * each:.2f}" for each in numbers]
    elif size and (decimals > _MOST_DECIMALS or not 10 ** (1 - decimals) <= size < _LARGEST):
        parts = [f"{each:.3g}" for each in numbers]
    else:
        parts = [f"{each:.{min(decimals, _MOST_DECIMALS)}f}" for each in numbers]
    return " ± ".join(parts).replace("-", "−")
