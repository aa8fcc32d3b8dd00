"""What one round hands to the next, apart from the per-client store, and what it reports."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from aux_opt import Vectors

Record = dict[str, Any]
"""A line of metrics.jsonl."""
CLOCK = "clock"


@dataclass(frozen=True)
class RunState:
    """The coordinator's state after a round."""

    round: int
    x: Tensor
    """The global weights. Like the buffers, they leave out what is personal."""
    buffers: Vectors
    algorithm: Vectors
    """What the algorithm's hooks keep."""
    outer: Vectors = field(default_factory=dict)
    """What the outer step keeps."""
    pipeline: Vectors = field(default_factory=dict)
    """What privacy, compression and rules keep."""
    personal: Vectors = field(default_factory=dict)
    """The personal part of the first model, which a resumed run may be unable to make again."""
    best: Vectors = field(default_factory=dict)
    """The round, the weights and the buffers that `evaluation.select` has picked so far."""
    participation: dict[Any, Tensor] = field(default_factory=dict)
    """The clock, a selector's state, and the clients at work with the weights that they took."""
    step_size: Vectors = field(default_factory=dict)
    """What `local.lr: auto` keeps."""

    @property
    def first_personal(self) -> Tensor | None:
        return self.personal.get("first")

    @property
    def clock(self) -> float:
        """The simulated seconds so far."""
        return float(self.participation.get(CLOCK, 0))


def is_finite(before: RunState, after: RunState) -> bool:
    """Returns whether a round kept all finite. A buffer, such as a mask, may start infinite."""
    lost = (before.buffers[n].isfinite() & ~b.isfinite() for n, b in after.buffers.items())
    # NaN spreads to these, and they need no temporary.
    largest = torch.stack(after.x.aminmax()) if len(after.x) else after.x
    return bool(largest.isfinite().all()) and not any(mask.any() for mask in lost)
