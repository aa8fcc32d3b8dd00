"""A pass as a graph of PyTorch's operations, in which nothing is changed in place."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from auxfed_client.caching import cached_property
from auxfed_client.trees import leaves

aten = torch.ops.aten
Shape = tuple[int, ...]


@dataclass(eq=False)
class Value:
    """One client's tensor: an input of the graph, a constant, or the output of a node."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    varies: bool = True
    """Whether it can differ between clients or steps."""
    node: "Node | None" = None
    constant: Tensor | None = None

    @classmethod
    def like(cls, tensor: Tensor, varies: bool = True) -> "Value":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device, varies)

    @classmethod
    def of(cls, constant: Tensor) -> "Value":
        return cls(tuple(constant.shape), constant.dtype, constant.device, False, None, constant)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def made_by(self, op: object) -> "Node | None":
        """Returns the node that computes this value, if it is a call of `op`."""
        return self.node if self.node and self.node.op is op else None


@dataclass(eq=False)
class Node:
    """One call, with every positional argument given and with values in place of tensors."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: list[Value | None] = field(default_factory=list)
    strides: list[Shape] | None = None
    """How each input lay in memory, if the operation may depend on that."""
    writes: tuple[int, ...] = ()
    """The arguments that the operation overwrites. Their new values are the last outputs."""
    random: bool = False

    @cached_property
    def inputs(self) -> list[Value]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Value)]

    @property
    def output(self) -> Value:
        assert self.outputs[0] is not None
        return self.outputs[0]

    def bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a function of the input tensors alone, which supplies the other arguments."""
        args, kwargs, count = self.args, self.kwargs, len(self.inputs)
        if all(isinstance(arg, Value) for arg in args[:count]) and count <= len(args):
            rest = args[count:]
            return lambda *tensors: function(*tensors, *rest, **kwargs)

        def call(*tensors: Tensor) -> Any:
            take = iter(tensors).__next__
            filled = [_filled(arg, take) for arg in args]
            return function(*filled, **{k: _filled(arg, take) for k, arg in kwargs.items()})

        return call


def _filled(arg: Any, take: Callable[[], Tensor]) -> Any:
    if type(arg) is list:
        return [take() if type(item) is Value else item for item in arg]
    return take() if type(arg) is Value else arg


@dataclass(frozen=True)
class Graph:
    """A client's loss, its gradients and its new buffers, from its batch, weights and buffers."""

    nodes: list[Node]
    batch: list[Value]
    """The leaves of the inputs and targets, and last the examples' weights."""
    parameters: list[Value]
    buffers: dict[str, Value]
    """Those that may differ between clients. The others are constants."""
    losses: Value
    """What the loss function returned."""
    loss: Value
    gradients: list[Value | None]
    new_buffers: dict[str, Value]
    stock_backward: bool
    """Whether the backward pass was autograd's alone, without hooks or custom functions."""
    conditions: list[tuple[Value, bool]] = field(default_factory=list)
    """Truth values that follow from the batch alone. The graph holds only where they are these."""

    @property
    def random(self) -> bool:
        return any(node.random for node in self.nodes)

    def batched_share(self, apart: int) -> float:
        """Returns the share of its operations that is left if these many go client by client."""
        return 1 - apart / max(1, len(self.nodes))


def needed(nodes: Sequence[Node], results: Iterable[Value | None]) -> list[Node]:
    """Keeps the nodes behind `results`, those that draw random numbers, and assertions."""
    wanted, kept = set(results) - {None}, []
    for node in reversed(nodes):
        if node.random or not node.outputs or not wanted.isdisjoint(node.outputs):
            kept.append(node)
            wanted.update(node.inputs)
    return kept[::-1]


def window(memory: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
    """Returns the view with this layout into flat memory. Leading axes are kept."""
    memory = memory.contiguous()
    start = int(memory.storage_offset()) + offset
    return memory.as_strided((*memory.shape[:-1], *shape), (*memory.stride()[:-1], *strides), start)


def paste(memory: Tensor, new: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
    """Returns a copy of flat memory in which one `window` holds `new`."""
    memory = memory.clone(memory_format=torch.contiguous_format)
    window(memory, shape, strides, offset).copy_(new)
    return memory
