"""Operations that pick, rearrange or join elements."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from auxfed_client.capture.graph import Node, paste, window
from auxfed_client.kernels.arrays import Array, Shape, View
from auxfed_client.kernels.lowering.registry import lowers
from auxfed_client.kernels.script import Script


@lowers("reshape", view=True)
def _reshape(script: Script, node: Node, x: Array, shape: list[int]) -> Array:
    return script.reshape(x, shape)


@lowers("permute", view=True)
def _permute(script: Script, node: Node, x: Array, order: list[int]) -> Array:
    return x.permute(order)


@lowers("expand", view=True)
def _expand(script: Script, node: Node, x: Array, shape: list[int]) -> Array:
    return script.stored(x).expand(shape)


@lowers("select.int", view=True)
def _select(script: Script, node: Node, x: Array, dim: int, index: int) -> Array:
    return x.select(dim % x.ndim, index % x.shape[dim])


def _sliced(dim: int, start: int | None, end: int | None, step: int, view: View) -> View:
    taken = range(view.shape[dim])[start:end:step]
    return view.narrow(dim, taken.start, len(taken), step)


@lowers("slice.Tensor", view=True)
def _slice(script: Script, node: Node, x: Array, dim: int, *bounds: Any) -> Array:
    return x.viewed(partial(_sliced, dim, *bounds))


def _parts(dim: int, sizes: Sequence[int]) -> list[Callable[[View], View]]:
    ends = zip(sizes, accumulate(sizes), strict=True)
    return [partial(_sliced, dim, end - size, end, 1) for size, end in ends]


@lowers("split.Tensor unsafe_split.Tensor split_with_sizes", view=True)
def _split(script: Script, node: Node, x: Array, sizes: object, dim: int) -> list[Array]:
    return [x.viewed(part) for part in _parts(dim, [v.shape[dim] for v in node.outputs if v])]


@lowers("unbind.int", view=True)
def _unbind(script: Script, node: Node, x: Array, dim: int) -> list[Array]:
    return [x.select(dim % x.ndim, index) for index in range(x.shape[dim])]


@lowers("cat")
def _cat(script: Script, node: Node, parts: list[Array], dim: int) -> Array:
    places = _parts(dim, [part.shape[dim] for part in parts])
    return script.assemble(node.output.shape, list(zip(places, parts, strict=True)))


def _with_axis(x: Array, dim: int) -> Array:
    dim %= x.ndim + 1
    return x.reshape((*x.shape[:dim], 1, *x.shape[dim:]))


@lowers("stack")
def _stack(script: Script, node: Node, parts: list[Array], dim: int) -> Array:
    return _cat(script, node, [_with_axis(part, dim) for part in parts], dim)


@lowers("slice_backward")
def _slice_backward(script: Script, node: Node, g: Array, shape: Shape, *place: Any) -> Array:
    return script.assemble(shape, [(partial(_sliced, *place), g)], fill=0)


@lowers("select_backward")
def _select_backward(
    script: Script, node: Node, g: Array, shape: Shape, dim: int, at: int
) -> Array:
    at %= shape[dim]
    return _slice_backward(script, node, _with_axis(g, dim), shape, dim, at, at + 1, 1)


@lowers("constant_pad_nd", lambda node: min(node.args[1], default=0) >= 0)
def _pad(script: Script, node: Node, x: Array, pads: list[int], value: float) -> Array:
    return script.padded(x, list(zip(pads[::2], pads[1::2], strict=True))[::-1], value)


def _window_of(shape: Shape, strides: Shape, offset: int, memory: View) -> View:
    (step,) = memory.strides
    return memory.restrided(shape, [step * stride for stride in strides], step * offset)


@lowers([window], view=True)
def _window(script: Script, node: Node, memory: Array, *layout: Any) -> Array:
    return memory.viewed(partial(_window_of, *layout))


@lowers([paste])
def _paste(script: Script, node: Node, memory: Array, new: Array, *layout: Any) -> Array:
    return script.assemble(memory.shape, [(partial(_window_of, *layout), new)], fill=memory)
