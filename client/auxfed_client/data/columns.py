"""The same tensor of many examples, stacked if they are alike and padded if they aren't."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sequences:
    """Sequences of unequal length, end to end. A batch is padded to its own longest."""

    values: Tensor
    starts: Tensor
    padding: int

    def index_select(self, axis: int, indices: Tensor) -> Tensor:
        starts, ends = self.starts[indices, None], self.starts[indices + 1, None]
        places = starts + torch.arange(int((ends - starts).max()))
        batch = self.values[places.clamp(max=len(self.values) - 1)]
        batch[places >= ends] = self.padding
        return batch


def column(parts: Sequence[Tensor], padded: bool, padding: int) -> Tensor | Sequences:
    """Joins each example's tensor. `padding` is for integers: other types are padded with 0."""
    dtype = reduce(torch.promote_types, {part.dtype for part in parts})
    if not padded:
        return torch.stack(list(parts)).to(dtype)
    starts = torch.tensor([0, *map(len, parts)]).cumsum(0)
    if dtype.is_floating_point or dtype == torch.bool or not padding:
        return Sequences(torch.cat(list(parts)), starts, 0)
    return Sequences(torch.cat(list(parts)).long(), starts, padding)
