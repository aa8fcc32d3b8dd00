"""The aggregator of each of a run's channels, and the compression of what the coordinator sends."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from aux_opt import Attack
from aux_opt.pipeline.correlation import Correlation
from aux_opt.pipeline.privacy import AdaptiveClip, Gaussian
from auxfed_client.aggregators.base import Aggregator, Mean
from auxfed_client.aggregators.compression import Compressed, Compression
from auxfed_client.aggregators.robustness import Robust
from auxfed_client.caching import cached_property
from auxfed_client.data.partition import Indices

BUFFERS = "/buffers"
"""The name of the channel that carries the changes to the float buffers."""


def probe_name(point: str) -> str:
    """Returns the name of the channel that carries the gradients at one of the probed points."""
    return f"/probe/{point}"


@dataclass(frozen=True)
class Route:
    """One channel: the shape of a client's value, and what happens to it."""

    shape: tuple[int, ...]
    kind: str
    """update, probe, number or buffers."""
    aggregator: Aggregator = field(default_factory=Mean)
    keys: Mapping[Hashable, tuple[int, ...]] | None = None
    """For a mean by key, each key's shape. Each goes through the aggregator as a channel would."""
    weighted: bool = True

    @cached_property
    def declared(self) -> dict[Hashable, Hashable]:
        """Each key as it was declared, which 1.0 or True may equal and yet print otherwise."""
        return {key: key for key in self.keys or ()}

    @property
    def size(self) -> int:
        """The most numbers that a client sends on it."""
        return sum(map(math.prod, self.keys.values() if self.keys else [self.shape]))

    @property
    def linear(self) -> bool:
        return all(stage.linear for stage in self.aggregator.stages())

    @property
    def keeps_residual(self) -> bool:
        compressed = self.aggregator.find(Compressed)
        return bool(compressed and compressed.compression.error_feedback)


@dataclass(frozen=True)
class Pipeline:
    """The routes of a run's messages. As it stands, it does nothing."""

    channels: dict[str, Route] = field(default_factory=dict)
    probe: Route = Route((0,), "probe")
    buffers: Route | None = None
    """Given if the float buffers go through an aggregator, such as a rule."""
    message: Compression | None = None
    """For the model-sized vectors in the algorithm's messages."""
    broadcast: Compression | None = None
    links: Compression | None = None
    """For the models and the updates that a graph's nodes send one another."""
    attack: Attack | None = None
    attackers: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    adaptive: AdaptiveClip | None = None
    correlation: Correlation | None = None
    """Of client-level noise across rounds."""
    examples: dict[str, Gaussian] = field(default_factory=dict)
    """Under example-level privacy, the mechanism of the "update" steps, and of any "probe"."""

    def stages(self) -> Iterator[Aggregator]:
        for route in (self.probe, *self.channels.values()):
            yield from route.aggregator.stages()

    @property
    def protects_clients(self) -> bool:
        return any(stage.bounds_sensitivity for stage in self.stages())

    @property
    def is_private(self) -> bool:
        """Whether clients or their examples are protected."""
        return self.protects_clients or bool(self.examples)

    @property
    def hides_rows(self) -> bool:
        """Whether the coordinator sees only sums."""
        return any(stage.hides_rows for stage in self.stages())

    @property
    def rule(self) -> Robust | None:
        return next((stage for stage in self.stages() if isinstance(stage, Robust)), None)

    @property
    def bounds_clients(self) -> bool:
        """Whether a clip or a rule stands between a client that diverges and the weights."""
        return self.is_private or bool(self.rule)

    def compressions(self) -> list[Compression]:
        up = (stage.compression for stage in self.stages() if isinstance(stage, Compressed))
        return [each for each in (self.message, self.broadcast, self.links, *up) if each]

    def parts(self) -> list[object]:
        """Returns its compressors, its rule and its attack."""
        rule = self.rule and self.rule.defence.rule
        return [*(each.compressor for each in self.compressions()), rule, self.attack]
