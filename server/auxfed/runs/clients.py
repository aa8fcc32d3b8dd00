"""A run's clients: their names, who holds which labels, and how well the model serves each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from auxfed.preparation.fitting import Fitted
from auxfed.preparation.holdings import Holdings
from auxfed.preparation.roles import client_weights
from auxfed_client.data.names import number_of
from auxfed_client.data.partition import Indices
from auxfed_client.workers.problem import Problem

_MOST_CLIENTS, _MOST_LABELS, _MOST_SIZES = 500, 100, 100_000


@dataclass(frozen=True)
class Roster:
    """What the clients are called, and how many examples each has."""

    count: int
    names: list[str] | None
    sizes: Callable[[], Mapping[str, Indices | list[int]]]
    """Gives each client's number of training examples, and of its own held-out ones."""

    @classmethod
    def of(cls, fitted: Fitted | Problem) -> "Roster":
        count, held = len(fitted.partition), fitted.data.own_held_out().items()
        sizes = {f"{kind}_examples": np.bincount(own, minlength=count) for kind, (_, own) in held}
        return cls(count, fitted.data.names, ({"examples": fitted.partition.sizes} | sizes).copy)

    def number(self, client: int | str) -> int:
        return number_of(client, self.names, self.count)

    def columns(self) -> dict[str, Any]:
        """Returns a table's columns. Clients without names are called by their numbers."""
        names = self.names or [*map(str, range(self.count))]
        return {"client": range(self.count), "name": names, **self.sizes()}


def holdings(problem: Problem) -> dict[str, Any]:
    """Returns a run's clients.json."""
    held, roster = Holdings.of(problem.data, problem.partition, _MOST_CLIENTS), Roster.of(problem)
    common = np.sort(np.argsort(-held.counts.sum(0), kind="stable")[:_MOST_LABELS])
    sizes = roster.sizes() if roster.count <= _MOST_SIZES else {}
    return {
        "clients": roster.count,
        "names": roster.names,
        "sizes": {name: np.asarray(each).tolist() for name, each in sizes.items()} or None,
        "labels": [str(held.labels[label]) for label in common],
        "counts": held.counts[:, common].tolist(),
    }


def accuracies(problem: Problem, by_example: NDArray[np.float64]) -> dict[str, Any]:
    """Returns the accuracy on each client, from that on each test example."""
    data, owners = problem.data, problem.data.test_owners
    assert data.test is not None
    labels = data.test.all_targets().numpy() if owners is None and data.classes else None
    clients = range(min(_MOST_CLIENTS, len(problem.partition)))
    masses = (client_weights(problem, client, owners, labels) for client in clients)
    labelled, by_example = ~np.isnan(by_example), np.nan_to_num(by_example)
    weights = (w * labelled if w is not None and (w * labelled).any() else None for w in masses)
    scores = [None if w is None else float(np.average(by_example, weights=w)) for w in weights]
    line = {"client": [*clients], "test_accuracy": scores}
    return line | ({"by_labels": True} if owners is None else {})
