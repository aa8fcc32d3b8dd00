"""Gives the workers each client's own model and examples, a few clients at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from auxfed.backends.base import Backend
from auxfed.coordinator.store import ClientStore
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.workers.client_scores import Scoring, score_clients
from auxfed_client.workers.evaluation import ModelState, Scores, Slice
from auxfed_client.workers.job import Job

ClientScores = dict[str, Any]
"""A line of clients.jsonl: the round, and a list of the clients and of each metric's values."""

PREFIXES = {"test": "personal", "validation": "personal_validation"}
"""How the records of the clients' own examples start."""
_MOST_CLIENTS, _TASK_BYTES = 64, 2**26


@dataclass(frozen=True)
class Owned:
    """A slice, and which of its places are each client's."""

    whole: Slice
    places: Partition

    @classmethod
    def of(cls, whole: Slice, owners: Indices, clients: int) -> "Owned":
        return cls(whole, Partition.of_owners(owners, clients))

    def part(self, client: int) -> list[Slice]:
        """Returns the client's part, if it has one."""
        whole, places = self.whole, self.places.indices(client)
        own = replace(whole, indices=whole.indices[places], weights=whole.weights[places])
        return [own] if len(places) else []


@dataclass(frozen=True)
class ClientScorer:
    """Scores clients one by one. A task has about `task_examples`."""

    job: Job
    backend: Backend
    store: ClientStore
    trained: list[Owned]
    own: list[Owned]
    """These two are as in a `Scoring`."""
    fine_tune_steps: NDArray[np.int64]
    """For each client."""
    task_examples: int

    def __call__(self, model: ModelState) -> tuple[Scores, ClientScores | None]:
        """Returns the pooled tallies, and each client's values."""
        pooled, values = Scores(), dict[int, dict[str, float]]()
        for scores, own in self.backend.map(score_clients, model, self._tasks()):
            pooled += scores
            values |= own
        if not values:
            return pooled, None
        line: ClientScores = {"round": model.round, "client": [*values]}
        for prefix, name in pooled.tallies:
            for kind in (kind for kind in PREFIXES if PREFIXES[kind] == prefix):
                line[f"{kind}_{name}"] = [own.get(f"{prefix}_{name}") for own in values.values()]
        return pooled, line

    def _tasks(self) -> Iterator[list[Scoring]]:
        job, width, task, work = self.job, self.job.models_width, [], 0
        most = min(_MOST_CLIENTS, _TASK_BYTES // max(1, width * job.model.dtype.itemsize))
        sizes = np.sum([each.places.sizes for each in (*self.trained, *self.own)], axis=0)
        for client in np.flatnonzero(sizes).tolist():
            trained, own = (
                [s for o in side for s in o.part(client)] for side in (self.trained, self.own)
            )
            row, steps = (
                self.store.latest(client, width) if width else None,
                int(self.fine_tune_steps[client]),
            )
            task.append(Scoring(client, row, trained, own, steps))
            work += sizes[client] + 3 * steps * job.step_sampler.width(job.partition.sizes[client])
            if work >= self.task_examples or len(task) >= most:
                yield task
                task, work = [], 0
        if task:
            yield task
