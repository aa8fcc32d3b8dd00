"""Prints a partition of Fashion-MNIST by NIID-Bench's rule, for `partition.path`.

    python experiments/niid_partition.py SEED [FOLDER OF IDX FILES] > partition.json

Each class is shared out at Dirichlet(0.5), as under `partition.kind: dirichlet`. But a client that
already has its tenth of the examples gets none of the later classes, which skews the labels more.
"""

import json
import sys
from pathlib import Path

import numpy as np

from auxfed_client.data.public import read_mnist

CLIENTS, CONCENTRATION = 10, 0.5


def partition(labels, rng):
    held = [[] for _ in range(CLIENTS)]
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        shares = rng.dirichlet([CONCENTRATION] * CLIENTS)
        shares[[len(own) >= len(labels) / CLIENTS for own in held]] = 0
        ends = (np.cumsum(shares / shares.sum()) * len(rows)).astype(int)
        for own, part in zip(held, np.split(rows, ends[:-1]), strict=True):
            own += part.tolist()
    return held


if __name__ == "__main__":
    seed, *folder = sys.argv[1:]
    data = read_mnist("fashion_mnist", Path(*folder) if folder else None)
    labels = data.train.all_targets().numpy()
    print(json.dumps(partition(labels, np.random.default_rng(int(seed)))))
