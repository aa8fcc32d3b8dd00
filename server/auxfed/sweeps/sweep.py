"""Runs a sweep's experiments on one pool of workers, and picks each arm's best."""

import math
import statistics
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from auxfed.backends.opening import coordinating
from auxfed.config.resuming import with_implied
from auxfed.monitor.wording import summarise
from auxfed.preparation.data import Objects
from auxfed.reports import tables
from auxfed.reports.grouping import grouped
from auxfed.reports.page import write_report
from auxfed.reports.runs import Group, Run, is_share, on_test
from auxfed.reports.table import Estimate
from auxfed.runs.driver import Options
from auxfed.storage import files
from auxfed.storage.folder import ENDED, RunFolder
from auxfed.storage.manifest import Manifest
from auxfed.sweeps.checks import Checker, Plan, given_settings, has_own_readers
from auxfed.sweeps.readings import Readings
from auxfed.sweeps.result import Entry, SweepResult
from auxfed.sweeps.spec import Candidate, SweepSpec
from auxfed.sweeps.tasks import Shared, SweepRun
from auxfed.sweeps.workers import Workers
from auxfed_common.terminal import say
from auxfed_common.usercode import bundle


def run_sweep(
    spec: SweepSpec,
    out: Path | None,
    objects: Objects | None = None,
    allow_changes: bool = False,
    progress: bool = True,
) -> SweepResult:
    """Runs whatever `out` doesn't hold yet. Without it, the runs go in a temporary folder."""
    scratch = None if out else tempfile.TemporaryDirectory(prefix="auxfed-")
    folder, datasets = RunFolder(scratch.name if scratch else str(out)), Readings(objects)
    tell = say if progress else lambda _: None
    if not (earlier := Manifest.read(folder.path)):
        folder.check_unused()
    with coordinating(spec.candidates[0].experiment) as code, ExitStack() as stack:
        checker = Checker(folder.path, earlier or Manifest(), datasets, allow_changes)
        plans = checker.plans(spec)
        stack.enter_context(folder.locked())
        options = Options(allow_changes=allow_changes)
        runner = _Runner(folder.path, spec, plans, datasets, options, code, stack, tell)
        stale = [run for plan in plans.values() for run in plan.stale]
        set_aside(stale, folder.path, runner.manifest, tell)
        runner.run((c, seed) for c in spec.candidates for seed in spec.tuning_seeds)
        best = _choose(spec, folder.path, runner.read)
        runner.run((c, seed) for c in best.values() for seed in spec.seeds)
        manifest = runner.manifest
        manifest.best |= {arm: [c.folder(seed) for seed in spec.seeds] for arm, c in best.items()}
        manifest.write(folder.path)
    _conclude(folder, manifest, best, runner.read, tell)
    entries = []
    for candidate in spec.candidates:
        chosen = best.get(candidate.arm) is candidate
        for seed in spec.seeds if chosen else spec.tuning_seeds:
            run = runner.read(folder.path / candidate.folder(seed))
            entries.append(Entry(candidate.arm, candidate.varied, seed, chosen, run))
    varied = {arm: candidate.varied for arm, candidate in best.items()}
    return SweepResult(folder.path, varied, entries, datasets.objects, scratch)


