"""Runs a sweep's experiments on one pool of workers."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from auxfed.config.resuming import with_implied
from auxfed.monitor.wording import summarise
from auxfed.reports.runs import Run
from auxfed.runs.driver import Options
from auxfed.storage import files
from auxfed.storage.folder import RunFolder
from auxfed.sweeps.checks import Plan, has_own_readers
from auxfed.sweeps.listing import Tell, is_over
from auxfed.sweeps.readings import Readings
from auxfed.sweeps.spec import Candidate, SweepSpec
from auxfed.sweeps.tasks import Shared, SweepRun
from auxfed.sweeps.workers import Workers
from auxfed_common.usercode import bundle


class Runner:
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
        tell: Tell,
    ) -> None:
        self._out, self._spec, self._plans, self._datasets = out, spec, plans, datasets
        self._options, self._code, self._stack, self._tell = options, code, stack, tell
        self._workers: Workers | None = None
        self.read = cache(Run.read)
        """Reads a run that is over."""

    def run(self, wanted: Iterable[tuple[Candidate, int]]) -> None:
        """Runs those of these candidates and seeds that aren't over."""
        runs = [self._task(candidate, seed) for candidate, seed in wanted]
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

    def _task(self, candidate: Candidate, seed: int) -> SweepRun:
        """Returns what a worker needs to start or resume a run."""
        asked, plan = candidate.seeded(seed), self._plans[candidate.stem]
        folder = RunFolder(self._out / candidate.folder(seed))
        code = plan.code
        implied = plan.implied
        if folder.metadata_file.exists():  # any edit is known not to concern it
            about = folder.metadata()
            code = {key: about["fingerprints"][key] for key in code}
            implied = about["implied_settings"]
        experiment, inherited = with_implied(asked, implied), plan.inherited
        options = replace(
            self._options, code=code, inherited=inherited, implied=implied, accepted=plan.accepted
        )
        source = None if has_own_readers(inherited) else self._datasets.key(experiment)
        return SweepRun(experiment, folder.path, source, options)


def outcome_of(run: Run) -> str:
    """Returns a line on a run that has ended."""
    if run.status != "finished":
        return f"{run.path.name}  {run.status}"
    latest = {name: values[run.shown_round - 1] for name, values in run.columns.items()}
    last = summarise({name: value for name, value in latest.items() if not math.isnan(value)})
    return f"{run.path.name}  {last}"
