"""Picks each arm's best settings in each scenario, on the validation examples alone."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from auxfed.reports.runs import Run, is_validation
from auxfed.storage.manifest import Label, Manifest, run_name, seed_of, stem_of
from auxfed.sweeps.listing import earlier_rivals, is_over
from auxfed.sweeps.spec import Candidate, SweepSpec
from auxfed.sweeps.stored import Stored, given_settings


class Rival(NamedTuple):
    """One combination of settings in a cell, with the seeds that it has run."""

    stem: str
    label: Label
    seeds: list[int]
    candidate: Candidate | None
    """None if only an earlier command named it, so that it can't be given more seeds."""

    def runs(self, spec: SweepSpec) -> list[str]:
        """Returns the names of its runs, once it has been chosen."""
        seeds = [*spec.seeds, *self.seeds] if self.candidate else self.seeds
        return [run_name(self.stem, seed) for seed in dict.fromkeys(seeds)]


def choose(spec: SweepSpec, stored: Stored, out: Path, read: Callable[[Path], Run]) -> list[Rival]:
    """Returns the best of each cell that has validation examples. The first wins a tie.

    Rivals are scored on the tuning seeds that they all have or, without any, each on its own.
    """
    best, later = [], {*spec.seeds} - {*spec.tuning_seeds}
    for rivals in _cells(spec, stored, out):
        common = set.intersection(*({*rival.seeds} for rival in rivals)) - later
        runs = [
            [read(out / run_name(rival.stem, seed)) for seed in sorted(common) or rival.seeds]
            for rival in rivals
        ]
        scored = [
            (_score(own), rival)
            for own, rival in zip(runs, rivals, strict=True)
            if rival.candidate or _is_comparable(own[0], runs[0][0])
        ]
        scored = [(score, rival) for score, rival in scored if not math.isnan(score)]
        if scored and any(_is_validated(run) for own in runs for run in own):
            best.append(max(scored, key=lambda each: each[0])[1])
    return best


def list_best(best: list[Rival], spec: SweepSpec, manifest: Manifest) -> None:
    """Lists the chosen ones' runs, with every seed."""
    for rival in best:
        for name in rival.runs(spec):
            if rival.candidate and name not in manifest.runs:
                manifest.runs[name] = given_settings(rival.candidate.seeded(seed_of(name)))
            manifest.best.setdefault(rival.label.arm, []).append(name)


def _cells(spec: SweepSpec, stored: Stored, out: Path) -> Iterator[list[Rival]]:
    """Yields each cell's candidates, and then what earlier commands have added to it."""
    manifest = stored.manifest
    seeds, dropped, cells = defaultdict(list), {*manifest.dropped}, defaultdict(list)
    for name in (name for name in manifest.runs if name not in dropped and is_over(out / name)):
        seeds[stem_of(name)].append(seed_of(name))
    for each in spec.candidates:
        cells[each.label.cell].append(Rival(each.stem, each.label, seeds[each.stem], each))
    for stem, label in earlier_rivals(spec, stored).items():
        cells[label.cell] += [Rival(stem, label, seeds[stem], None)] if seeds[stem] else []
    yield from cells.values()


def _is_comparable(one: Run, other: Run) -> bool:
    return (one.problem, one.selection.goal) == (other.problem, other.selection.goal)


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
