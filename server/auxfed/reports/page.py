"""One page that opens offline: no script, and nothing fetched."""

import base64
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

from auxfed.reports import figures, tables
from auxfed.reports.clients import client_sections
from auxfed.reports.grouping import grouped
from auxfed.reports.participation import participation_sections
from auxfed.reports.runs import (
    Group,
    Run,
    all_metrics,
    in_words,
    is_apps,
    is_evaluated,
    is_share,
    is_validation,
    repeats_personal,
    rises,
)
from auxfed.reports.section import Section
from auxfed.storage import files
from auxfed.storage.manifest import Manifest
from auxfed_common.errors import InputError

_MOST_OF_APP = 4
"""A Flower app may return a metric for each class. The tables and the CSV files have them all."""
_CALLS = (
    "A call is one minibatch gradient. Calls on f are the probes' gradients of the target loss, "
    "and calls on h are the local steps' gradients of the clients' own losses."
)


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    def address(text: str, kind: str) -> str:
        content = text.encode(errors="backslashreplace")
        return f"data:{kind};base64,{base64.b64encode(content).decode()}"

    loader = jinja2.PackageLoader("auxfed.reports", ".")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
    files.write_text(path, template.render(title=title, sections=sections, address=address))


def write_report(folders: Sequence[Path], out: Path, target: float | None = None) -> None:
    """Reports on runs, sweeps and folders of runs. An `out` in .svg gets the first figure alone."""
    runs, tried = _gather(folders)
    groups = grouped(runs)
    drawn = (m for m in all_metrics(groups) if any(group.has(m) for group in groups))
    metrics = [metric for metric in drawn if not repeats_personal(groups, metric)]
    first = next(filter(is_evaluated, metrics), None)
    if first and target is None:
        target = _default_target(groups, first)
    if out.suffix.lower() != ".svg":
        title = ", ".join(folder.absolute().name for folder in folders[:4])
        title += " …" if len(folders) > 4 else ""
        write_page(out, title, [*_sections(groups, metrics, target, tried)])
    elif first:
        files.write_text(out, figures.curves(groups, first, target))
    else:
        raise InputError("No round has been evaluated yet, so there is no figure to draw")


def _gather(folders: Sequence[Path]) -> tuple[list[Run], list[Run]]:
    """Returns the runs to compare, and all that the sweeps among the folders chose them from."""
    shown: dict[Path, Run] = {}
    tried: list[Run] = []
    for folder in folders:
        paths = [path.parent for path in sorted(folder.glob("*/run.json"))]
        best: list[str] = []
        if manifest := Manifest.read(folder):
            paths = [folder / name for name in manifest.runs if folder / name in paths]
            best = [name for names in manifest.best.values() for name in names]
        runs = [Run.read(path) for path in paths or [folder]]
        tried += runs if best else []
        shown |= {run.path: run for run in runs if not best or run.path.name in best}
    return list(shown.values()), tried


def _default_target(groups: Sequence[Group], metric: str) -> float | None:
    """Returns FedAvg's best final value, or else the worst, which all are likely to reach."""
    best, worst = (max, min) if rises(groups, metric) else (min, max)
    finals = [(group, float(group.finals(metric).mean())) for group in groups]
    finals = [(group, final) for group, final in finals if not math.isnan(final)]
    fedavg = [final for group, final in finals if group.settings.get("algorithm.name") == "fedavg"]
    return best(fedavg) if fedavg else worst((final for _, final in finals), default=None)


def _sections(
    groups: Sequence[Group], metrics: Sequence[str], target: float | None, tried: Sequence[Run]
) -> Iterator[Section]:
    runs = [run for group in groups for run in group.runs]
    note = "Means over the last tenth of the rounds."
    if picked := sorted({run.selection.goal.record for run in runs if run.selection.goal}):
        note = f"In the round with the best {' or '.join(map(in_words, picked))}"
        note += "." if all(r.selection.goal for r in runs) else ", or else over the last tenth."
    note += " ± is the standard deviation over seeds."
    if any(metric.startswith("personal_") for metric in metrics):
        note += " A personal score is that of each client's own model, on its own examples, pooled."
    if has_nodes := any({"bytes_peer", "bytes_backhaul"} & run.columns.keys() for run in runs):
        note += " Without a single coordinator, a test score is that of the nodes' mean model."
    if any("bytes_peer" in r.columns and not r.settings["evaluation.by_client"] for r in runs):
        note += " A graph's nodes have no test examples of their own, so each is scored on a "
        note += "random share of the test set."
    if tried:
        note += " Each row has the settings that did best on the validation split."
    yield Section("Results", note, table=tables.results(groups, tried))
    if (warnings := tables.warnings(groups)).rows:
        yield Section("Warnings", table=warnings)
    large = [m for m in metrics if is_evaluated(m) and not is_validation(m)]
    undrawn = [*filter(is_apps, large)][_MOST_OF_APP:]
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
    yield from participation_sections(groups)
    yield from client_sections(groups, [*large, "test_accuracy"])
    title = "Settings that differ" if len(groups) > 1 else "Settings"
    yield Section(title, table=tables.settings(groups), folded=len(groups) == 1)
    if tried:
        yield Section(
            "Everything that was tried", table=tables.results(grouped(tried)), folded=True
        )
