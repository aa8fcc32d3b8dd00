"""How a problem's passes are computed. It is derived once, before round 1."""

from dataclasses import dataclass, field
from typing import Literal

from auxfed_client.kernels.memo import Memo
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.model.info import ModelInfo


@dataclass(frozen=True)
class Plan:
    """The engine, the kernels and the sizes that decide how sums round."""

    info: ModelInfo
    scoring_size: int
    """How many examples go through the model together in an evaluation."""
    loss_may_compare: bool
    """Whether an example's loss may depend on the others in its batch."""
    scores_whole_splits: bool
    """Whether the loss gets all of a split's outputs at once."""
    engine: Literal["loop", "batched"] = "loop"
    kernels: VectorUnit | None = None
    """What auxfed's own kernels are written for, if the run has them."""
    chunk_size: int = 1
    device_bytes: float = 0
    """A worker's share of its GPU's memory."""
    memo: Memo = field(default_factory=Memo, compare=False)
    """The translations into kernels, which the preflight and this process's workers share."""
