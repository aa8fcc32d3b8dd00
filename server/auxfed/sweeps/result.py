"""What a sweep gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from auxfed.preparation.data import Objects
from auxfed.reports.runs import Run
from auxfed.runs import loading
from auxfed.runs.result import Result
from auxfed.storage.folder import RunFolder
from auxfed_common.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


class Entry(NamedTuple):
    """One of a sweep's runs, and whether it has its arm's best settings."""

    arm: str
    varied: dict[str, Any]
    seed: int
    best: bool
    run: Run


@dataclass(frozen=True)
class SweepResult:
    """What a sweep gives back.

    Attributes:
        out: Its folder, which has a folder for each run, and report.html.
        best: For each arm, the values that did best on the validation examples, if there are any.
    """

    out: Path
    best: dict[str, dict[str, Any]]
    _entries: list[Entry] = field(repr=False)
    _objects: Objects = field(repr=False)
    _scratch: object = field(repr=False)
    """The temporary folder, which goes when this does."""

    def frame(self) -> "pd.DataFrame":
        """Returns a table with a row for each run: what was varied, and its final scores.

        Those are the best round's under `evaluation.select`, or else means over the last tenth.
        """
        import pandas as pd

        settings = pd.DataFrame({"arm": each.arm, **each.varied} for each in self._entries)
        outcomes = pd.DataFrame(
            {"seed": seed, "best": best, "status": run.status, "rounds": run.rounds}
            | {metric: run.final(metric) for metric in run.metrics}
            for _, _, seed, best, run in self._entries
        )
        folders = [each.run.path for each in self._entries]
        return pd.concat([settings, outcomes], axis=1).assign(folder=folders)

    def load(self, arm: str | None = None, seed: int | None = None) -> Result:
        """Returns the `Result` of an arm's best settings, by default with the first seed."""
        if not self.best:
            raise InputError(
                "data.validation_fraction: without it and a metric that is defined there, a "
                "sweep picks no best"
            )
        if arm not in self.best and (arm is not None or len(self.best) > 1):
            raise InputError(f"arm: name one of {', '.join(self.best)}")
        for each in self._entries:
            if each.best and arm in (None, each.arm) and seed in (None, each.seed):
                return loading.load(RunFolder(each.run.path), self._objects)
        raise InputError(f"seed: the sweep has no seed {seed}")
