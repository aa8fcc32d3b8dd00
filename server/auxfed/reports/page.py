"""One page that opens offline: no script, and nothing fetched."""

import base64
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from auxfed.reports import figures, tables
from auxfed.reports.runs import Group, Run, grouped, is_score
from auxfed.reports.table import Table
from auxfed.storage import files
from auxfed.storage.manifest import Manifest
from auxfed_common.errors import InputError

_METRICS = ("test_accuracy", "test_loss", "train_loss", "grad_norm", "attack_success")


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    figure: str | None = None
    table: Table | None = None
    folded: bool = False
    """Whether the table is long, and is only shown on request."""
    data: Table | None = None
    """The numbers behind the figure, for export."""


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
    metrics = [metric for metric in _METRICS if any(group.has(metric) for group in groups)]
    if metrics and target is None:
        target = _default_target(groups, metrics[0])
    if out.suffix.lower() != ".svg":
        title = ", ".join(folder.absolute().name for folder in folders[:4])
        title += " …" if len(folders) > 4 else ""
        write_page(out, title, [*_sections(groups, metrics, target, tried)])
    elif metrics:
        files.write_text(out, figures.curves(groups, metrics[0], target))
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
    best, worst = (max, min) if is_score(metric) else (min, max)
    finals = [(group, float(group.finals(metric).mean())) for group in groups]
    finals = [(group, final) for group, final in finals if not math.isnan(final)]
    fedavg = [final for group, final in finals if group.settings["algorithm.name"] == "fedavg"]
    return best(fedavg) if fedavg else worst((final for _, final in finals), default=None)


def _sections(
    groups: Sequence[Group], metrics: Sequence[str], target: float | None, tried: Sequence[Run]
) -> Iterator[Section]:
    note = "Means over the last tenth of the rounds. ± is the standard deviation over seeds."
    if tried:
        note += " Each row has the settings that did best on the validation split."
    yield Section("Results", note, table=tables.results(groups))
    for metric in metrics:
        title, first = metric.replace("_", " ").capitalize(), metric == metrics[0]
        figure = figures.curves(groups, metric, target if first else None)
        if not first:
            yield Section(title, figure=figure)
            continue
        note = "Lines are means over seeds, and bands one standard deviation. Bytes are what a "
        note += "deployment would send. Wall time leaves out evaluation and checkpoints."
        yield Section(title, note, figure, data=tables.curves(groups, metrics))
        if target is not None:
            value = f"{target:.2%}" if is_score(metric) else f"{target:.4g}"
            note = "Spent by the first evaluation that is as good, over the seeds that get there."
            table = tables.costs(groups, metric, target)
            yield Section(f"The cost of a {title.lower()} of {value}", note, table=table)
    yield from _client_sections(groups)
    title = "Settings that differ" if len(groups) > 1 else "Settings"
    yield Section(title, table=tables.settings(groups), folded=len(groups) == 1)
    if tried:
        yield Section(
            "Everything that was tried", table=tables.results(grouped(tried)), folded=True
        )


def _client_sections(groups: Sequence[Group]) -> Iterator[Section]:
    run = groups[0].runs[0]
    if not (clients := run.clients):
        return
    labels, counts, total = clients["labels"], clients["counts"], clients["clients"]
    if (table := tables.fairness(groups)).rows:
        note = "The final weights, on the test set reweighted to each client's labels"
        if clients.get("scored_on") == "own":
            note = "The final weights, on each client's own test examples"
        note += f", for the first {len(counts)} clients." if len(counts) < total else "."
        yield Section("Accuracy across clients", note, figures.fairness(groups), table)
    held = Table(["client", *labels], [[client, *row] for client, row in enumerate(counts)])
    shown, seed = min(len(counts), figures.MOST_BARS), run.settings["seed"]
    note = f"{shown} of the {total:,} clients of {groups[0].name}, seed {seed}."
    yield Section("Who holds which labels", note, figures.holdings(labels, counts), data=held)
