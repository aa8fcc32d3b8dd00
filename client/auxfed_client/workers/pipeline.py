"""What happens to each of a run's messages. The stages come in this order:

    attack → clip → compress → clip again → sum or rule → noise

The first four are the clients' (`sending.py`), and the rest the coordinator's.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from aux_opt import Attack, Compressor
from aux_opt.pipeline.privacy import AdaptiveClip, Gaussian
from aux_opt.pipeline.rules import Defence
from auxfed_client.data.partition import Indices
from auxfed_client.randomness import Purpose, derive, seed_globals, torch_generator
from auxfed_client.workers.hook_memory import Attributes, checked_call
from auxfed_client.workers.hooks import checked_vector, errors_of

BUFFERS = "/buffers"
"""The name of the channel that carries the changes to the float buffers."""


@dataclass(frozen=True)
class Compression:
    """A compressor, and whether what it leaves out is added to the next message."""

    compressor: Compressor
    error_feedback: bool
    attributes: Attributes = field(default_factory=Attributes)

    def __call__(self, v: Tensor, residual: Tensor | None, seed: int, *keys: int | str) -> Tensor:
        """Returns what the receiver decodes. Under error feedback, it updates `residual`."""
        seed = derive(seed, Purpose.COMPRESSION, *keys)
        whole, compressor = v if residual is None else v + residual, self.compressor
        seed_globals(derive(seed), v.device)
        with errors_of(compressor, f"by the compressor, in round {keys[0]}"):
            arguments = whole.clone(), torch_generator(seed)
            sent = checked_call(compressor, self.attributes, compressor.compress, *arguments)
            sent = checked_vector(sent, v)
            if residual is None:
                return sent
            sent = sent / (1 + compressor.variance(len(v)))
        torch.sub(whole, sent, out=residual).nan_to_num_(0, 0, 0)
        return sent


@dataclass(frozen=True)
class CheckedDefence(Defence):
    """A defence whose rule may not depend on what it leaves on `self`."""

    attributes: Attributes = field(default_factory=Attributes)

    def combine(self, rows: Tensor, previous: Tensor, generator: torch.Generator) -> Tensor | None:
        return checked_call(self.rule, self.attributes, super().combine, rows, previous, generator)


def encoded_bytes(compression: Compression | None, size: int, dtype: torch.dtype) -> int:
    """Returns the bytes in which one sender's `size` numbers travel."""
    if compression is None:
        return size * dtype.itemsize
    with errors_of(compression.compressor, "by the compressor's encoded_bits"):
        return math.ceil(compression.compressor.encoded_bits(size, 8 * dtype.itemsize) / 8)


@dataclass(frozen=True)
class Route:
    """The stages that one channel goes through."""

    size: int
    kind: str
    """update, probe, number or buffers."""
    attack: Attack | None = None
    privacy: Gaussian | None = None
    """Its multiplier is that of the simulated noise, which a noise cohort makes smaller."""
    compression: Compression | None = None
    defence: Defence | None = None
    counted: bool = False
    """Whether it is the update whose norms give `clipped_fraction`, and steer an adaptive clip."""
    collected: bool = False
    """Whether the algorithm's `aggregate` gets its rows, and not their mean."""
    attack_attributes: Attributes = field(default_factory=Attributes)

    @property
    def only_sums(self) -> bool:
        """Whether nothing but the clip reads an honest client's row."""
        watched = self.attack and self.attack.omniscient
        return not (self.compression or self.defence or self.collected or watched)

    @property
    def keeps_residual(self) -> bool:
        return self.compression is not None and self.compression.error_feedback

    def mechanism(self, adapted: float | None) -> Gaussian | None:
        """Returns the round's clip and noise, where the updates' clip has been `adapted` or not."""
        if self.privacy and adapted and self.kind == "update":
            return replace(self.privacy, clip=adapted)
        return self.privacy

    def clip(self, adapted: float | None) -> float | None:
        mechanism = self.mechanism(adapted)
        return mechanism.clip if mechanism else None


@dataclass(frozen=True)
class Pipeline:
    """The routes of a run's messages. As it stands, it does nothing."""

    channels: dict[str, Route] = field(default_factory=dict)
    """Of what is sent after the steps. There are none if the algorithm's `upload` does it all."""
    probe: Route = Route(0, "probe")
    buffers: Route | None = None
    """Given if the float buffers go through an attack or a rule."""
    message: Compression | None = None
    """For the model-sized vectors in the algorithm's message."""
    broadcast: Compression | None = None
    attack: Attack | None = None
    attackers: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    adaptive: AdaptiveClip | None = None
    examples: dict[str, Gaussian] = field(default_factory=dict)
    """Under example-level privacy, the mechanism of the "update" steps, and of any "probe"."""

    @property
    def protects_clients(self) -> bool:
        return any(route.privacy for route in self.channels.values())

    @property
    def is_private(self) -> bool:
        """Whether clients or their examples are protected."""
        return self.protects_clients or bool(self.examples)

    @property
    def has_rule(self) -> bool:
        return any(route.defence for route in (self.probe, *self.channels.values()))

    @property
    def bounds_clients(self) -> bool:
        """Whether a clip or a rule stands between a client that diverges and the weights."""
        return self.is_private or self.has_rule

    def parts(self) -> list[object]:
        """Returns its compressors, its rules and its attack."""
        routes = [self.probe, *self.channels.values()]
        rules = [route.defence.rule for route in routes if route.defence]
        return [*(each.compressor for each in self.compressions()), *rules, self.attack]

    def compressions(self) -> list[Compression]:
        up = (route.compression for route in (self.probe, *self.channels.values()))
        return [each for each in (self.message, self.broadcast, *up) if each]

    def uncompressed(self) -> "Pipeline":
        channels = {name: replace(route, compression=None) for name, route in self.channels.items()}
        probe = replace(self.probe, compression=None)
        return replace(self, channels=channels, probe=probe, message=None, broadcast=None)

    def compresses(self, value: Tensor, x: Tensor) -> bool:
        """Returns whether this part of the algorithm's message is compressed."""
        return self.message is not None and (value.shape, value.dtype) == (x.shape, x.dtype)


def probe_name(point: str) -> str:
    """Returns the name of the channel that carries the gradients at one of the probed points."""
    return f"/probe/{point}"


def residual_name(channel: str) -> str:
    """Returns the name of a channel's residual, in a client's state or the coordinator's."""
    return f"residual/{channel}"
