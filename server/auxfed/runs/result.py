"""What a run gives back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from auxfed.config.experiment import Experiment
from auxfed.runs.clients import Roster
from auxfed.runs.models import Models
from auxfed_client.data.scaling import Scaling
from auxfed_common.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

Lines = Callable[[], Iterable[dict[str, Any]]]


@dataclass(frozen=True, eq=False)
class Result:
    """What a run gives back.

    Attributes:
        experiment: The experiment, with every default filled in.
        status: finished, or else stopped or diverged. `load` may also find running, failed, or
            untrained, which means that no round had an update.
        out: The run's folder, if it had one.
        classes: The label that each of a classifier's outputs stands for.
        warnings: Each warning that was given during the run.
    """

    experiment: Experiment = field(repr=False)
    status: str
    out: Path | None
    classes: list[Any] | None = field(repr=False)
    warnings: list[str] = field(repr=False)
    _records: Lines = field(repr=False)
    _client_scores: Lines = field(repr=False)
    _roster: Roster = field(repr=False)
    _scaling: Callable[[], Scaling] = field(repr=False)
    _models: Models = field(repr=False)
    _state: dict[Any, Tensor] | None = field(repr=False)

    @cached_property
    def state(self) -> dict[Any, Tensor]:
        """The algorithm's tensors on the coordinator, after the last round."""
        if self._state is None:
            raise InputError(
                "The algorithm's state is in the run's checkpoint, which is missing or behind its "
                "records. If the run was interrupted, resume it"
            )
        return {name: value.clone() for name, value in self._state.items()}

    @cached_property
    def model(self) -> nn.Module:
        """The global model, on the CPU, in evaluation mode.

        Any personal weights in it are untrained: see `client_model`.
        """
        return self._models.model(None, best=False)

    @cached_property
    def preprocess(self) -> Callable[[Tensor], Tensor]:
        """Casts and normalises a batch of raw inputs as the run did."""
        return self._scaling()

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """One record for each round, as metrics.jsonl was when the run returned."""
        return list(self._records())

    @property
    def best_round(self) -> int | None:
        """The round that `evaluation.select` picked, if it picked any."""
        return self._models.best_round

    @cached_property
    def best_model(self) -> nn.Module | None:
        """`model`, as it was after `best_round`."""
        return self._models.model(None, best=True) if self.best_round else None

    def client_model(self, client: int | str, best: bool = False) -> nn.Module:
        """Returns a client's own model, without any fine-tuning or the algorithm's `personalise`.

        Args:
            client: Its number, or its name.
            best: Whether to give the model of `best_round`, in place of the last.
        """
        number = self._roster.number(client)
        return self._models.model(number, best) if best or self._models.personal else self.model

    def weights(self, client: int | str | None = None, best: bool = False) -> dict[str, Tensor]:
        """Returns a model's tensors in the order of their names, as `model.save` has them.

        Unlike a module, they need none of the code or the objects that the run was given.

        Args:
            client: A client's number or name, for its own model in place of the global one.
            best: Whether to give those of `best_round`, in place of the last.
        """
        return self._models.weights(None if client is None else self._roster.number(client), best)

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
        lists = {name: values for name, values in line.items() if isinstance(values, list)}
        scores = _numeric(pd.DataFrame(lists), but=[])
        return table.assign(round=line["round"]).merge(scores, how="left", on="client")


def _numeric(table: "pd.DataFrame", but: Sequence[str]) -> "pd.DataFrame":
    """Turns a column that holds only nulls into NaN, as the others' nulls are."""
    nulls = table.select_dtypes(object).columns.difference(but)
    return table.astype(dict.fromkeys(nulls, float))
