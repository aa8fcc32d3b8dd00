"""A run's clients: their names, who holds which labels, and how well the model serves each."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from auxfed.preparation.holdings import Holdings
from auxfed.preparation.roles import client_weights
from auxfed_client.data.names import number_of
from auxfed_client.data.partition import Indices
from auxfed_client.workers.job import Job

_MOST_CLIENTS, _MOST_LABELS = 500, 100


@dataclass(frozen=True)
class Roster:
    """What the clients are called, and how many examples each has."""

    sizes: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    names: list[str] | None = None
    owners: dict[str, Indices] = field(default_factory=dict)
    """Of the clients' own test and validation examples."""

    @classmethod
    def of(cls, job: Job) -> "Roster":
        owners = {kind: each for kind, (_, each) in job.data.own_held_out().items()}
        return cls(job.partition.sizes, job.data.names, owners)

    def all_names(self) -> list[str]:
        """Returns the clients' names, which are their numbers if the data gives none."""
        return self.names or [*map(str, range(len(self.sizes)))]

    def number(self, client: int | str) -> int:
        return number_of(client, self.names, len(self.sizes))

    def columns(self) -> dict[str, Any]:
        count = len(self.sizes)
        held = {f"{k}_examples": np.bincount(o, minlength=count) for k, o in self.owners.items()}
        return {"client": range(count), "name": self.all_names(), "examples": self.sizes} | held


def holdings(job: Job) -> dict[str, Any]:
    held = Holdings.of(job.data, job.partition, _MOST_CLIENTS)
    common = np.sort(np.argsort(-held.counts.sum(0), kind="stable")[:_MOST_LABELS])
    return {
        "clients": len(job.partition),
        "names": job.data.names,
        "labels": [str(held.labels[label]) for label in common],
        "counts": held.counts[:, common].tolist(),
    }


def accuracies(job: Job, by_example: NDArray[np.float64]) -> dict[str, Any]:
    """Returns the accuracy on each client, from that on each test example."""
    data, owners = job.data, job.data.test_owners
    assert data.test is not None
    labels = data.test.all_targets().numpy() if owners is None and data.classes else None
    clients = range(min(_MOST_CLIENTS, len(job.partition)))
    masses = (client_weights(job, client, owners, labels) for client in clients)
    labelled, by_example = ~np.isnan(by_example), np.nan_to_num(by_example)
    weights = (w * labelled if w is not None and (w * labelled).any() else None for w in masses)
    scores = [None if w is None else float(np.average(by_example, weights=w)) for w in weights]
    line = {"client": [*clients], "test_accuracy": scores}
    return line | ({"by_labels": True} if owners is None else {})
