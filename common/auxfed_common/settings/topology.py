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
    degree: Annotated[int, Field(ge=2, le=10**9)] = 4
    path: Annotated[AbsolutePath | None, Affects.LOCATION] = None
    gossip_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    groups: Count | Annotated[list[list[Client]], Field(min_length=1)] | None = None
    every: Count = 1
    backhaul_mbps: Positive | None = None
    backhaul_latency_seconds: NonNegative = 0.0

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
