"""Turns a graph into a program in which compiled routines take turns with PyTorch's operations."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from auxfed_client.capture.builder import Layout
from auxfed_client.capture.graph import Node, Value, needed
from auxfed_client.capture.program import Call, Program
from auxfed_client.kernels import fusion
from auxfed_client.kernels.arrays import Array, Buffer, Formula, View
from auxfed_client.kernels.division import turns
from auxfed_client.kernels.lowering import ENTRIES
from auxfed_client.kernels.masks import Masks, are_masks
from auxfed_client.kernels.nests import Statement, VectorUnit
from auxfed_client.kernels.routine import Picked, Routine, Workspace
from auxfed_client.kernels.script import Script
from auxfed_client.trees import map_leaves

_LARGEST_FORMULA = 48


@dataclass
class _Turn:
    """The compiled statements between two of PyTorch's turns."""

    statements: list[Statement]


class Translation:
    """A graph on its way to a program of compiled routines and PyTorch's operations.

    Add the nodes, then any statements of the caller's own, and then ask for the program. The
    parameters are read from one flat vector for each client, which is the input `weights`.
    """

    def __init__(self, unit: VectorUnit, parameters: Sequence[Value]) -> None:
        self.script = Script(unit)
        self._arrays: dict[Value, Any] = {}
        self._as_tensors: set[Value] = set()
        self._memory: dict[Buffer, Value] = {}
        """For each buffer that is a tensor: that tensor, [C, size]."""
        self._steps: list[Node | _Turn] = []
        self._calls: dict[Node, Call] = {}
        self._parameters = parameters
        self.imported = 0
        """How many numbers compiled code reads from PyTorch's tensors, for each client."""
        self.exports = False
        """Whether any of PyTorch's operations reads the weights, or what was computed here."""
        self.masks: dict[Value, Masks] = {}
        """The input that the caller has to draw for each client, if there is one."""
        self.weights, views = self.flat_input()
        self._arrays.update(zip(parameters, views, strict=True))
        self._weights_buffer = views[0].buffer

    def input(self, size: int) -> tuple[Value, View]:
        """Declares an input, [C, size], which statements may also write to."""
        view = View.fresh([size])
        return self._tensor_of(view.buffer), view

    def flat_input(self) -> tuple[Value, list[View]]:
        """Declares an input that has the layout of the weights."""
        value, whole = self.input(self.size())
        return value, self.by_parameter(whole)

    def size(self, parameters: int | None = None) -> int:
        """Returns how many weights the first so many parameters have, or all of them."""
        return sum(math.prod(parameter.shape) for parameter in self._parameters[:parameters])

    def by_parameter(self, flat: View) -> list[View]:
        """Cuts a vector into a view for each of the first parameters, as many as it covers."""
        views, start = [], 0
        for packed in (View.fresh(parameter.shape) for parameter in self._parameters):
            if start + packed.buffer.size > flat.buffer.size:
                break
            views.append(flat.restrided(packed.shape, packed.strides, start))
            start += packed.buffer.size
        return views

    def add(self, nodes: Sequence[Node], results: Sequence[Value]) -> None:
        if are_masks(draws := [node for node in nodes if node.random]):
            self._declare_masks(draws)
            nodes = [node for node in nodes if not node.random]
        nodes = needed(nodes, results)
        readers = Counter([*results, *(v for node in nodes for v in dict.fromkeys(node.inputs))])
        for compiled, others in turns(nodes, set(results), self.script.dtype):
            for node in compiled:
                self._lower(node, readers)
            if others:
                exports = [self._export(value) for node in others for value in node.inputs]
                self.exports |= any(exports)
                self._end_turn([*filter(None, exports), *others])

    def array(self, value: Value) -> Array:
        """Returns a value as compiled code reads it."""
        if value not in self._arrays:
            constant = value.constant
            found = self._import(value) if constant is None else self.script.constant(constant)
            self._arrays[value] = found
        return self._arrays[value]  # type: ignore[no-any-return]

    def apart_from_weights(self, array: Array) -> Array:
        """Returns an array that keeps its values when the weights are overwritten."""
        shares = any(view.buffer is self._weights_buffer for view in array.views())
        return self.script.copied(array)[0] if shares else array

    def result(self, value: Value) -> Value:
        """Returns a value for the program to give back, which outlasts a change of the weights."""
        if value.dtype != self.script.dtype and value not in self._arrays:
            return value
        return self._result(self.array(value), value.dtype)

    def faults(self) -> list[Value]:
        """Returns a result that is nonzero where PyTorch would have raised an error, if any can."""
        counts = self.script.faults
        return [self._result(reduce(Array.__add__, counts), self.script.dtype)] if counts else []

    def _result(self, array: Array, dtype: torch.dtype) -> Value:
        value = Value(array.shape, dtype, torch.device("cpu"))
        self._arrays[value] = self._in_memory(self.apart_from_weights(array))
        return value

    def program(
        self, results: Sequence[Value], written: Sequence[Value], scratch: Workspace
    ) -> Program:
        """Builds the program.

        `results` come from `result`, and `written` are the inputs that statements write to.
        """
        self._end_turn([*filter(None, map(self._export, results))])
        read = {value for step in self._steps if isinstance(step, Node) for value in step.inputs}
        wanted = {buffer for buffer, value in self._memory.items() if value in {*read, *written}}
        compiled = [step for step in self._steps if isinstance(step, _Turn)]
        for turn in reversed(compiled):
            turn.statements = fusion.needed(turn.statements, wanted)
        visits = Counter(buffer for turn in compiled for buffer in _buffers(turn.statements))
        for buffer, count in visits.items():
            if count > 1 and buffer.constant is None:
                self._tensor_of(buffer)
        nodes: list[Node] = []
        made = {*written, self.weights}
        for step in self._steps:
            if isinstance(step, Node):
                nodes.append(step)
            elif step.statements:
                nodes.append(self._routine(step.statements, made, scratch))
        return Program(nodes, results, self._calls)

    def _declare_masks(self, draws: Sequence[Node]) -> None:
        masks = [(math.prod(node.output.shape), node.args[1]) for node in draws]
        value, whole = self.input(sum(size for size, _ in masks))
        self.masks[value], start = Masks(masks, self.script.dtype), 0
        self.imported += whole.buffer.size
        for node, (size, _) in zip(draws, masks, strict=True):
            assert node.strides
            layout = Layout(node.output.shape, node.strides[0]).packed()
            self._arrays[node.output] = whole.restrided(layout.shape, layout.strides, start)
            start += size

    def _lower(self, node: Node, readers: Counter[Value]) -> None:
        def as_array(arg: Any) -> Any:
            return self.array(arg) if isinstance(arg, Value) else arg

        args, kwargs = map_leaves(as_array, (node.args, node.kwargs))
        found = ENTRIES[node.op].lower(self.script, node, *args, **kwargs)
        for value, array in zip(
            node.outputs, [found] if isinstance(found, Array) else found, strict=True
        ):
            if value is None or not readers[value]:
                continue
            if isinstance(array, Array):
                assert array.shape == value.shape, node.op
            if isinstance(array, Formula) and (
                readers[value] > 1 or len(array.parts) > _LARGEST_FORMULA
            ):
                array = self.script.stored(array)
            self._arrays[value] = array

    def _tensor_of(self, buffer: Buffer) -> Value:
        value = Value((buffer.size,), self.script.dtype, torch.device("cpu"))
        return self._memory.setdefault(buffer, value)

    def _node(self, function: Callable[..., Any], inputs: list[Value], outputs: list[Any]) -> Node:
        node = Node(function, tuple(inputs), outputs=outputs)
        self._calls[node] = Call(function, inputs, outputs, expands=True)
        return node

    def _import(self, value: Value) -> View:
        view, pack = View.fresh(value.shape), partial(_as_rows, self.script.dtype)
        self._steps.append(self._node(pack, [value, self.weights], [self._tensor_of(view.buffer)]))
        self._as_tensors.add(value)
        self.imported += view.buffer.size
        return view

    def _in_memory(self, array: Array) -> View:
        view = self.script.stored(array)
        known = view.buffer.number is not None or view.buffer.constant is not None
        return self.script.copied(view)[0] if known else view

    def _export(self, value: Value) -> Node | None:
        """Returns the node that makes a tensor of a value, if PyTorch doesn't have it yet."""
        if value not in self._arrays or value in self._as_tensors or value.constant is not None:
            return None
        self._as_tensors.add(value)
        view = self._arrays[value] = self._in_memory(self._arrays[value])
        return self._node(
            partial(_as_tensor, view, value.dtype), [self._tensor_of(view.buffer)], [value]
        )

    def _end_turn(self, following: list[Node]) -> None:
        self._steps += [_Turn(self.script.statements), *following]
        self.script.statements = []

    def _routine(self, statements: list[Statement], made: set[Value], scratch: Workspace) -> Node:
        statements = fusion.fused(statements, self._memory, self.script.unit)
        written = {view.buffer for statement in statements for view in statement.destinations}
        touched = dict.fromkeys([self._weights_buffer, *_buffers(statements)])
        tensors = {buffer: self._memory[buffer] for buffer in touched if buffer in self._memory}
        outputs = [b for b, value in tensors.items() if b in written and value not in made]
        inputs = [buffer for buffer in tensors if buffer not in outputs]
        routine = Routine(statements, inputs, outputs, self.script.unit, scratch)
        return self._node(routine, *([tensors[b] for b in each] for each in (inputs, outputs)))


def _buffers(statements: Sequence[Statement]) -> list[Buffer]:
    return list(dict.fromkeys(view.buffer for each in statements for view in each.views))


def _as_rows(dtype: torch.dtype, tensor: Tensor, weights: Tensor | Picked) -> Tensor:
    """Returns [C, size], with each row packed, and apart from the weights."""
    clients = tensor.shape[0]
    distinct = tensor if tensor.stride(0) else tensor[:1]
    rows = distinct.reshape(distinct.shape[0], -1)
    memory = (weights if isinstance(weights, Tensor) else weights.source).untyped_storage()
    if rows.dtype != dtype or rows.stride(1) != 1 or rows.untyped_storage()._cdata == memory._cdata:
        rows = rows.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return rows if distinct is tensor else rows.expand(clients, -1)


def _as_tensor(view: View, dtype: torch.dtype, rows: Tensor) -> Tensor:
    start = int(rows.storage_offset()) + view.offset
    return rows.as_strided((rows.shape[0], *view.shape), (rows.stride(0), *view.strides), start).to(
        dtype
    )
