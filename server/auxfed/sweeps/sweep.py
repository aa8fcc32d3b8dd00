"""A sweep from start to end: check what is stored, run what is new, pick the best and report."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from auxfed.backends.opening import coordinating
from auxfed.preparation.data import Objects
from auxfed.reports import tables
from auxfed.reports.naming import describe
from auxfed.reports.page import write_report
from auxfed.reports.runs import Group, Run, is_share, on_test
from auxfed.reports.study import Study
from auxfed.reports.table import Estimate
from auxfed.runs.driver import Options
from auxfed.storage import files
from auxfed.storage.folder import RunFolder
from auxfed.storage.manifest import Manifest
from auxfed.sweeps.checks import Checker
from auxfed.sweeps.choosing import Rival, choose, list_best
from auxfed.sweeps.listing import Tell, list_tuning, set_aside
from auxfed.sweeps.readings import Readings
from auxfed.sweeps.result import SweepResult
from auxfed.sweeps.runner import Runner
from auxfed.sweeps.spec import SweepSpec
from auxfed.sweeps.stored import Stored
from auxfed_common.errors import InputError, suggestion
from auxfed_common.terminal import say


def run_sweep(
    spec: SweepSpec,
    out: Path | None,
    objects: Objects | None = None,
    allow_changes: bool = False,
    rerun: Sequence[str] = (),
    progress: bool = True,
) -> SweepResult:
    """Runs whatever `out` doesn't hold yet. Without it, the runs go in a temporary folder."""
    arms = [*dict.fromkeys(candidate.arm for candidate in spec.candidates)]
    for arm in (arm for arm in rerun if arm not in arms):
        raise InputError(f"`rerun`: the sweep has no arm {arm!r}. {suggestion(str(arm), arms)}")
    scratch = None if out else tempfile.TemporaryDirectory(prefix="auxfed-")
    folder, datasets = RunFolder(scratch.name if scratch else str(out)), Readings(objects)
    tell = say if progress else lambda _: None
    with coordinating(spec.candidates[0].experiment) as code, ExitStack() as stack:
        if is_new := not Manifest.read(folder.path):
            folder.check_unused()
        else:
            stack.enter_context(folder.locked())
        stored = Stored(folder.path, manifest := Manifest.read(folder.path) or Manifest())
        placed = stored.placed(spec)
        each, stale = Checker(stored, datasets, allow_changes).plans(placed, rerun)
        edited = {candidate.arm for candidate in placed.candidates if candidate.stem in stale}
        spec = stored.renewed(placed, spec, stale)
        plans = {c.stem: plan for c, plan in zip(spec.candidates, each, strict=True)}
        if is_new:  # only now, so that a refused sweep leaves no folder
            stack.enter_context(folder.locked())
            folder.check_unused()
        if resumed := [arm for arm in rerun if arm in manifest.rerunning and arm not in edited]:
            tell(f"Going on with the unfinished rerun of {', '.join(resumed)}")
        manifest.rerunning = [*dict.fromkeys([*manifest.rerunning, *rerun])]
        _begin(spec, stored, stale, edited, folder.path, tell)

        options = Options(allow_changes=allow_changes)
        runner = Runner(folder.path, spec, plans, datasets, options, code, stack, tell)
        runner.run((c, seed) for c in spec.candidates for seed in spec.tuning_seeds)
        best = choose(spec, stored, folder.path, runner.read)
        list_best(best, spec, manifest)
        manifest.write(folder.path)
        runner.run((c, seed) for *_, c in best if c for seed in spec.seeds)
        unfinished = (arm for arm in manifest.rerunning if arm not in arms)
        manifest.rerunning = [] if spec.is_whole else [*unfinished]
        manifest.write(folder.path)
    study = write_summary(folder, runner.read)
    _tell_best(best, spec, folder, runner.read, tell)
    return SweepResult(folder.path, study, datasets.objects, scratch)


def _begin(
    spec: SweepSpec, stored: Stored, stale: set[str], edited: set[str], out: Path, tell: Tell
) -> None:
    """Sets the runs of the `stale` stems aside, and lists the runs that come first.

    `edited` are those stems' arms.
    """
    manifest = stored.manifest
    set_aside([run for stem in sorted(stale) for run in stored.runs[stem]], out, manifest, tell)
    list_tuning(spec, stored, out, edited)
    manifest.write(out)
    if manifest.dropped:
        tell(
            f"{len(manifest.dropped)} stored runs are of seeds, values, arms or scenarios that "
            "this sweep no longer names. They stay in its folder, and are left out of its results"
        )


def write_summary(folder: RunFolder, read: Callable[[Path], Run]) -> Study:
    """Writes a sweep's summary.csv and its report, and returns the study."""
    study = Study.read([folder.path], read)
    files.write_text(folder.path / "summary.csv", tables.results(study.tried(ended=True)).csv())
    write_report(study, folder.report_file)
    return study


def _tell_best(
    best: list[Rival],
    spec: SweepSpec,
    folder: RunFolder,
    read: Callable[[Path], Run],
    tell: Tell,
) -> None:
    if not best:
        tell(
            "\nTo have the best settings picked, set data.validation_fraction, and select by a "
            "metric that is defined on those examples."
        )
    for scenario in dict.fromkeys(each.label.scenario for each in best):
        tell(f"\nBest on the validation split{f' in {scenario}' if scenario else ''}:")
        for rival in (each for each in best if each.label.scenario == scenario):
            runs, label = [read(folder.path / name) for name in rival.runs(spec)], rival.label
            group, judged_by = Group(label.arm, runs, {}), runs[0].judged_by
            shown = [m for m in (on_test(judged_by), judged_by) if group.has(m)]
            scores = (
                f"{m.replace('_', ' ')} {Estimate.of(group.finals(m), is_share(m))}" for m in shown
            )
            outcome = ", ".join(sorted({run.status for run in runs} - {"finished"}) or scores)
            if edges := spec.at_the_edge(label):
                outcome += f"; at the edge of the grid in {' and '.join(edges)}"
            tell(f"  {label.arm}: {describe(label.tuned, ' ')}  {outcome}")
    tell(f"The report is {folder.report_file}")
