"""Undirected graphs, and the usual families of them on the nodes 0 to n − 1."""

import math
from dataclasses import dataclass

import numpy as np

from auxfed.network.trace import Numbers
from auxfed_client.data.partition import Indices

MOST_EDGES = 2_000_000
_SWAPS, _MOST_SWAPS = 10, 10**6
"""How many swaps a random graph tries for each edge, and in all."""


@dataclass(frozen=True)
class Graph:
    """Links between clients. Each edge is two links, one in each direction."""

    sources: Indices
    targets: Indices
    stages: Indices
    """A link is in use in the rounds t for which (t − 1) mod `period` is its stage."""
    period: int
    mbps: Numbers
    latency_seconds: Numbers
    """These two are NaN where the link has none of its own."""

    @classmethod
    def of(
        cls, edges: Indices, stages: Indices | None = None, speeds: Numbers | None = None
    ) -> "Graph":
        """Takes distinct edges, [E, 2], perhaps with each one's stage, or its mbps and latency."""
        stages = np.zeros(len(edges), np.int64) if stages is None else stages
        speeds = np.full((len(edges), 2), np.nan) if speeds is None else speeds
        sources, targets = np.concatenate([edges, edges[:, ::-1]]).T
        order = np.lexsort((sources, targets))
        edge = order % max(1, len(edges))
        period = int(stages.max(initial=0)) + 1
        return cls(sources[order], targets[order], stages[edge], period, *speeds[edge].T)

    @property
    def has_speeds(self) -> bool:
        return not (np.isnan(self.mbps) & np.isnan(self.latency_seconds)).all()

    def links(self, round: int, present: Indices) -> Indices:
        """Returns the places of the round's links between these clients, sorted by target."""
        ends = np.isin(self.sources, present) & np.isin(self.targets, present)
        return np.flatnonzero(ends & (self.stages == (round - 1) % self.period))


def ring(n: int) -> Indices:
    return _distinct(np.arange(n), (np.arange(n) + 1) % n)


def torus_rows(n: int) -> int:
    """Returns the rows of the squarest grid of n nodes."""
    return next(rows for rows in range(math.isqrt(n), 0, -1) if n % rows == 0)


def torus(n: int) -> Indices:
    grid = np.arange(n).reshape(torus_rows(n), -1)
    following = np.stack([np.roll(grid, -1, axis) for axis in (0, 1)])
    return _distinct(np.tile(grid.ravel(), 2), following.ravel())


def complete(n: int) -> Indices:
    return np.stack(np.triu_indices(n, 1), 1)


def exponential(n: int) -> tuple[Indices, Indices]:
    """Returns the edges and their stages. In stage k, node i's one peer is i XOR 2^k."""
    stages, nodes = np.divmod(np.arange((n - 1).bit_length() * n), n)
    peers = nodes ^ (1 << stages)
    kept = (nodes < peers) & (peers < n)
    return np.stack([nodes, peers], 1)[kept], stages[kept]


def random_regular(n: int, degree: int, rng: np.random.Generator) -> Indices:
    """Returns a connected graph in which every node has this degree. n·degree must be even.

    It starts from a circulant graph on shuffled nodes, and swaps the ends of random pairs of edges.
    The circle itself stays, so the graph can't fall apart.
    """
    nodes, hops = np.arange(n), [*range(2, degree // 2 + 1), *[n // 2] * (degree % 2)]
    ends = np.tile(nodes, len(hops))
    edges = [*map(tuple, _distinct(ends, (ends + np.repeat(hops, n).astype(int)) % n).tolist())]
    taken = {*edges, *map(tuple, ring(n).tolist())}
    swaps = min(_SWAPS * len(edges), _MOST_SWAPS)
    for one, other, flip in rng.integers([len(edges) or 1] * 2 + [2], size=(swaps, 3)).tolist():
        (a, b), (c, d) = edges[one], edges[other][:: 1 - 2 * flip]
        first, second = (min(a, c), max(a, c)), (min(b, d), max(b, d))
        if len({a, b, c, d}) == 4 and first not in taken and second not in taken:
            taken ^= {edges[one], edges[other], first, second}
            edges[one], edges[other] = first, second
    return np.asarray(rng.permutation(n)[np.array(sorted(taken))])


def _distinct(ends: Indices, others: Indices) -> Indices:
    edges = np.sort(np.stack([ends, others], 1), 1)
    return np.unique(edges[ends != others], axis=0)
