"""Kernels for the work around the passes, each of which saves sweeps through memory."""

from functools import cache

import torch
from torch import Tensor

from auxfed_client.kernels.arrays import Array, Buffer, Shape, View, fma, formula, where
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.kernels.routine import Picked, Routine, Workspace
from auxfed_client.kernels.script import Script

_PIECE = 1024
"""A long sum is taken in pieces, which rounds less."""


def sum_of_squares(script: Script, vector: Array) -> Array:
    """Returns a flat array's squared length, as [1]."""
    squares, (size,) = vector * vector, vector.shape
    whole, rest = divmod(size, _PIECE)
    pieces = [squares.narrow(0, 0, size - rest).reshape((whole, _PIECE))] if whole else []
    pieces += [squares.narrow(0, size - rest, rest)] if rest else []
    sums: list[Array] = [script.sum(piece, range(piece.ndim)).reshape([1]) for piece in pieces]
    return sum(sums[1:], sums[0])


def weighted_moves(y: Tensor, x: Tensor, weights: Tensor, unit: VectorUnit) -> Tensor:
    """Returns Σ weights_i·(y_i − x)."""
    total, column = y.new_zeros(y.shape[1]), weights.to(x.dtype).view(len(y), 1)
    _weighted_moves(len(total), unit)(y, x.expand_as(y), column, total.expand_as(y))
    return total


@cache
def _weighted_moves(size: int, unit: VectorUnit) -> Routine:
    script, views = Script(unit), [View.fresh([n]) for n in (size, size, 1, size)]
    y, x, weight, total = views
    script.assign((total, fma(weight, y - x, total)))
    return Routine(script.statements, [view.buffer for view in views], [], unit, Workspace())


@cache
def move_collector(size: int, unit: VectorUnit, measures: bool, points: int) -> Routine:
    """Returns a routine that adds weight·(y − x) to a total, and goes on to the next client.

    It takes x, the weight and the bound to clip the move to, the total, the next client's x, and
    the `points` to put there, of which y is the first. If it `measures`, it clips, and it returns
    the move's length.
    """
    script, views = Script(unit), [View.fresh([n]) for n in (size, 2, *[size] * (2 + points))]
    x, numbers, total, following, y, *others = views
    weight, bound, norm = numbers.narrow(0, 0, 1), numbers.narrow(0, 1, 1), View.fresh([1])
    if measures:
        script.assign((norm, formula("sqrt", sum_of_squares(script, y - x))))
        weight = script.stored(where(norm > bound, weight * (bound / norm), weight))
    script.assign((total, fma(weight, y - x, total)), *((each, following) for each in (y, *others)))
    inputs, outputs = [view.buffer for view in views], [norm.buffer] * measures
    return Routine(script.statements, inputs, outputs, unit, Workspace())


def move_norms(y: Tensor, x: Tensor, unit: VectorUnit) -> Tensor:
    """Returns each ‖y_i − x‖."""
    return _move_norms(y.shape[1], unit)(y, x.expand_as(y))[0][:, 0].contiguous()


@cache
def _move_norms(size: int, unit: VectorUnit) -> Routine:
    script, y, x, norm = Script(unit), View.fresh([size]), View.fresh([size]), View.fresh([1])
    script.assign((norm, formula("sqrt", sum_of_squares(script, y - x))))
    return Routine(script.statements, [y.buffer, x.buffer], [norm.buffer], unit, Workspace())


class PixelReader:
    """A kernel that reads and scales stored bytes in one sweep, with the same bits as `Scaling`."""

    def __init__(
        self, pixels: Tensor, moments: tuple[Tensor, Tensor] | None, unit: VectorUnit
    ) -> None:
        self._pixels, self._shape = pixels.flatten(1), tuple(pixels.shape[1:])
        script, out = Script(unit), View.fresh(self._shape)
        stored = View(Buffer(out.buffer.size, is_bytes=True), out.shape, out.strides)
        scaled: Array = stored * (1 / 255)
        if moments:
            scaled = (scaled - script.constant(moments[0])) / script.constant(moments[1])
        script.assign((out, scaled))
        self._routine = Routine(
            script.statements, [stored.buffer, out.buffer], [], unit, Workspace()
        )
        self._dtype = script.dtype

    def __call__(self, indices: Tensor) -> Tensor:
        shape: Shape = len(indices), *self._shape
        out = torch.empty(shape, dtype=self._dtype)
        self._routine(Picked(self._pixels, indices), out.flatten(1))
        return out
