"""The mixing matrix of one exchange on a graph."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from torch import Tensor

from auxfed.network.trace import Numbers
from auxfed_client.data.partition import Indices

ByNode = Callable[[int], Tensor]
"""Gives each node's value."""


class Mixing:
    """Metropolis weights, for nodes that weigh q_i: W_ij = q_j/max(Q_i, Q_j) on each link.

    Q_i is the weight of i and its neighbours, and the rest of a row is on the diagonal. So each row
    sums to one, and mixing keeps Σ q_i·x_i. With equal weights, W_ij = 1/(1 + the larger degree).
    The `nodes` are sorted, and so are the links' `targets`.
    """

    def __init__(self, nodes: Indices, q: Numbers, sources: Indices, targets: Indices) -> None:
        j, i, n = nodes.searchsorted(sources), nodes.searchsorted(targets), len(nodes)
        around = q + np.bincount(i, q[j], n)
        weights = q[j] / np.maximum(around[i], around[j])
        self._nodes, self._sources, self._weights = nodes.tolist(), sources, weights
        self._diagonal = (1 - np.bincount(i, weights, n)).tolist()
        self._starts = i.searchsorted(np.arange(n + 1)).tolist()
        self._is_complete = len(sources) == n * (n - 1)

    def __call__(self, value_of: ByNode) -> Iterator[Tensor]:
        """Yields Σ_j W_ij·value_of(j) for each node i, as a new tensor."""
        rows = zip(self._nodes, self._diagonal, pairwise(self._starts), strict=True)
        total = None
        for node, own, (start, stop) in rows:
            if total is None or not self._is_complete:  # whose rows are all the same
                total = value_of(node) * own
                links = self._sources[start:stop].tolist(), self._weights[start:stop].tolist()
                for neighbour, weight in zip(*links, strict=True):
                    total.add_(value_of(neighbour), alpha=weight)
            yield total.clone() if self._is_complete else total

    def towards(self, value_of: ByNode, known: ByNode | None, rate: float) -> Iterator[Tensor]:
        """Yields v_i + rate·Σ_j W_ij·(u_j − u_i), where u is v as it is `known` to neighbours."""
        if known is None and rate == 1:
            return self(value_of)
        u = known or value_of
        each = zip(self._nodes, self(u), strict=True)
        return (value_of(i).add(mixed.sub_(u(i)), alpha=rate) for i, mixed in each)
