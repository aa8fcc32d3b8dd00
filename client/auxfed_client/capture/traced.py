"""Tensors without data, and the memory that they share with their views."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from auxfed_client.capture.builder import Builder, Layout
from auxfed_client.capture.graph import Value
from auxfed_client.model.purity import Uncapturable
from auxfed_client.trees import map_tensors


@dataclass(eq=False)
class Memory:
    """What one allocation holds. A write makes a new value, and the views are read from that."""

    builder: Builder
    content: Value
    layout: Layout
    """How `content` lies in it."""
    size: int
    owner: str | None = None
    """What it is, if it outlives the pass and so may not be written to."""
    version: int = 0

    @classmethod
    def under(
        cls, builder: Builder, tensor: Tensor, value: Value, owner: str | None = None
    ) -> "Memory":
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        return cls(builder, value, Layout.of(tensor), size, owner)

    def read(self, layout: Layout) -> Value:
        if layout == self.layout:
            return self.content
        return self.builder.read(self._flat(), layout)

    def write(self, layout: Layout, new: Value) -> None:
        if self.owner:
            raise Uncapturable(f"it overwrites {self.owner}")
        if layout != self.layout and not layout.fills(self.size):
            new, layout = self.builder.write(self._flat(), layout, new), Layout((self.size,), (1,))
        self.content, self.layout, self.version = new, layout, self.version + 1

    def _flat(self) -> Value:
        if not self.layout.fills(self.size):
            raise Uncapturable("it addresses a tensor's memory directly")
        return self.builder.flat(self.content, self.layout)


class Traced(Tensor):
    """What the user's code gets in place of a tensor while it is recorded.

    It has a shape but no data, so the code can learn a value only through an operation that the
    recorder sees. That is why a graph holds for every batch of its shape.
    """

    real_tensor: Tensor
    graph_value: Value
    memory: Memory
    memory_version: int

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, real: Tensor, value: Value, memory: Memory) -> "Traced":
        traced: Traced = Tensor._make_wrapper_subclass(
            cls, real.shape, real.stride(), real.storage_offset(), None, real.dtype, real.layout,
            value.device,
        )  # fmt: skip
        traced.real_tensor, traced.memory = real, memory
        traced.graph_value, traced.memory_version = value, memory.version
        return traced

    def __init__(self, real: Tensor, value: Value, memory: Memory) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_tensors(kept_constant, (args, kwargs or {}))
        return func(*args, **kwargs)

    def current(self) -> Value:
        """Returns its value, after any writes to other views of its memory."""
        if self.memory_version != self.memory.version:
            self.graph_value = self.memory.read(Layout.of(self.real_tensor))
            self.memory_version = self.memory.version
        return self.graph_value

    def overwrite(self, new: Value) -> None:
        self.memory.write(Layout.of(self.real_tensor), new)
        self.graph_value, self.memory_version = new, self.memory.version


def kept_constant(tensor: Tensor) -> Tensor:
    """Returns the data of a tensor that outlived its recording, as one in a cache of masks does."""
    if not isinstance(tensor, Traced):
        return tensor
    if tensor.memory.content.varies:
        raise Uncapturable("it keeps a tensor from one pass for another")
    return tensor.real_tensor