class _Runner:
    """Runs a sweep's runs on one set of workers, which last as long as `stack`."""

    def __init__(
        self,
        out: Path,
        spec: SweepSpec,
        plans: dict[str, Plan],
        datasets: Readings,
        options: Options,
        code: Path,
        stack: ExitStack,
        tell: Callable[[str], object],
    ) -> None:
        self.manifest = Manifest.read(out) or Manifest()
        self._out, self._spec, self._plans, self._datasets = out, spec, plans, datasets
        self._options, self._code, self._stack, self._tell = options, code, stack, tell
        self._workers: Workers | None = None
        self.read = cache(Run.read)
        """Reads a run that is over."""

    def run(self, wanted: Iterable[tuple[Candidate, int]]) -> None:
        """Runs those of these candidates and seeds that aren't over."""
        runs = [self._enlist(candidate, seed) for candidate, seed in wanted]
        self.manifest.write(self._out)
        due = [run for run in runs if not is_over(run.path)]
        if not due:
            return
        done = len(runs) - len(due)
        self._tell(f"{len(due)} runs to do; {done} are done already, in {self._out}")
        if self._workers is None:
            settings, most = (
                due[0].experiment.execution,
                len(self._spec.candidates) * len(self._spec.seeds),
            )
            self._workers = Workers(settings, bundle(self._code), most, self._stack)
        datasets = {run.source: self._datasets.read(run.experiment) for run in due if run.source}
        shared = Shared(datasets, self._datasets.warnings, self._datasets.objects)
        outcomes = zip(due, self._workers.run(shared, due), strict=True)
        for number, (run, sent) in enumerate(outcomes, 1):
            for name in sorted(sent, key="run.json".__eq__):  # last, as it says that a run is whole
                (run.path / name).parent.mkdir(parents=True, exist_ok=True)
                files.write_bytes(run.path / name, sent[name])
            ended = self.read(run.path)
            self._tell(f"{number}/{len(due)}  {outcome_of(ended)}")

    def _enlist(self, candidate: Candidate, seed: int) -> SweepRun:
        """Adds a run to the manifest, and returns what a worker needs to start or resume it."""
        asked, plan = candidate.seeded(seed), self._plans[candidate.stem]
        folder = RunFolder(self._out / candidate.folder(seed))
        code = plan.code
        implied = plan.implied
        if folder.metadata_file.exists():  # any edit is known not to concern it
            about = folder.metadata()
            code = {key: about["fingerprints"][key] for key in code}
            implied = about["implied_settings"]
        self.manifest.runs[folder.path.name] = given_settings(asked)
        experiment, inherited = with_implied(asked, implied), plan.inherited
        options = replace(
            self._options, code=code, inherited=inherited, implied=implied, accepted=plan.accepted
        )
        source = None if has_own_readers(inherited) else self._datasets.key(experiment)
        return SweepRun(experiment, folder.path, source, options)


def set_aside(
    stale: list[RunFolder], out: Path, manifest: Manifest, tell: Callable[[str], object]
) -> None:
    """Moves runs out of the sweep, into a new folder inside its own."""
    if not stale:
        return
    kept = Path(tempfile.mkdtemp("", "replaced-", out))
    names = {r.path.name for r in stale}
    for run in stale:
        run.path.rename(kept / run.path.name)
    manifest.runs = {name: each for name, each in manifest.runs.items() if name not in names}
    manifest.best = {arm: own for arm, own in manifest.best.items() if names.isdisjoint(own)}
    manifest.write(out)
    tell(f"{len(stale)} runs had other settings or code, and are now in {kept}")


def outcome_of(run: Run) -> str:
    """Returns a line on a run that has ended."""
    if run.status != "finished":
        return f"{run.path.name}  {run.status}"
    latest = {name: values[run.shown_round - 1] for name, values in run.columns.items()}
    last = summarise({name: value for name, value in latest.items() if not math.isnan(value)})
    return f"{run.path.name}  {last}"


def write_summary(folder: RunFolder, manifest: Manifest, read: Callable[[Path], Run]) -> None:
    """Writes a sweep's summary.csv and its report."""
    paths = (folder.path / name for name in manifest.runs)
    table = tables.results(grouped(read(path) for path in paths if is_over(path)))
    files.write_text(folder.path / "summary.csv", table.csv())
    write_report([folder.path], folder.report_file)


def is_over(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.metadata_file.exists() and folder.metadata()["status"] in ENDED


def _choose(spec: SweepSpec, out: Path, read: Callable[[Path], Run]) -> dict[str, Candidate]:
    """Returns each arm's best, by its mean validation score. A diverged seed rules one out."""
    best: dict[str, tuple[float, Candidate]] = {}
    if not all(candidate.experiment.data.validation_fraction for candidate in spec.candidates):
        return {}
    for candidate in spec.candidates:
        runs = [read(out / candidate.folder(seed)) for seed in spec.tuning_seeds]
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
    folder: RunFolder,
    manifest: Manifest,
    best: dict[str, Candidate],
    read: Callable[[Path], Run],
    tell: Callable[[str], object],
) -> None:
    write_summary(folder, manifest, read)
    tell(
        "\nBest on the validation split:"
        if best
        else "\nTo have the best settings picked, set data.validation_fraction, and select by a "
        "metric that is defined on those examples."
    )
    for arm, candidate in best.items():
        group = Group(arm, [read(folder.path / name) for name in manifest.best[arm]], {})
        judged_by = group.runs[0].judged_by
        shown = [m for m in (on_test(judged_by), judged_by) if group.has(m)]
        scores = (
            f"{m.replace('_', ' ')} {Estimate.of(group.finals(m), is_share(m))}" for m in shown
        )
        failures = {run.status for run in group.runs} - {"finished"}
        tell(f"  {arm}: {candidate.describe()}  {', '.join(sorted(failures) or scores)}")
    tell(f"The report is {folder.report_file}")
