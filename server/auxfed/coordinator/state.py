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
    """The coordinator's state after a round."""

    round: int
    x: Tensor
    """The slow weights."""
    buffers: Vectors
    algorithm: Vectors
    """What the algorithm's hooks keep."""
    outer: Vectors = field(default_factory=dict)
    """What the outer step keeps."""
    pipeline: Vectors = field(default_factory=dict)
    """What privacy, compression and rules keep."""


def is_finite(before: State, after: State) -> bool:
    """Returns whether a round kept all finite. A buffer, such as a mask, may start infinite."""
    lost = (before.buffers[n].isfinite() & ~b.isfinite() for n, b in after.buffers.items())
    largest = torch.stack(after.x.aminmax())  # NaN spreads to it, and it needs no temporary
    return bool(largest.isfinite().all()) and not any(mask.any() for mask in lost)
