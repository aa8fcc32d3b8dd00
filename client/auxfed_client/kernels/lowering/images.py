"""Convolutions and pooling, over any number of spatial axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from auxfed_client.capture.graph import Node
from auxfed_client.kernels.arrays import Array, Operand, Shape, View, equal, unequal, where
from auxfed_client.kernels.contractions import Term, contract
from auxfed_client.kernels.lowering.registry import lowers
from auxfed_client.kernels.script import Script, order_of, trimmed

_EXAMPLES_OR_CHANNELS = (0, 1)
_COLOURS = 3
_MOST_TAPS = 25
"""A maximum is written out for each place in its window."""


@dataclass(frozen=True)
class _Windows:
    """How a filter slides over the last axes of an image."""

    image: Shape
    positions: Shape
    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @classmethod
    def of(cls, axes: int, image: Shape, output: Shape, *settings: Sequence[int]) -> "_Windows":
        """Builds the windows from a layer's settings. Each may have one value for all the axes."""
        spread = (tuple(each) * (axes // len(each)) for each in settings)
        return cls(image[-axes:], output[-axes:], *spread)

    @property
    def margins(self) -> list[tuple[int, int]]:
        """What to add around the image so that every window lies within it."""
        each = zip(self.positions, self.stride, self.size, self.dilation, strict=True)
        reach = [(count - 1) * stride + (size - 1) * gap + 1 for count, stride, size, gap in each]
        sides = zip(self.image, self.padding, reach, strict=True)
        return [(before, max(0, needed - before - length)) for length, before, needed in sides]

    @property
    def tiles(self) -> bool:
        """Whether each pixel of the padded image is in exactly one window."""
        covered = tuple(n * size for n, size in zip(self.positions, self.size, strict=True))
        apart = self.stride == self.size and set(self.dilation) == {1}
        return apart and covered == self.padded_shape(self.image)

    def padded_shape(self, shape: Shape) -> Shape:
        lengths = (n + sum(own) for n, own in zip(self.image, self.margins, strict=True))
        return *shape[: -len(self.image)], *lengths

    def opened(self, padded: View) -> View:
        """Returns the padded image as [..., *positions, *size]."""
        lead = padded.ndim - len(self.image)
        steps = zip(padded.strides[lead:] * 2, self.stride + self.dilation, strict=True)
        strides = [*padded.strides[:lead], *(own * step for own, step in steps)]
        return padded.restrided((*padded.shape[:lead], *self.positions, *self.size), strides)

    def scattered(self, script: Script, shape: Shape, parts: Array, order: list[int]) -> View:
        """Returns the image that is the sum of the windows' `parts`."""
        padded = View.fresh(self.padded_shape(shape), order)
        windows = self.opened(padded)
        if not self.tiles:
            script.assign((padded, 0))
        script.assign((windows, parts if self.tiles else windows + parts))
        return trimmed(padded, self.margins)

    def per_window(self, x: Array) -> Array:
        return x.reshape((*x.shape, *[1] * len(self.size)))


class _Convolution:
    """The three passes of one convolution.

    Each is a sum over output[n, g, o, …] · weight[g, o, i, …] · window[n, g, i, …]. A transposed
    convolution swaps the roles of its input and its output.
    """

    def __init__(self, script: Script, shapes: tuple[Shape, Shape, Shape], *settings: Any) -> None:
        self._script, (self._image, self._filter, self._output) = script, shapes
        *sliding, self._groups = settings
        axes = len(self._image) - 2
        self._windows = _Windows.of(axes, self._image, self._output, self._filter[2:], *sliding)
        self._places, self._taps = "xyz"[:axes], "uvw"[:axes]

    def image(self, x: Array | None) -> Term:
        windows, script = self._windows, self._script
        padded = View.fresh(windows.padded_shape(self._image))
        if x is not None:
            padded = script.stored(script.padded(x, windows.margins))

        def opened(view: View) -> View:
            return windows.opened(view).split_axis(1, self._groups)

        return Term(padded, f"ngi{self._places}{self._taps}", opened, _EXAMPLES_OR_CHANNELS)

    def weight(self, w: Array | None) -> Term:
        return self._grouped(w, self._filter, 0, f"goi{self._taps}")

    def output(self, y: Array | None) -> Term:
        return self._grouped(y, self._output, 1, f"ngo{self._places}")

    def _grouped(self, array: Array | None, shape: Shape, axis: int, axes: str) -> Term:
        view = View.fresh(shape) if array is None else self._script.stored(array)
        return Term(view, axes, lambda v: v.split_axis(axis, self._groups), _EXAMPLES_OR_CHANNELS)

    def forward(self, x: Term, w: Array) -> View:
        """A first layer prefers its channels last, as the layers that follow will."""
        shape = self._output
        last = self._image[1] <= _COLOURS and shape[1] >= self._script.unit.lanes
        y = View.fresh(shape, [0, *range(2, len(shape)), 1]) if last else None
        return contract(self._script, x, self.weight(w), self.output(y))

    def backward(self, y: Term, w: Array) -> View:
        padded = contract(self._script, y, self.weight(w), self.image(None), overlaps=True)
        return trimmed(padded, self._windows.margins)

    def of_weight(self, x: Term, y: Term) -> View:
        return contract(self._script, x, y, self.weight(None))


def per_channel(values: Array, rank: int) -> Array:
    return values.reshape((*values.shape, *[1] * (rank - 2)))


def _convolution_of(script: Script, x: Array, w: Array, y: Shape, *settings: Any) -> _Convolution:
    *sliding, is_transposed, _, groups = settings
    shapes = (y, w.shape, x.shape) if is_transposed else (x.shape, w.shape, y)
    return _Convolution(script, shapes, *sliding, groups)


@lowers("convolution")
def _convolution(
    script: Script, node: Node, x: Array, w: Array, bias: Array | None, *settings: Any
) -> Array:
    layer = _convolution_of(script, x, w, node.output.shape, *settings)
    y = layer.backward(layer.output(x), w) if settings[3] else layer.forward(layer.image(x), w)
    return y if bias is None else y + per_channel(script.stored(bias), y.ndim)


@lowers("convolution_backward")
def _convolution_backward(
    script: Script, node: Node, g: Array, x: Array, w: Array, bias_shape: Any, *settings: Any
) -> list[Array | None]:
    *settings, wanted = settings  # type: ignore[assignment]
    g, w = script.stored(g), script.stored(w)
    layer = _convolution_of(script, x, w, g.shape, *settings)
    image, output = (g, x) if settings[3] else (x, g)
    found: list[Array | None] = [None] * 3
    if wanted[0] and settings[3]:
        found[0] = layer.forward(layer.image(g), w)
    elif wanted[0]:
        found[0] = layer.backward(layer.output(g), w)
    if wanted[1]:
        found[1] = layer.of_weight(layer.image(image), layer.output(output))
    if wanted[2]:
        found[2] = script.sum(g, [0, *range(2, g.ndim)]).reshape(g.shape[1:2])
    return found


def _pool(image: Shape, output: Shape, size: Shape, stride: Shape, *rest: Shape) -> _Windows:
    return _Windows.of(2, image, output, size, stride or size, *rest)


def _few_taps(size: Sequence[int]) -> bool:
    return size[0] * size[-1] <= _MOST_TAPS


def _inside(windows: _Windows, margins: Sequence[tuple[int, int]] = ((0, 0), (0, 0))) -> Any:
    """Returns whether each tap of each window is in the image or these margins, [h, w, taps]."""
    each = zip(windows.positions, windows.stride, windows.size, windows.dilation, strict=True)
    taps = [torch.arange(n)[:, None] * s + torch.arange(k) * d for n, s, k, d in each]
    sides = zip(taps, windows.image, windows.padding, margins, strict=True)
    rows, columns = ((at >= pad - a) & (at < pad + n + b) for at, n, pad, (a, b) in sides)
    return (rows[:, None, :, None] & columns[None, :, None, :]).flatten(2)


@lowers("max_pool2d_with_indices", lambda node: _few_taps(node.args[1]), private=1)
def _max_pool(script: Script, node: Node, x: Array, *settings: Any) -> list[View]:
    """Returns each window's maximum, and its place in the window.

    The first largest wins, or the last NaN.
    """
    windows = _pool(x.shape, node.output.shape, *settings[:4])
    opened = script.padded(x, windows.margins, -math.inf).viewed(windows.opened)
    largest: Operand = -math.inf
    which: Operand = 0
    if any(windows.padding):
        which = script.constant(_inside(windows).int().argmax(2))
    for tap, (row, column) in enumerate(product(*map(range, windows.size))):
        value = opened.select(x.ndim + 1, column).select(x.ndim, row)
        larger, is_nan = value > largest, unequal(value, value)
        largest = where(is_nan, value, where(larger, value, largest))
        which = where(is_nan, tap, where(larger, tap, which))
    assert isinstance(largest, Array) and isinstance(which, Array)
    return script.copied(largest, which, order=order_of(x))


@lowers("max_pool2d_with_indices_backward", lambda node: _few_taps(node.args[2]))
def _max_pool_backward(script: Script, node: Node, g: Array, x: Array, *settings: Any) -> View:
    windows, which = _pool(x.shape, g.shape, *settings[:4]), settings[-1]
    chosen = equal(windows.per_window(which), script.positions(windows.size))
    g = _in_order(script, g, order_of(which))
    return windows.scattered(
        script, x.shape, where(chosen, windows.per_window(g), 0), order_of(which)
    )


def _in_order(script: Script, x: Array, order: list[int]) -> Array:
    return x if order_of(x)[-1] == order[-1] else script.copied(x, order=order)[0]


def _average(
    script: Script, image: Shape, output: Shape, *settings: Any
) -> tuple[_Windows, Operand]:
    """Returns the windows, and what each one's sum is divided by."""
    size, stride, padding, _, counts_padding, divisor = settings
    windows = _pool(image, output, size, stride, padding, (1,))
    margins = [(pad, pad) if counts_padding else (0, 0) for pad in windows.padding]
    counts = _inside(windows, margins).sum(2)
    return windows, divisor or (
        script.constant(counts) if counts.unique().numel() > 1 else int(counts[0, 0])
    )


@lowers("avg_pool2d")
def _average_pool(script: Script, node: Node, x: Array, *settings: Any) -> Array:
    windows, divisor = _average(script, x.shape, node.output.shape, *settings)
    opened = script.padded(x, windows.margins).viewed(windows.opened)
    return script.sum(opened, [-2, -1]).reshape(node.output.shape) / divisor


@lowers("avg_pool2d_backward")
def _average_pool_backward(script: Script, node: Node, g: Array, x: Array, *settings: Any) -> View:
    windows, divisor = _average(script, x.shape, g.shape, *settings)
    share = _in_order(script, script.stored(g / divisor), order_of(x))
    return windows.scattered(script, x.shape, windows.per_window(share), order_of(x))
