"""The report's sections on clients: a few by name, or many as percentiles, and what they hold."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from matplotlib.ticker import PercentFormatter

from auxfed.reports import figures, tables
from auxfed.reports.runs import Group, Run, in_words, is_share, without_split
from auxfed.reports.section import Section
from auxfed.reports.table import Estimate, Table

_FEW, _MOST_DIVISIONS = 20, 10

ByName = dict[str, list[float]]
"""Each client's score under each seed."""


def client_sections(groups: Sequence[Group], metrics: Sequence[str]) -> Iterator[Section]:
    """Yields a section for each of the `metrics` that clients were scored by, then the labels."""
    runs = [run for group in groups for run in group.runs]
    names = dict.fromkeys(map(without_split, metrics))
    scored = [name for name in names if any(each.by_client(name) for each in runs)]
    for metric in [name for name in scored if name != "loss"] or scored:
        title, note = f"{in_words(metric)} across clients", _note(runs)
        summary = Section(title, note, table=tables.fairness(groups, metric))
        if max(each.clients.get("clients", 0) for each in runs) > _FEW:
            yield replace(summary, figure=_percentiles(groups, metric))
            continue
        by_seed = len({*map(_division, runs)}) > 1
        scores = [_by_name(group, metric, by_seed) for group in groups]
        figure = _percentiles(groups, metric) if by_seed else _dots(groups, scores, metric)
        yield replace(summary, figure=figure)
        table = _table(groups, scores, metric)
        yield Section(f"Each client's {in_words(metric)}", table=table, folded=True)
    divisions = [*{_division(run): run for run in groups[0].runs if run.clients}.values()]
    for run in divisions[:_MOST_DIVISIONS]:
        yield _holdings(run, groups[0].name, by_seed=len(divisions) > 1)


def _division(run: Run) -> int | None:
    """Returns the seed that drew the run's clients, or None if the data itself has them."""
    generated = run.settings["data.source"] == "synthetic"
    given = run.settings["partition.kind"] in ("natural", "file") and not generated
    return None if given else int(run.settings["partition.seed"])


def _holdings(run: Run, name: str, by_seed: bool) -> Section:
    labels, counts, total = (run.clients[key] for key in ("labels", "counts", "clients"))
    shown = [run.client_name(client) for client in range(len(counts))]
    held = Table(["client", *labels], [[n, *row] for n, row in zip(shown, counts, strict=True)])
    seed = run.settings["seed"]
    note = f"{min(len(counts), figures.MOST_BARS)} of the {total:,} clients of {name}, seed {seed}."
    figure = figures.holdings(labels, counts, shown if total <= _FEW else None)
    title = f"Who holds which labels{f' with seed {seed}' if by_seed else ''}"
    return Section(title, note, figure, data=held)


def _note(runs: Sequence[Run]) -> str:
    best = any(run.client_scores.get("round", run.rounds) != run.rounds for run in runs)
    when = "best round's" if best else "final"
    lines = [
        (run.client_scores, run.clients.get("clients", 0)) for run in runs if run.client_scores
    ]
    places = {
        "the test set reweighted to each client's labels"
        if "by_labels" in line
        else "each client's own test examples"
        for line, _ in lines
    }
    note = f"The {when} weights of every seed, on {' or on '.join(sorted(places))}."
    if any(len(line["client"]) == 500 < clients for line, clients in lines):
        note += " Only the first 500 clients were scored."
    return f"{note} A client is left out where the score is undefined."


def _by_name(group: Group, metric: str, by_seed: bool) -> ByName:
    """Pools the seeds. With `by_seed` they drew other clients, which are then named apart."""
    scores: ByName = defaultdict(list)
    for run in group.runs:
        values, division = run.by_client(metric), _division(run)
        prefix = f"seed {division}: " if by_seed and division is not None else ""
        for client in range(run.clients.get("clients", 0)):
            scores[prefix + run.client_name(client)] += [values[client]] if client in values else []
    return scores


def _table(groups: Sequence[Group], scores: Sequence[ByName], metric: str) -> Table:
    share, names = is_share(f"test_{metric}"), dict.fromkeys(n for each in scores for n in each)
    rows = [[name, *(Estimate.of(each.get(name, ()), share) for each in scores)] for name in names]
    return Table(["client", *(group.name for group in groups)], rows)


def _dots(groups: Sequence[Group], scores: Sequence[ByName], metric: str) -> str:
    """Draws a row for each client, with a dot for each group and a line over its seeds."""
    names = [*dict.fromkeys(name for each in scores for name in each)]
    with figures.styled():
        height = 0.8 + len(names) * min(0.45, 0.16 + 0.05 * len(groups))
        figure = figures.with_legend(groups, height, dots=True)
        panel = figure.subplots()
        offsets = np.linspace(-0.42, 0.42, len(groups) + 2)[1:-1]
        for index, (offset, each) in enumerate(zip(offsets, scores, strict=True)):
            style = figures.dot(index)
            for row, values in ((row, each[n]) for row, n in enumerate(names) if each.get(n)):
                panel.hlines(row + offset, min(values), max(values), style["color"], linewidth=1)
                panel.plot(np.mean(values), row + offset, **style)
        for row in range(1, len(names), 2):
            panel.axhspan(row - 0.5, row + 0.5, color="#f5f5f5", zorder=0)
        panel.set_yticks(range(len(names)), [figures.label(name, 32) for name in names])
        panel.set(xlabel=_axis(metric), ylabel="client", ylim=(len(names) - 0.5, -0.5))
        if is_share(f"test_{metric}"):
            panel.xaxis.set_major_formatter(PercentFormatter(1))
        panel.grid(axis="x")
        return figures.svg(figure)


def _percentiles(groups: Sequence[Group], metric: str) -> str:
    """Draws each client's score, from the worst to the best, with all seeds pooled."""
    with figures.styled():
        figure = figures.with_legend(groups, 2.7)
        panel = figure.subplots()
        panel.axvspan(0, 0.1, color="#f0f0f0", zorder=0)
        panel.text(0.05, 0.97, "worst tenth", ha="center", va="top", transform=panel.transAxes)
        for index, group in enumerate(groups):
            values = np.sort(np.concatenate([run.worst_first(metric) for run in group.runs]))
            if len(values):
                values = values if group.runs[0].rises(f"test_{metric}") else values[::-1]
                edges = np.linspace(0, 1, len(values) + 1)
                panel.stairs(values, edges, baseline=None, linewidth=1.4, **figures.pen(index))
        panel.set(xlabel="clients, from the worst served", ylabel=_axis(metric), xlim=(0, 1))
        panel.xaxis.set_major_formatter(PercentFormatter(1))
        if is_share(f"test_{metric}"):
            panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.grid()
        return figures.svg(figure)


def _axis(metric: str) -> str:
    return figures.label(f"test {in_words(metric)}")
