"""What a sweep gives back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from auxfed.preparation.data import Objects
from auxfed.reports import tables
from auxfed.reports.comparison import Comparison
from auxfed.reports.output import write_files
from auxfed.reports.runs import Run
from auxfed.reports.study import Entry, Study
from auxfed.runs import loading
from auxfed.runs.result import Result
from auxfed.storage.folder import RunFolder
from auxfed.storage.manifest import NAME
from auxfed_common.errors import InputError, suggestion

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class SweepResult:
    """A sweep's runs, as they were when `sweep` returned or `load_sweep` read them.

    In a sweep with scenarios, each table has a `scenario` beside its `arm`.

    Attributes:
        out: Its folder, which has a folder for each run, summary.csv and report.html.
    """

    out: Path
    _study: Study = field(repr=False)
    _objects: Objects = field(repr=False)
    _scratch: object = field(repr=False, default=None)
    """The temporary folder, which goes when this does."""

    @cached_property
    def best(self) -> dict[Any, dict[str, Any]]:
        """The values that did best on the validation examples, where there are any.

        They are under `best[arm]`, or `best[arm, scenario]` if the sweep has scenarios.
        """
        has_scenarios = self._study.has_scenarios
        return {
            entry.label.cell if has_scenarios else entry.label.arm: entry.chosen
            for entry in self._study.entries
            if entry.chosen is not None
        }

    def frame(self) -> "pd.DataFrame":
        """Returns a table with a row for each run: what was varied, and its final scores.

        Those are the best round's under `evaluation.select`, or else means over the last tenth.
        They are NaN unless its `status` is finished. A run that has yet to begin is `waiting`.
        `best` says whether it has its arm's best settings, and `folder` is for `load_run`.
        `rounds` are those that it ran, so the setting is `planned rounds` if it was varied.
        """
        import pandas as pd

        entries = self._study.entries
        outcomes = pd.DataFrame(_outcome(entry.run) for entry in entries)
        table = pd.concat([self._places(entries), outcomes], axis=1)
        return table.assign(folder=[entry.path for entry in entries])

    def table(self, metric: str | None = None) -> "pd.DataFrame":
        """Returns the paper's table, with a row for each arm's best settings.

        An arm for which nothing was picked has a row for each of its settings. The columns are
        `mean`, `sd`, `seeds`, `status`, `lead`, `settings` and `picked on`. With scenarios each
        has all of them, as in `table["skewed", "mean"]`. There is no mean unless every seed
        finished. `attrs["note"]` has the table's note, with the rule for a lead.

        Args:
            metric: A record's name. By default it is the first test score, such as test_accuracy.
        """
        import pandas as pd

        comparison = Comparison.of(self._study, self._study.metrics([metric] if metric else []))
        cells = pd.DataFrame(comparison.records()).drop(columns="metric").set_index("arm")
        each = {
            scenario: cells[cells["scenario"] == scenario].drop(columns="scenario")
            for scenario in comparison.scenarios
        }
        table = pd.concat(each, axis=1) if self._study.has_scenarios else each[""]
        table = table.reindex(comparison.rows)
        table.attrs["note"] = comparison.note()
        return table

    def curves(self) -> "pd.DataFrame":
        """Returns a table with a row for each evaluation of each run.

        It has the run's arm, varied settings, seed and `best`, then the `round`, the costs so far,
        such as `bytes` and `seconds`, and every metric.
        """
        import pandas as pd

        entries = self._study.entries
        each = {
            at: pd.DataFrame(tables.evaluations(e.run)) for at, e in enumerate(entries) if e.run
        }
        places = self._places(entries)
        if not (each := {at: own for at, own in each.items() if len(own)}):
            return places.iloc[:0]
        values = pd.concat(each).droplevel(1).astype({"round": int})
        return places.join(values, how="inner").reset_index(drop=True)

    def load(
        self, arm: str | None = None, seed: int | None = None, scenario: str | None = None
    ) -> Result:
        """Returns the `Result` of an arm's best settings, or of its only ones.

        Args:
            arm: It may be left out if there is only one.
            seed: By default it is the first.
            scenario: It may be left out if the arm has only one.
        """
        entries = self._study.entries
        arm = _one("arm", arm, [entry.label.arm for entry in entries])
        entries = [entry for entry in entries if entry.label.arm == arm]
        scenario = _one("scenario", scenario, [entry.label.scenario for entry in entries])
        entries = [entry for entry in entries if entry.label.scenario == scenario]
        entries = [entry for entry in entries if entry.chosen is not None] or entries
        if len({entry.candidate for entry in entries}) > 1:
            raise InputError(
                f"No best settings have been picked for {arm}. That takes a finished sweep with "
                "data.validation_fraction, and a metric that is defined there. For any one run, "
                "use `load_run`"
            )
        for entry in entries:
            if seed in (None, entry.seed):
                return self.load_run(entry.path)
        seeds = ", ".join(str(entry.seed) for entry in entries)
        raise InputError(f"seed: {arm} has no seed {seed}. It has {seeds}")

    def load_run(self, folder: str | Path) -> Result:
        """Returns the `Result` of any one run.

        Args:
            folder: Its `folder` in `frame()`, or that folder's name.
        """
        run = RunFolder(self.out / folder)
        if any(entry.path == run.path and not entry.run for entry in self._study.entries):
            raise InputError(f"{run.path} has yet to be run. Repeat the sweep, with the same `out`")
        return loading.load(run, self._objects)

    def report(
        self,
        *out: str | Path,
        metric: str | Sequence[str] = (),
        x: str = "rounds",
        target: float | None = None,
    ) -> None:
        """Writes tables, figures or the page, as `auxfed report` does.

        Args:
            out: The files. Each one's ending picks its format: .tex, .md or .csv for the table,
                .pdf, .png or .svg for the figure, and .html for the page.
            metric: A record's name, or several. By default it is the first test score.
            x: The figure's axis: rounds, bytes, seconds, tokens or epsilon.
            target: A value of the first metric to draw as a line, and whose cost the page shows.
        """
        metrics = [metric] if isinstance(metric, str) else [*metric]
        write_files(self._study, [Path(path).expanduser() for path in out], metrics, x, target)

    def _places(self, entries: Sequence[Entry]) -> "pd.DataFrame":
        import pandas as pd

        varied = pd.DataFrame(
            {"arm": e.label.arm, "scenario": e.label.scenario, **e.label.problem, **e.label.tuned}
            for e in entries
        )
        if not self._study.has_scenarios:
            varied = varied.drop(columns="scenario", errors="ignore")
        return varied.rename(columns={"rounds": "planned rounds"}).assign(
            seed=[entry.seed for entry in entries],
            best=[entry.chosen is not None for entry in entries],
        )


def stored_sweep(folder: RunFolder, objects: Objects) -> SweepResult:
    """Reads a sweep's folder. It takes no lock, reads no data, and writes nothing."""
    if not (folder.path / NAME).is_file():
        hint = ". For one run, use `load`" if folder.metadata_file.exists() else ""
        raise InputError(f"{folder.path}: this is not a sweep's folder, as it has no {NAME}{hint}")
    return SweepResult(folder.path, Study.read([folder.path]), objects)


def _outcome(run: Run | None) -> dict[str, Any]:
    if run is None:
        return {"status": "waiting", "rounds": 0}
    is_final = run.status == "finished"
    scores = {metric: run.final(metric) if is_final else math.nan for metric in run.metrics}
    return {"status": run.status, "rounds": run.rounds} | scores


def _one(what: str, name: str | None, names: Sequence[str]) -> str:
    """Returns the name that was asked for, or else the only one."""
    known = [*dict.fromkeys(names)]
    if name is None and len(known) > 1:
        raise InputError(f"{what}: name one of {', '.join(map(repr, known))}")
    if name is not None and name not in known:
        hint = suggestion(str(name), known) if any(known) else "The sweep has none."
        raise InputError(f"{what}: there is no {name!r}. {hint}")
    return known[0] if name is None else name
