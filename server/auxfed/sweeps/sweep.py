"""Plays a plan's runs on one pool of workers, and picks each arm's best."""

import math
import statistics
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from auxfed.backends.base import Backend
from auxfed.backends.pool import coordinating, open_pool
from auxfed.config.resuming import decisive
from auxfed.monitor.wording import summarise
from auxfed.preparation import data as preparing
from auxfed.preparation.data import Objects
from auxfed.preparation.setup import prepare
from auxfed.reports import tables
from auxfed.reports.page import write_report
from auxfed.reports.runs import Run, grouped, is_score
from auxfed.reports.table import Estimate
from auxfed.runs import metadata as metadata
from auxfed.storage import files
from auxfed.storage.folder import RunFolder
from auxfed.storage.manifest import Manifest
from auxfed.sweeps.spec import Candidate, SweepSpec
from auxfed.sweeps.tasks import SweepRun, play
from auxfed_client.data.examples import digest
from auxfed_common.errors import InputError

_OVER = ("finished", "diverged")


def sweep(spec: SweepSpec, out: Path, allow_changes: bool = False) -> None:
    """Runs whatever `out` doesn't hold yet."""
    folder = RunFolder(out)
    if not Manifest.read(folder.path):
        folder.check_unused()
    with coordinating(spec.candidates[0].experiment) as code, ExitStack() as stack:
        datasets = preparing.Datasets()
        _rehearse(spec, datasets)
        stack.enter_context(folder.locked())
        runner = _Runner(folder.path, spec, datasets, code, stack, allow_changes)
        runner.play((c, seed) for c in spec.candidates for seed in spec.tuning_seeds)
        best = _choose(spec, folder.path)
        runner.play((c, seed) for c in best.values() for seed in spec.seeds)
        manifest = runner.manifest
        manifest.best |= {arm: [c.folder(seed) for seed in spec.seeds] for arm, c in best.items()}
        manifest.write(folder.path)
    _conclude(folder, manifest, best)


def _rehearse(spec: SweepSpec, datasets: preparing.Datasets) -> None:
    """Prepares each distinct set-up, so that a bad value doesn't wait for its run's turn."""
    harmless: Any = {"outer": True, "local": {"lr"}, "algorithm": {"a", "mu", "beta", "form"}}
    distinct = {c.experiment.model_dump_json(exclude=harmless): c for c in spec.candidates}
    for experiment in (candidate.seeded(spec.seeds[0]) for candidate in distinct.values()):
        prepare(experiment, Objects(), datasets.read(experiment))


class _Runner:
    def __init__(
        self,
        out: Path,
        spec: SweepSpec,
        datasets: preparing.Datasets,
        code: Path,
        stack: ExitStack,
        allow_changes: bool,
    ) -> None:
        self.manifest = Manifest.read(out) or Manifest()
        self._out, self._plan, self._datasets = out, spec, datasets
        self._code, self._stack, self._allow_changes = code, stack, allow_changes
        self._pool: Backend | None = None

    def play(self, wanted: Iterable[tuple[Candidate, int]]) -> None:
        trials = [self._trial(candidate, seed) for candidate, seed in wanted]
        self.manifest.write(self._out)
        due = [trial for trial in trials if not _is_over(trial.path)]
        if not due:
            return
        done = len(trials) - len(due)
        print(f"{len(due)} runs to play; {done} are done already, in {self._out}", flush=True)
        if self._pool is None:
            runs = len(self._plan.candidates) * len(self._plan.seeds)
            self._pool = self._stack.enter_context(open_pool(due[0].experiment, self._code, runs))
        datasets = {trial.source: self._datasets.read(trial.experiment) for trial in due}
        outcomes = zip(due, self._pool.map(play, datasets, due), strict=True)
        for number, (trial, sent) in enumerate(outcomes, 1):
            for name in sorted(
                sent, key=lambda name: name == "run.json"
            ):  # it marks a run as whole
                (trial.path / name).parent.mkdir(parents=True, exist_ok=True)
                files.write_bytes(trial.path / name, sent[name])
            run = Run.read(trial.path)
            last = summarise({name: values[-1] for name, values in run.columns.items()})
            outcome = last if run.status == "finished" else run.status
            print(f"{number}/{len(due)}  {trial.path.name}  {outcome}", flush=True)

    def _trial(self, candidate: Candidate, seed: int) -> SweepRun:
        experiment, name = candidate.seeded(seed), candidate.folder(seed)
        splits, folder = self._datasets.read(experiment).splits(), RunFolder(self._out / name)
        mark = digest(decisive(experiment), *(split.fingerprint() for split in splits.values()))
        if folder.metadata_file.exists():
            if self.manifest.runs.get(name, mark) != mark:
                raise InputError(f"{folder.path} has other settings or data. Choose another --out")
            if not self._allow_changes and (
                edited := metadata.edited(folder.metadata(), self._code)
            ):
                raise InputError(
                    f"{edited[0]} has changed since {folder.path} was run. To mix their results, "
                    "pass --allow-changes"
                )
        self.manifest.runs[name] = mark
        return SweepRun(
            experiment, folder.path, self._datasets.key(experiment), self._allow_changes
        )


def _is_over(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.metadata_file.exists() and folder.metadata()["status"] in _OVER


def _choose(spec: SweepSpec, out: Path) -> dict[str, Candidate]:
    """For each arm, the best mean on the validation split. A seed that diverged rules one out."""
    best: dict[str, tuple[float, Candidate]] = {}
    if not all(candidate.experiment.data.validation_fraction for candidate in spec.candidates):
        return {}
    for candidate in spec.candidates:
        runs = [Run.read(out / candidate.folder(seed)) for seed in spec.tuning_seeds]
        classifies = "validation_accuracy" in runs[0].columns
        metric = "validation_accuracy" if classifies else "validation_loss"
        score = statistics.fmean(run.final(metric) for run in runs) * (
            1 if is_score(metric) else -1
        )
        score = -math.inf if math.isnan(score) else score
        if candidate.arm not in best or score > best[candidate.arm][0]:
            best[candidate.arm] = score, candidate
    return {arm: candidate for arm, (_, candidate) in best.items()}


def _conclude(folder: RunFolder, manifest: Manifest, best: dict[str, Candidate]) -> None:
    paths = (folder.path / name for name in manifest.runs)
    table = tables.results(grouped(Run.read(path) for path in paths if _is_over(path)))
    files.write_text(folder.path / "summary.csv", table.csv())
    write_report([folder.path], folder.report_file)
    print(
        "\nBest on the validation split:"
        if best
        else "\nTo have the best settings picked, set data.validation_fraction."
    )
    for arm, candidate in best.items():
        (group,) = grouped(Run.read(folder.path / name) for name in manifest.best[arm])
        metric = "test_accuracy" if group.has("test_accuracy") else "test_loss"
        result = f"{metric.replace('_', ' ')} {Estimate.of(group.finals(metric), is_score(metric))}"
        diverged = any(run.status == "diverged" for run in group.runs)
        print(f"  {arm}: {candidate.describe()}  {'diverged' if diverged else result}")
    print(f"The report is {folder.report_file}")
