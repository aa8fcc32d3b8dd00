"""One page that opens offline: no script, and nothing fetched."""

import base64
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import jinja2

from auxfed.reports import figures, tables
from auxfed.reports.clients import client_sections
from auxfed.reports.comparison import UNNAMED, Comparison, on_rounds
from auxfed.reports.layout import lay_out
from auxfed.reports.participation import participation_sections
from auxfed.reports.runs import (
    Group,
    all_metrics,
    first_metric,
    in_words,
    is_apps,
    is_evaluated,
    is_share,
    is_validation,
    repeats_personal,
    rises,
)
from auxfed.reports.scenario import scenario_sections
from auxfed.reports.section import Section
from auxfed.reports.study import Study
from auxfed.reports.table import Strong, Subheading
from auxfed.storage import files

_MOST_OF_APP = 4
"""A Flower app may return a metric for each class. The tables and the CSV files have them all."""
_CALLS = (
    "A call is one minibatch gradient. Calls on f are the probes' gradients of the target loss, "
    "and calls on h are the local steps' gradients of the clients' own losses."
)


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    files.write_text(path, _rendered(title, sections))


def _rendered(title: str, sections: Sequence[Section]) -> str:
    def address(text: str, kind: str) -> str:
        content = text.encode(errors="backslashreplace")
        return f"data:{kind};base64,{base64.b64encode(content).decode()}"

    loader = jinja2.PackageLoader("auxfed.reports", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.tests["strong"] = lambda cell: isinstance(cell, Strong)
    environment.tests["subheading"] = lambda cell: isinstance(cell, Subheading)
    template = environment.get_template("page.html")
    return template.render(title=title, sections=sections, address=address)


def write_report(study: Study, out: Path, target: float | None = None) -> None:
    """Writes the page on a study, with the default metrics."""
    files.write_text(out, study_page(study, (), target))


def study_page(study: Study, asked: Sequence[str], target: float | None) -> str:
    """Returns the page. The metrics that are `asked` for are compared, and are drawn first."""
    every = study.compared()
    groups, sections = [group for group in every if group.runs], []
    if len(every) > 1 and first_metric(groups):
        comparison = Comparison.of(study, study.metrics(asked))
        layout = lay_out(comparison)
        note = f"{layout.caption} {layout.note}"
        sections.append(Section("Comparison", note, table=layout.table(), data=comparison.table()))
    scenarios = [each for each in study.scenarios() if any(g.scenario == each for g in groups)]
    if len(groups) > len(scenarios) > 1:
        for scenario in scenarios:
            own = _sections([g for g in groups if g.scenario == scenario], asked, target)
            sections += (replace(s, title=f"{s.title} in {scenario or UNNAMED}") for s in own)
    elif groups:  # with one row in each, it is the scenarios that are compared
        sections += _sections([group.with_scenario_in_name() for group in groups], asked, target)
    if study.dropped or any(group.chosen is not None for group in groups):
        tried = tables.results(study.tried())
        sections.append(Section("Everything that was tried", table=tried, folded=True))
    return _rendered(study.title, sections)


def _default_target(groups: Sequence[Group], metric: str) -> float | None:
    """Returns FedAvg's best final value, or else the worst, which all are likely to reach."""
    best, worst = (max, min) if rises(groups, metric) else (min, max)
    finals = [(group, float(group.finals(metric).mean())) for group in groups]
    finals = [(group, final) for group, final in finals if not math.isnan(final)]
    fedavg = [final for group, final in finals if group.settings.get("algorithm.name") == "fedavg"]
    return best(fedavg) if fedavg else worst((final for _, final in finals), default=None)


def _sections(
    groups: Sequence[Group], asked: Sequence[str], target: float | None
) -> Iterator[Section]:
    usual = (metric for metric in all_metrics(groups) if not repeats_personal(groups, metric))
    metrics = [m for m in dict.fromkeys([*asked, *usual]) if any(g.has(m) for g in groups)]
    large = [m for m in metrics if m in asked or (is_evaluated(m) and not is_validation(m))]
    if large and target is None:
        target = _default_target(groups, large[0])
    runs = [run for group in groups for run in group.runs]
    note = on_rounds(runs)
    note += " ± is the standard deviation over seeds."
    if any(metric.startswith("personal_") for metric in metrics):
        note += " A personal score is that of each client's own model, on its own examples, pooled."
    if has_nodes := any({"bytes_peer", "bytes_backhaul"} & run.columns.keys() for run in runs):
        note += " Without a single coordinator, a test score is that of the nodes' mean model."
    if any("bytes_peer" in r.columns and not r.settings["evaluation.by_client"] for r in runs):
        note += " A graph's nodes have no test examples of their own, so each is scored on a "
        note += "random share of the test set."
    if any(group.chosen for group in groups):
        note += " The chosen settings are those that did best on the validation split."
    yield Section("Results", note, table=tables.results(groups))
    if (warnings := tables.warnings(groups)).rows:
        yield Section("Warnings", table=warnings)
    undrawn = [m for m in [*filter(is_apps, large)][_MOST_OF_APP:] if m not in asked]
    large = [metric for metric in large if metric not in undrawn]
    for metric in large:
        title, first = in_words(metric), metric == large[0]
        figure = figures.curves(groups, metric, target if first else None)
        if not first:
            yield Section(title, figure=figure)
            continue
        note = "Lines are means over seeds. A band spans the seeds, or each has a faint line where "
        note += "it would be wide. Bytes are what a deployment would send. Wall time "
        note += "includes" if is_apps(metric) else "leaves out"
        note += " evaluation and checkpoints."
        note += f" {_CALLS}" if tables.COSTS["f_calls"] in figure else ""
        yield Section(title, note, figure, data=tables.curves(groups, all_metrics(groups)))
        if target is not None:
            value = f"{target:.2%}" if is_share(metric) else f"{target:.4g}"
            note = "Spent by the first evaluation that is as good, over the seeds that get there. "
            table = tables.costs(groups, metric, target)
            note += _CALLS if tables.COSTS["f_calls"] in table.header else ""
            yield Section(f"The cost of a {title} of {value}", note, table=table)
    small = {
        "On the validation examples": [*filter(is_validation, metrics)],
        "More of the app's metrics": undrawn[: 3 * _MOST_OF_APP],
        "During the rounds": [metric for metric in metrics if not is_evaluated(metric)],
    }
    for title, some in small.items():
        if some:
            yield Section(title, figure=figures.by_round(groups, some))
    if has_nodes or any("secure_clipped" in run.columns for run in runs):
        note = "What a deployment would send. Secure aggregation's keys and shares are included, "
        note += "and it loses a round in which too few clients stay."
        yield Section("Traffic", note, table=tables.traffic(groups))
    yield from scenario_sections(groups)
    yield from participation_sections(groups)
    yield from client_sections(groups, [*large, "test_accuracy"])
    title = "Settings that differ" if len(groups) > 1 else "Settings"
    yield Section(title, table=tables.settings(groups), folded=len(groups) == 1)
