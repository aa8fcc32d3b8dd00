"""Picks each arm's best settings in each scenario, on the validation examples alone."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from auxfed.reports.runs import Run, is_validation
from auxfed.sweeps.spec import Candidate, SweepSpec


def choose(spec: SweepSpec, out: Path, read: Callable[[Path], Run]) -> list[Candidate]:
    """Returns the best of each cell that has validation examples. The first wins a tie."""
    cells = defaultdict(list)
    for candidate in spec.candidates:
        runs = [read(out / candidate.folder(seed)) for seed in spec.tuning_seeds]
        cells[candidate.label.cell].append((candidate, runs))
    best = []
    for rivals in cells.values():
        scored = [(_score(runs), candidate) for candidate, runs in rivals]
        scored = [(score, candidate) for score, candidate in scored if not math.isnan(score)]
        if scored and any(_is_validated(run) for _, runs in rivals for run in runs):
            best.append(max(scored, key=lambda each: each[0])[1])
    return best


def _is_validated(run: Run) -> bool:
    """A run that diverged at once has no record to show it."""
    return bool(run.settings["data.validation_fraction"]) or any(map(is_validation, run.columns))


def _score(runs: list[Run]) -> float:
    """Returns the seeds' mean validation score, signed so that more is better.

    It is −∞ if a seed diverged, and NaN if the metric is undefined.
    """
    if any(run.status != "finished" for run in runs):
        return -math.inf
    metric = runs[0].judged_by
    sign = 1 if runs[0].rises(metric) else -1
    return sign * statistics.fmean(run.final(metric) for run in runs)
