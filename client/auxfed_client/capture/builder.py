"""Builds a graph, and simplifies views as they are added."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from auxfed_client.capture.graph import Node, Shape, Value, aten, paste, window
from auxfed_client.model.purity import Uncapturable


class Layout(NamedTuple):
    """Where a tensor's elements lie in its memory."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    def packed(self) -> "Layout":
        """Returns the layout that has the same order, and no gaps."""
        strides, step = [0] * len(self.shape), 1
        for axis in reversed(self.order):
            strides[axis], step = step, step * self.shape[axis]
        return Layout(self.shape, tuple(strides))

    def same_strides(self, strides: Shape) -> bool:
        return all(
            a == b or n == 1 for a, b, n in zip(self.strides, strides, self.shape, strict=True)
        )

    def fills(self, size: int) -> bool:
        """Returns whether it holds each of `size` places in memory exactly once."""
        whole = self.offset == 0 and math.prod(self.shape) == size
        return whole and self.same_strides(self.packed().strides)


class Builder:
    """A graph under construction, which simplifies views as they are added."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, node: Node, outputs: Sequence[Value | None]) -> None:
        varies = node.random or any(value.varies for value in node.inputs)
        node.outputs = list(outputs)
        for output in filter(None, outputs):
            output.node, output.varies = node, varies
        self.nodes.append(node)

    def derived(self, op: Any, shape: Shape, source: Value, *args: Any) -> Value:
        """Adds a call whose one output has the type of its first argument."""
        if source.constant is not None and not any(isinstance(arg, Value) for arg in args):
            return Value.of(op(source.constant, *args))
        output = replace(source, shape=shape, constant=None)
        self.add(Node(op, (source, *args)), [output])
        return output

    def reshape(self, value: Value, shape: Shape) -> Value:
        if earlier := value.made_by(aten.reshape.default):
            value = earlier.args[0]
        if value.shape == shape:
            return value
        return self.derived(aten.reshape.default, shape, value, list(shape))

    def permute(self, value: Value, order: Sequence[int]) -> Value:
        if earlier := value.made_by(aten.permute.default):
            value, order = earlier.args[0], [earlier.args[1][axis] for axis in order]
        if list(order) == sorted(order):
            return value
        shape = tuple(value.shape[axis] for axis in order)
        return self.derived(aten.permute.default, shape, value, list(order))

    def expand(self, value: Value, shape: Shape) -> Value:
        if math.prod(shape) == math.prod(value.shape):
            return self.reshape(value, shape)
        value = self.reshape(value, (1,) * (len(shape) - value.ndim) + value.shape)
        return self.derived(aten.expand.default, shape, value, list(shape))

    def flat(self, value: Value, layout: Layout) -> Value:
        """Returns the memory that a tensor with this layout fills."""
        return self.reshape(self.permute(value, layout.order), (math.prod(value.shape),))

    def read(self, memory: Value, layout: Layout) -> Value:
        """Returns the tensor that has this layout in flat memory."""
        if not layout.fills(memory.shape[0]):
            return self.derived(window, layout.shape, memory, *layout)
        order = layout.order
        in_order = self.reshape(memory, tuple(layout.shape[axis] for axis in order))
        return self.permute(in_order, [order.index(axis) for axis in range(len(order))])

    def write(self, memory: Value, layout: Layout, new: Value) -> Value:
        """Returns flat memory in which the tensor with this layout has become `new`."""
        reach = 0
        for axis in reversed(layout.order):
            if layout.shape[axis] > 1 and layout.strides[axis] <= reach:
                raise Uncapturable("it writes to a view whose elements overlap")
            reach += layout.strides[axis] * (layout.shape[axis] - 1)
        return self.derived(paste, memory.shape, memory, new, *layout)
