"""Runs a sweep's experiments on one pool of workers, and picks each arm's best."""

import math
import statistics
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from auxfed.backends.base import Backend
from auxfed.backends.opening import coordinating, open_pool
from auxfed.monitor.wording import summarise
from auxfed.preparation.data import Datasets, Objects
from auxfed.reports import tables
from auxfed.reports.page import write_report
from auxfed.reports.runs import Run, grouped, is_share, on_test
from auxfed.reports.table import Estimate
from auxfed.storage import files
from auxfed.storage.folder import RunFolder
from auxfed.storage.manifest import Manifest
from auxfed.sweeps.checks import check_sweep
from auxfed.sweeps.result import Entry, SweepResult
from auxfed.sweeps.spec import Candidate, SweepSpec
from auxfed.sweeps.tasks import Shared, SweepRun, run_on_worker
from auxfed_common.terminal import say

_OVER = ("finished", "diverged")


def run_sweep(
    spec: SweepSpec,
    out: Path | None,
    objects: Objects | None = None,
    allow_changes: bool = False,
    progress: bool = True,
) -> SweepResult:
    """Runs whatever `out` doesn't hold yet. Without it, the runs go in a temporary folder."""
    scratch = None if out else tempfile.TemporaryDirectory(prefix="auxfed-")
    folder, datasets = RunFolder(scratch.name if scratch else str(out)), Datasets(objects)
    tell = say if progress else lambda _: None
    if not (earlier := Manifest.read(folder.path)):
        folder.check_unused()
    planned = (RunFolder(folder.path / name) for name in (earlier.runs if earlier else ()))
    stored = [each for each in planned if each.metadata_file.exists()]
    with coordinating(spec.candidates[0].experiment) as code, ExitStack() as stack:
        experiments = [c.seeded(spec.seeds[0]) for c in spec.candidates]
        fingerprints = check_sweep(experiments, stored, datasets, allow_changes)
        stack.enter_context(folder.locked())
        shared = Shared({}, datasets.objects, allow_changes, fingerprints)
        runner = _Runner(folder.path, spec, datasets, code, stack, shared, tell)
        runner.run((c, seed) for c in spec.candidates for seed in spec.tuning_seeds)
        best = _choose(spec, folder.path)
        runner.run((c, seed) for c in best.values() for seed in spec.seeds)
        manifest = runner.manifest
        manifest.best |= {arm: [c.folder(seed) for seed in spec.seeds] for arm, c in best.items()}
        manifest.write(folder.path)
    _conclude(folder, manifest, best, tell)
    entries = []
    for candidate in spec.candidates:
        chosen = best.get(candidate.arm) is candidate
        for seed in spec.seeds if chosen else spec.tuning_seeds:
            run = Run.read(folder.path / candidate.folder(seed))
            entries.append(Entry(candidate.arm, candidate.varied, seed, chosen, run))
    varied = {arm: candidate.varied for arm, candidate in best.items()}
    return SweepResult(folder.path, varied, entries, datasets.objects, scratch)


class _Runner:
    """Runs a sweep's runs on one pool, which it opens in `stack` when the first is due."""

    def __init__(
        self,
        out: Path,
        spec: SweepSpec,
        datasets: Datasets,
        code: Path,
        stack: ExitStack,
        shared: Shared,
        tell: Callable[[str], object],
    ) -> None:
        self.manifest = Manifest.read(out) or Manifest()
        self._out, self._spec, self._datasets = out, spec, datasets
        self._code, self._stack, self._shared, self._tell = code, stack, shared, tell
        self._pool: Backend | None = None

    def run(self, wanted: Iterable[tuple[Candidate, int]]) -> None:
        """Runs those of these candidates and seeds that aren't over."""
        runs = [self._enlist(candidate, seed) for candidate, seed in wanted]
        self.manifest.write(self._out)
        due = [run for run in runs if not _is_over(run.path)]
        if not due:
            return
        done = len(runs) - len(due)
        self._tell(f"{len(due)} runs to play; {done} are done already, in {self._out}")
        if self._pool is None:
            most = len(self._spec.candidates) * len(self._spec.seeds)
            pool = open_pool(due[0].experiment.execution, self._code, most)
            self._pool = self._stack.enter_context(pool)
        datasets = {run.source: self._datasets.read(run.experiment) for run in due}
        shared = replace(self._shared, datasets=datasets)
        outcomes = zip(due, self._pool.map(run_on_worker, shared, due), strict=True)
        for number, (run, sent) in enumerate(outcomes, 1):
            for name in sorted(sent, key="run.json".__eq__):  # last, as it says that a run is whole
                (run.path / name).parent.mkdir(parents=True, exist_ok=True)
                files.write_bytes(run.path / name, sent[name])
            ended = Run.read(run.path)
            latest = {name: values[ended.shown_round - 1] for name, values in ended.columns.items()}
            last = summarise({name: v for name, v in latest.items() if not math.isnan(v)})
            outcome = last if ended.status == "finished" else ended.status
            self._tell(f"{number}/{len(due)}  {run.path.name}  {outcome}")

    def _enlist(self, candidate: Candidate, seed: int) -> SweepRun:
        """Adds a run to the manifest, unless its folder holds another."""
        experiment, name = candidate.seeded(seed), candidate.folder(seed)
        if name not in self.manifest.runs:
            self.manifest.runs.append(name)
        return SweepRun(experiment, self._out / name, self._datasets.key(experiment))


def _is_over(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.metadata_file.exists() and folder.metadata()["status"] in _OVER


def _choose(spec: SweepSpec, out: Path) -> dict[str, Candidate]:
    """Returns each arm's best, by its mean validation score. A diverged seed rules one out."""
    best: dict[str, tuple[float, Candidate]] = {}
    if not all(candidate.experiment.data.validation_fraction for candidate in spec.candidates):
        return {}
    for candidate in spec.candidates:
        runs = [Run.read(out / candidate.folder(seed)) for seed in spec.tuning_seeds]
        metric = runs[0].judged_by
        sign = 1 if runs[0].rises(metric) else -1
        score = sign * statistics.fmean(run.final(metric) for run in runs)
        if math.isnan(score) and all(run.status == "finished" for run in runs):
            continue  # the metric is undefined
        score = -math.inf if math.isnan(score) else score
        if candidate.arm not in best or score > best[candidate.arm][0]:
            best[candidate.arm] = score, candidate
    return {arm: candidate for arm, (_, candidate) in best.items()}


def _conclude(
    folder: RunFolder, manifest: Manifest, best: dict[str, Candidate], tell: Callable[[str], object]
) -> None:
    paths = (folder.path / name for name in manifest.runs)
    table = tables.results(grouped(Run.read(path) for path in paths if _is_over(path)))
    files.write_text(folder.path / "summary.csv", table.csv())
    write_report([folder.path], folder.report_file)
    tell(
        "\nBest on the validation split:"
        if best
        else "\nTo have the best settings picked, set data.validation_fraction, and select by a "
        "metric that is defined on those examples."
    )
    for arm, candidate in best.items():
        (group,) = grouped(Run.read(folder.path / name) for name in manifest.best[arm])
        judged_by = group.runs[0].judged_by
        shown = [m for m in (on_test(judged_by), judged_by) if group.has(m)]
        scores = (
            f"{m.replace('_', ' ')} {Estimate.of(group.finals(m), is_share(m))}" for m in shown
        )
        diverged = any(run.status == "diverged" for run in group.runs)
        tell(f"  {arm}: {candidate.describe()}  {'diverged' if diverged else ', '.join(scores)}")
    tell(f"The report is {folder.report_file}")
