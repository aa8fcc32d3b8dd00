"""Collects the statements of a pass, and decides how each new array lies in memory."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from auxfed_client.kernels.arrays import Array, Buffer, NeedsCopy, Operand, View, formula, full
from auxfed_client.kernels.nests import Statement, VectorUnit

_LONG_SUM = 512
"""A longer sum is taken as a sum of sums, which rounds less."""


class Script:
    """The statements of a pass, as they are collected."""

    def __init__(self, unit: VectorUnit) -> None:
        self.unit = unit
        self.dtype = torch.float64 if unit.double else torch.float32
        self.statements: list[Statement] = []
        self.copies: dict[tuple[View, int], View] = {}
        """Views that have been copied so that another axis is the innermost."""
        self._padded: dict[Hashable, View] = {}
        self.faults: list[Array] = []
        """Counts of the inputs for which PyTorch would raise an error."""

    def constant(self, tensor: Tensor) -> View:
        """Reads the tensor in place, if it has the script's type."""
        if all(
            size == 1 or not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            return full(tensor[(0,) * tensor.ndim].item(), tensor.shape)
        tensor = tensor.detach().to(self.dtype)
        return View(Buffer(0, constant=tensor), tuple(tensor.shape), tensor.stride())

    def positions(self, shape: Sequence[int]) -> View:
        """Returns 0, 1, 2 and so on, in this shape."""
        return self.constant(torch.arange(math.prod(shape)).view(*shape))

    def assign(self, *writes: tuple[View, Operand]) -> None:
        arrays = [each if isinstance(each, Array) else full(each) for _, each in writes]
        pairs = ((view, a.expand(view.shape)) for (view, _), a in zip(writes, arrays, strict=True))
        self.statements.append(Statement(tuple(pairs)))

    def stored(self, array: Array) -> View:
        """Computes the array, unless it is in memory already."""
        return array if isinstance(array, View) else self.copied(array)[0]

    def copied(self, *arrays: Array, order: Sequence[int] | None = None) -> list[View]:
        """Computes arrays of one shape into new memory, in one sweep.

        Unless `order` says how, they lie as their inputs do, and what only repeats is kept once.
        """
        shape, views = arrays[0].shape, [view for array in arrays for view in array.views()]
        for axis in range(len(shape)) if order is None else ():
            if not any(view.moves_along(axis) for view in views):
                arrays = tuple(array.narrow(axis, 0, 1) for array in arrays)
        order = order_of(*arrays) if order is None else order
        outs = [View.fresh(array.shape, order) for array in arrays]
        self.assign(*zip(outs, arrays, strict=True))
        return [out.expand(shape) for out in outs]

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        try:
            return array.reshape(shape)
        except NeedsCopy:
            return self.copied(array, order=range(array.ndim))[0].reshape(shape)

    def assemble(
        self,
        shape: Sequence[int],
        pieces: Sequence[tuple[Callable[[View], View], Array]],
        fill: Operand | None = None,
    ) -> View:
        """Returns new memory that holds each piece in its place, and `fill` elsewhere."""
        alike = [piece for _, piece in pieces if piece.ndim == len(shape)]
        whole = View.fresh(shape, order_of(*alike) if alike else None)
        if fill is not None:
            self.assign((whole, fill))
        for place, piece in pieces:
            self.assign((place(whole), piece))
        return whole

    def padded(self, array: Array, margins: Sequence[tuple[int, int]], fill: float = 0) -> Array:
        """Returns the array with `fill` around it.

        `margins` has the entries to add before and after each of the last axes.
        """
        if not any(before or after for before, after in margins):
            return array
        margins = [*[(0, 0)] * (array.ndim - len(margins)), *margins]
        shape = [size + sum(own) for size, own in zip(array.shape, margins, strict=True)]
        if (key := (array, *margins, float(fill).hex())) not in self._padded:
            inside = partial(trimmed, margins=margins)
            self._padded[key] = self.assemble(shape, [(inside, array)], fill)
        return self._padded[key]

    def sum(self, array: Array, axes: Iterable[int]) -> View:
        return self.reduce("sum", axes, array)[0]

    def reduce(self, op: str, axes: Iterable[int], *arrays: Array) -> list[View]:
        """Reduces arrays of one shape in one sweep. The axes stay, with one entry each."""
        shape, order = arrays[0].shape, order_of(*arrays)
        along = sorted({axis % len(shape) for axis in axes if shape[axis] > 1}, key=order.index)
        if len(along) > 1 and math.prod(shape[axis] for axis in along) > _LONG_SUM:
            return self.reduce(op, along[:1], *self._reduced(op, along[1:], arrays, order))
        return self._reduced(op, along, arrays, order)

    def _reduced(self, op: str, axes: list[int], arrays: Sequence[Array], order: Any) -> list[View]:
        shape = arrays[0].shape
        kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
        outs = [View.fresh(kept, order) for _ in arrays]
        writes = ((o.expand(shape), formula(op, a)) for o, a in zip(outs, arrays, strict=True))
        self.statements.append(Statement(tuple(writes), frozenset(axes)))
        return outs


def order_of(*arrays: Array) -> list[int]:
    """Returns the order in memory of the largest view that the arrays read."""
    views = [view for array in arrays for view in array.views()]
    return max(views, key=lambda view: view.footprint).order if views else [*range(arrays[0].ndim)]


def trimmed(view: View, margins: Sequence[tuple[int, int]]) -> View:
    """Returns the view without these margins on its last axes."""
    for axis, (before, after) in enumerate(margins, view.ndim - len(margins)):
        view = view.narrow(axis, before, view.shape[axis] - before - after)
    return view
