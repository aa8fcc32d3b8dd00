"""What a run gives back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from auxfed.config.experiment import Experiment
from auxfed.coordinator.selection import best_state
from auxfed.coordinator.state import State
from auxfed.coordinator.store import ClientStore
from auxfed.preparation.export import Exporter
from auxfed.runs.clients import Roster
from auxfed.runs.models import Models
from auxfed_client.workers.job import Job
from auxfed_common.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

Lines = Callable[[], Iterable[dict[str, Any]]]


@dataclass(frozen=True)
class Result:
    """What a run gives back.

    Attributes:
        model: The model at the slow weights, on the CPU, in evaluation mode. Any personal weights
            in it are untrained: see `client_model`.
        experiment: The experiment, with every default filled in.
        status: finished, or else stopped or diverged. `load` may also find running or failed.
        out: The run's folder, if it had one.
        classes: The label that each of a classifier's outputs stands for.
        preprocess: Casts and normalises a batch of raw inputs as the run did.
    """

    model: nn.Module = field(repr=False)
    experiment: Experiment = field(repr=False)
    status: str
    out: Path | None
    classes: list[Any] | None = field(repr=False)
    preprocess: Callable[[Tensor], Tensor] = field(repr=False)
    _records: Lines = field(repr=False)
    _client_scores: Lines = field(default=list, repr=False, compare=False)
    _roster: Roster = field(default_factory=Roster, repr=False, compare=False)
    _models: Models | None = field(default=None, repr=False, compare=False)

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """One record for each round, as metrics.jsonl was when the run returned."""
        return list(self._records())

    @property
    def best_round(self) -> int | None:
        """The round that `evaluation.select` picked, if it picked any."""
        return self._models.best.round if self._models and self._models.best else None

    @cached_property
    def best_model(self) -> nn.Module | None:
        """`model`, as it was after `best_round`."""
        return self._models.model(None, best=True) if self._models and self.best_round else None

    def client_model(self, client: int | str, best: bool = False) -> nn.Module:
        """Returns a client's own model, without any fine-tuning.

        Args:
            client: Its number, or its name.
            best: Whether to give the model of `best_round`, in place of the last.
        """
        number = self._roster.number(client)
        if self._models is None and best:
            raise InputError("evaluation.select: this run has picked no best round")
        return self._models.model(number, best) if self._models else self.model

    def frame(self) -> "pd.DataFrame":
        """Returns `history` as a table, with a row for each round."""
        import pandas as pd

        return _numeric(pd.DataFrame(self.history), but=["clients", "skipped"])

    def clients(self, round: int | None = None) -> "pd.DataFrame":
        """Returns a table with a row for each client: its name, its examples and its scores.

        Args:
            round: An evaluated round, such as `best_round`. By default it is the last.
        """
        import pandas as pd

        scored = {line["round"]: line for line in self._client_scores()}
        if round is not None and round not in scored:
            hint = "" if self.experiment.evaluation.by_client else " Set evaluation.by_client."
            raise InputError(f"The clients weren't scored in round {round}.{hint}")
        table = pd.DataFrame(self._roster.columns())
        if not scored:
            return table
        line = scored[round or max(scored)]
        scores = _numeric(pd.DataFrame(line), but=[]).drop(columns="round")
        scores = scores.drop(columns="by_labels", errors="ignore")
        return table.assign(round=line["round"]).merge(scores, how="left", on="client")


def _numeric(table: "pd.DataFrame", but: Sequence[str]) -> "pd.DataFrame":
    """Turns a column that holds only nulls into NaN, as the others' nulls are."""
    nulls = table.select_dtypes(object).columns.difference(but)
    return table.astype(dict.fromkeys(nulls, float))


def result_of(
    experiment: Experiment,
    job: Job,
    exporter: Exporter,
    state: State,
    *,
    status: str,
    out: Path | None,
    records: Lines,
    client_scores: Lines,
    rows: ClientStore | None,
    best: State | None = None,
) -> Result:
    """Returns the result of a run that has got to `state`. `rows` has the clients' models."""
    model, best, models = exporter.model(state), best or best_state(state), None
    if best or job.has_personal_models:
        last = State(state.round, state.x, state.buffers, {}, personal=state.personal)
        models = Models(exporter, last, best, job.has_personal_models, rows)
    about = experiment, status, out, job.data.classes, job.scaling
    return Result(model, *about, records, client_scores, Roster.of(job), models)
