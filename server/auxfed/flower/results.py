"""The metrics and the weights that an app keeps in Flower's own objects."""

from collections.abc import Iterator, Mapping
from itertools import islice
from numbers import Real
from typing import Any

from flwr.app import Array, Context
from flwr.server import History, Server
from flwr.serverapp.strategy import Result

_OF_RESULT = {
    "train": "train_metrics_clientapp",
    "evaluate": "evaluate_metrics_clientapp",
    "server": "evaluate_metrics_serverapp",
}
_OF_HISTORY = {
    "train": "metrics_distributed_fit",
    "evaluate": "metrics_distributed",
    "server": "metrics_centralized",
}


def as_number(value: Any) -> float | None:
    """Returns a metric as a float, unless it is text, a list or the like."""
    value = value.item() if getattr(value, "shape", None) == () else value
    return float(value) if isinstance(value, Real) else None


class Results:
    """Follows the `Result`s, the `History`s and the `Server`s that an app makes."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._made: list[Any] = []
        self._taken: dict[tuple[int, str], int] = {}
        """How many entries of each of their logs have been taken."""

    def notice(self, made: Any) -> None:
        self._made.append(made)

    def new_metrics(self) -> tuple[dict[str, float], dict[str, float]]:
        """Returns the metrics added since the last call: those of a round 0, and the others."""
        initial, metrics = dict[str, float](), dict[str, float]()
        for made in self._made:
            for name, round, value in self._entries(made):
                if (number := as_number(value)) is not None:
                    (metrics if round else initial)[name] = number
        latest = {type(made): made for made in self._made}  # the others are over
        with_weights = [made for made in self._made if _arrays_of(made)][-1:]
        self._made = [
            m for m in self._made if any(m is k for k in (*latest.values(), *with_weights))
        ]
        kept = {id(made) for made in self._made}
        self._taken = {key: count for key, count in self._taken.items() if key[0] in kept}
        return initial, metrics

    def arrays(self) -> Mapping[str, Array]:
        """Returns the latest global weights, or nothing if the app keeps them elsewhere."""
        of_workflow: Mapping[str, Array] = self._context.state.array_records.get("parameters", {})
        return next(filter(None, map(_arrays_of, reversed(self._made))), of_workflow)

    def _entries(self, made: Any) -> Iterator[tuple[str, Any, Any]]:
        if isinstance(made, Result):
            for source, attribute in _OF_RESULT.items():
                for round, record in self._new(made, source, getattr(made, attribute).items()):
                    yield from ((f"{source}/{key}", round, v) for key, v in (record or {}).items())
        elif isinstance(made, History):
            logs = {
                "evaluate/loss": made.losses_distributed,
                "server/loss": made.losses_centralized,
            }
            for source, attribute in _OF_HISTORY.items():
                logs = {f"{source}/{k}": v for k, v in getattr(made, attribute).items()} | logs
            for name, entries in logs.items():
                yield from ((name, round, v) for round, v in self._new(made, name, entries))

    def _new(self, made: Any, log: str, entries: Any) -> list[Any]:
        taken, self._taken[id(made), log] = self._taken.get((id(made), log), 0), len(entries)
        return [*islice(reversed(entries), max(0, len(entries) - taken))][::-1]


def _arrays_of(made: Any) -> Mapping[str, Array]:
    if isinstance(made, Server):
        kind, tensors = made.parameters.tensor_type, made.parameters.tensors
        return {str(index): Array("", (), kind, data) for index, data in enumerate(tensors)}
    return made.arrays if isinstance(made, Result) else {}
