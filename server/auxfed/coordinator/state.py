"""What one round hands to the next, apart from the per-client store, and what it reports."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from aux_opt import Vectors

Record = dict[str, Any]
"""A line of metrics.jsonl."""


@dataclass(frozen=True)
class State:
    round: int
    x: Tensor
    """The slow weights."""
    buffers: Vectors
    algorithm: Vectors
    outer: Vectors = field(default_factory=dict)


def is_finite(before: State, after: State) -> bool:
    """A buffer may hold infinities on purpose, as an attention mask does."""
    lost = (before.buffers[n].isfinite() & ~b.isfinite() for n, b in after.buffers.items())
    largest = torch.stack(after.x.aminmax())  # NaN spreads to it, and it needs no temporary
    return bool(largest.isfinite().all()) and not any(mask.any() for mask in lost)
