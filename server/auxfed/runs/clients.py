"""What clients.json says: who holds which labels, and how well the model serves each client."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from auxfed.preparation.holdings import Holdings
from auxfed.preparation.roles import client_weights
from auxfed_client.workers.job import Job

_MOST_CLIENTS, _MOST_LABELS = 500, 100


def holdings(job: Job) -> dict[str, Any]:
    held = Holdings.of(job.data, job.partition, _MOST_CLIENTS)
    common = np.sort(np.argsort(-held.counts.sum(0), kind="stable")[:_MOST_LABELS])
    return {
        "clients": len(job.partition),
        "labels": [str(held.names[label]) for label in common],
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
    return {
        "scored_on": "labels" if owners is None else "own",
        "accuracy": [
            None if w is None else float(np.average(by_example, weights=w)) for w in weights
        ],
    }
