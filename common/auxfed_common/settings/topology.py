"""The section that says who talks to whom."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from auxfed_common.settings.base import (
    AbsolutePath,
    Affects,
    Client,
    Count,
    KindSettings,
    NonNegative,
    Positive,
)


class TopologySettings(KindSettings):
    """A star around the coordinator, a graph of peers, or a hierarchy. A bare name is `kind`."""

    kind: Literal[
        "star", "ring", "torus", "complete", "exponential", "random", "file", "hierarchy"
    ] = "star"
    """Who talks to whom.

    - `star` has one coordinator, and `hierarchy` has edge servers between it and the clients.
    - On a `ring`, a node's neighbours are the one before it and the one after it.
    - On a `torus`, they are four on the squarest grid that the nodes fill, or fewer if a side is
      two long. A prime number of nodes is refused.
    - On a `complete` graph, they are all the others.
    - `exponential` gives node i one peer in each round, i XOR 2^k, where k cycles from 0 to ⌈log₂n⌉
      − 1. If n is a power of two, nodes of equal weight agree exactly in log₂n rounds. This is the
      undirected form, which keeps the mean when nodes are absent.
    - `random` is a connected graph that is drawn once from the seed.
    - `file` reads the edges from `path`.
    """
    degree: Annotated[int, Field(ge=2, le=10**9)] = 4
    """Each node's neighbours, for `random`."""
    path: Annotated[AbsolutePath | None, Affects.LOCATION] = None
    """The table of edges, for `file`."""
    gossip_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """γ, the share of the way that a node's model moves towards its neighbours'.

    The default is 1, or 0.3 under `compression.update`. Lower it if a strongly compressed run
    diverges, and raise it for a mild quantiser, since a low rate slows the mixing.
    """
    groups: Count | Annotated[list[list[Client]], Field(min_length=1)] | None = None
    """A hierarchy's groups: a number, which cuts the clients into runs of equal length, or a list
    of each group's clients."""
    every: Count = 1
    """The rounds between the edge servers' meetings."""
    backhaul_mbps: Positive | None = None
    """The speed of each edge server's link to the coordinator. By default it is infinite."""
    backhaul_latency_seconds: NonNegative = 0.0
    """The latency of that link."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.kind == "file" and not self.path:
            raise ValueError("topology.path: topology.kind: file needs a list of edges")
        if self.kind == "hierarchy" and not self.groups:
            raise ValueError(
                "topology.groups: a hierarchy needs their number, or a list of each one's clients"
            )
        return self

    @property
    def is_graph(self) -> bool:
        """Whether clients send to one another, and each has a model."""
        return self.kind not in ("star", "hierarchy")

    @property
    def may_be_timed(self) -> bool:
        """Whether its links have speeds of their own or, in a file, could."""
        has_backhaul = bool(self.backhaul_mbps or self.backhaul_latency_seconds)
        return self.kind == "file" or (self.kind == "hierarchy" and has_backhaul)
