"""The same tensor of many examples, stacked if they are alike and padded if they aren't."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from auxfed_client.trees import Tree, leaves, map_leaves, with_leaves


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


@dataclass(frozen=True)
class Joiner:
    """A function that joins examples that have the form of `first`."""

    first: tuple[Tree, Tree]
    padded: list[bool]
    """For each leaf, whether its length varies."""
    ignored: int

    def __call__(self, examples: Sequence[tuple[Tree, Tree]], side: int) -> Tree:
        """Returns the columns of the inputs (side 0) or of the targets (side 1)."""
        padded = with_leaves(self.first, self.padded)[side]
        parts = zip(*(leaves(example[side]) for example in examples), strict=True)
        columns = (
            None if each[0] is None else column(each, varies, self.ignored * side)
            for each, varies in zip(parts, leaves(padded), strict=True)
        )
        return with_leaves(self.first[side], columns)


def selected(columns: Tree, indices: Tensor) -> Tree:
    return map_leaves(lambda c: None if c is None else c.index_select(0, indices), columns)
