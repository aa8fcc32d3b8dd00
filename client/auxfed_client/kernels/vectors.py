"""Kernels for the work around the passes, each of which saves sweeps through memory."""

from functools import cache

import torch
from torch import Tensor

from auxfed_client.kernels.arrays import Array, Buffer, Shape, View, fma
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.kernels.routine import Picked, Routine, Workspace
from auxfed_client.kernels.script import Script

_PIECE = 1024
"""A long sum is taken in pieces, which rounds less."""


def weighted_moves(y: Tensor, x: Tensor, weights: Tensor, unit: VectorUnit) -> Tensor:
    """Returns Σ weights_i·(y_i − x)."""
    total, column = y.new_zeros(y.shape[1]), weights.to(x.dtype).view(len(y), 1)
    _weighted_moves(len(total), unit, False)(y, x.expand_as(y), column, total.expand_as(y))
    return total


def collect_move(
    y: Tensor, x: Tensor, weight: Tensor, total: Tensor, following: Tensor, unit: VectorUnit
) -> None:
    """Adds weight·(y − x) to the total, and puts y at the `following`. Each has one row."""
    _weighted_moves(x.shape[1], unit, True)(y, x, weight, total, following)


@cache
def _weighted_moves(size: int, unit: VectorUnit, resets: bool) -> Routine:
    script = Script(unit)
    views = [View.fresh([n]) for n in (size, size, 1, size, size)[: 4 + resets]]
    y, x, weight, total, *following = views
    script.assign((total, fma(weight, y - x, total)), *((y, each) for each in following))
    return Routine(script.statements, [view.buffer for view in views], [], unit, Workspace())


def squared_moves(y: Tensor, x: Tensor, unit: VectorUnit) -> Tensor:
    """Returns partial sums of each ‖y_i − x‖²."""
    return torch.cat(_squared_moves(y.shape[1], unit)(y, x.expand_as(y)), 1)


@cache
def _squared_moves(size: int, unit: VectorUnit) -> Routine:
    script, y, x = Script(unit), View.fresh([size]), View.fresh([size])
    squares, (whole, rest) = (y - x) * (y - x), divmod(size, _PIECE)
    pieces = [squares.narrow(0, 0, size - rest).reshape((whole, _PIECE))] if whole else []
    pieces += [squares.narrow(0, size - rest, rest)] if rest else []
    sums = [script.sum(piece, [-1]).buffer for piece in pieces]
    return Routine(script.statements, [y.buffer, x.buffer], sums, unit, Workspace())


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
