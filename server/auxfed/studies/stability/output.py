"""A stability study as lines of text, a table and figures."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from auxfed.reports import figures
from auxfed.reports.grouping import show
from auxfed.reports.page import write_page
from auxfed.reports.section import Section
from auxfed.reports.table import Estimate, Table
from auxfed.storage import files
from auxfed.studies.stability.study import Finding
from auxfed_common.terminal import say

_QUANTITIES = {
    "l1": "ℓ1 stability",
    "l2_squared": "ℓ2 stability, squared",
    "gap": "generalisation gap",
    "excess": "excess risk",
    "averaged_excess": "excess risk of the average",
}
_BOUNDED = {"l1": "ℓ1", "l2_squared": "ℓ2²"}
_THEOREMS = ("Theorem 2", "Theorem 5")


def present(findings: Iterable[Finding], out: Path) -> None:
    """Prints each finding as it arrives, and then writes them all."""
    done = []
    for finding in findings:
        say(_describe(finding))
        done.append(finding)
    table, measured = _table(done), 2 + len(_QUANTITIES)
    left = table.columns(range(measured))
    right = table.columns([0, *range(measured, len(table.header))])
    sections = [
        Section("Measurements", "± is the standard error over the pairs of twins.", table=left),
        Section("Bounds", "They are for the slow weights.", table=right),
    ]
    out.mkdir(parents=True, exist_ok=True)
    for key in dict.fromkeys(finding.case.key for finding in done):
        figure = _figure(key, [finding for finding in done if finding.case.key == key])
        sections.append(Section(f"As {key} varies" if key else "Beside the bounds", figure=figure))
    files.write_text(out / "stability.csv", table.csv())
    write_page(out / "report.html", f"Stability: {out.absolute().name}", sections)
    say(f"Results are in {out}")


def _name(finding: Finding) -> str:
    return f"{finding.case.key}={show(finding.case.value)}" if finding.case.key else "as given"


def _unbounded(finding: Finding) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in finding.unbounded.items())


def _describe(finding: Finding) -> str:
    lines = [_name(finding)]
    if convex := finding.convex:
        lines[0] += f"  (L = {convex.smoothness:.4g}, μ = {convex.strong_convexity:g})"
    for key, title in _QUANTITIES.items():
        limits = finding.bounds.items() if key in _BOUNDED else ()
        if key in _BOUNDED or not math.isnan(finding.measured[key][0]):
            beside = "".join(f"  ≤ {getattr(bound, key):.3g} ({name})" for name, bound in limits)
            lines.append(f"  {title:<27}{Estimate(*finding.measured[key])}{beside}")
    if not math.isfinite(finding.measured["l1"][0]):
        lines.append("  The twins diverged. Lower local.lr.")
    if finding.unbounded:
        lead = "Not applicable" if finding.bounds else "No bound applies"
        lines.append(f"  {lead}. {_unbounded(finding)}.")
    return "\n".join(lines)


def _limit(finding: Finding, theorem: str, key: str) -> float:
    return float(getattr(finding.bounds[theorem], key)) if theorem in finding.bounds else math.nan


def _table(findings: Sequence[Finding]) -> Table:
    limits = [
        (t, key) for t in _THEOREMS if any(t in f.bounds for f in findings) for key in _BOUNDED
    ]
    header = ["", "steps", *_QUANTITIES.values(), *(f"{t}, {_BOUNDED[key]}" for t, key in limits)]
    rows = [
        [
            *(_name(finding), finding.steps or ""),
            *(Estimate(*finding.measured[key]) for key in _QUANTITIES),
            *(_limit(finding, *limit) for limit in limits),
            _unbounded(finding),
        ]
        for finding in findings
    ]
    return Table([*header, "not applicable"], rows, spread="se")


def _figure(key: str, findings: Sequence[Finding]) -> str:
    values = [finding.case.value for finding in findings]
    numeric = all(type(value) in (int, float) and value > 0 for value in values)
    x = np.array(values if numeric else range(len(values)))
    with figures.styled():
        figure = Figure((9.6, 2.9), layout="constrained")
        panels = figure.subplots(1, 4)
        for panel, name in zip(panels, _QUANTITIES, strict=False):
            _draw(panel, x, findings, name, "slow weights", 0)
            for index, theorem in enumerate(_THEOREMS if name in _BOUNDED else (), 1):
                limits = [_limit(finding, theorem, name) for finding in findings]
                if not np.isnan(limits).all():
                    pen = figures.pen(index) | {"linestyle": "--"}
                    panel.plot(x, limits, marker="_", label=theorem, **pen)
            if name in _BOUNDED and all(0 < f.measured[name][0] < math.inf for f in findings):
                panel.set_yscale("log")
            if numeric:
                panel.set_xscale("log")
                panel.xaxis.set_minor_locator(NullLocator())
            panel.set_xticks(x, [figures.label(show(value), 12) for value in values])
            panel.set(xlabel=figures.label(key), title=_QUANTITIES[name])
            panel.grid()
        _draw(panels[3], x, findings, "averaged_excess", "average of the fast weights", 3)
        entries = {
            n: h for p in panels for h, n in zip(*p.get_legend_handles_labels(), strict=True)
        }
        figure.legend(entries.values(), entries.keys(), loc="outside upper center", ncols=4)
        return figures.svg(figure)


def _draw(
    panel: Axes, x: np.ndarray, findings: Sequence[Finding], name: str, label: str, pen: int
) -> None:
    mean, error = np.array([finding.measured[name] for finding in findings]).T
    if (finite := np.isfinite(mean + error)).any():
        points = x[finite], mean[finite], error[finite]
        panel.errorbar(*points, label=label, marker="o", ms=3, capsize=2, **figures.pen(pen))
