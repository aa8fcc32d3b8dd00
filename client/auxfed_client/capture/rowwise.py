"""Proves, from its operations, that a pass treats each example of its batch alone.

Only then may a batch be padded, or taken in pieces. An operation that isn't known here ends the
proof, so a mistake by omission costs speed and never exactness.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from auxfed_client.capture import rules
from auxfed_client.capture.graph import Graph, Node, Value, aten, needed
from auxfed_client.capture.rules import ops
from auxfed_client.data.examples import digest
from auxfed_client.model.frozen import as_stored
from auxfed_client.trees import map_leaves


class _Rows(NamedTuple):
    """Where a value has its examples: entry i of `axis` belongs to example (i // run) % n."""

    axis: int
    run: int = 1


class _ExamplesMeet(Exception):
    """The end of a proof: an operation may mix examples."""


_ALONG = dict.fromkeys(ops("slice.Tensor _softmax _log_softmax _safe_softmax cumsum glu"), 1)
_ALONG |= dict.fromkeys(ops("split.Tensor unsafe_split.Tensor split_with_sizes"), 2)
"""These work along one axis and keep it. The number is the place of its argument."""
_REDUCTIONS = dict.fromkeys(
    ops("""sum.dim_IntList mean.dim amax amin logsumexp var.correction std.correction max.dim
    min.dim argmax select.int unbind.int"""),
    1,
) | {aten.linalg_vector_norm.default: 2}
_FIRST_AXIS = dict.fromkeys([*rules.POOLS, *ops("convolution native_group_norm")], 1)
_FIRST_AXIS |= dict.fromkeys(ops("reflection_pad2d upsample_nearest2d upsample_bilinear2d"), 1)
_FIRST_AXIS |= dict.fromkeys(ops("bmm nll_loss_forward nll_loss2d_forward"), 2)
_FIRST_AXIS[rules.ATTENTION[0]] = 3
"""These treat each entry of the first axis alone, in this many leading arguments."""
_SIZE_ARGUMENTS = {aten.reshape.default: 1, aten.expand.default: 1}
_SIZE_ARGUMENTS[aten.native_group_norm.default] = 3


def per_example_form(graph: Graph) -> str | None:
    """Returns a fingerprint of what the pass does to one example, or None if examples may meet.

    Passes over batches of two sizes that have the same fingerprint compute the same function.
    """
    examples = graph.batch[-1].shape[0]
    by_example = all(value.shape[:1] == (examples,) for value in (*graph.batch, graph.losses))
    if examples < 2 or not by_example or graph.new_buffers or not graph.stock_backward:
        return None
    if graph.conditions:  # they are of the whole batch
        return None
    proof = _Proof(graph, examples)
    try:
        return proof.fingerprint()
    except _ExamplesMeet:
        return None


class _Proof:
    """A walk through a graph that follows where each value has its examples."""

    def __init__(self, graph: Graph, examples: int) -> None:
        self._graph, self._examples = graph, examples
        self._rows: dict[Value, _Rows] = dict.fromkeys(graph.batch, _Rows(0))
        self._masks: set[Value] = set()
        """Tensors of independent draws, as dropout makes."""
        inputs = [*graph.batch, *graph.parameters, *graph.buffers.values()]
        self._names: dict[Value | None, int] = {value: i for i, value in enumerate(inputs)}

    def fingerprint(self) -> str:
        graph = self._graph
        forward = set(needed(self._graph.nodes, [self._graph.losses]))
        parts = []
        for node in graph.nodes:
            wiring = [self._names.get(value) for value in node.inputs]
            parts.append((_name(node.op), wiring, self._follow(node) if node in forward else None))
            self._names |= {
                value: len(self._names) + i for i, value in enumerate(node.outputs) if value
            }
        if self._rows.get(graph.losses) != _Rows(0):
            raise _ExamplesMeet
        return digest(parts, [self._names.get(value) for value in graph.gradients])

    def _follow(self, node: Node) -> Hashable:
        """Finds where the node's outputs have their examples. Returns the rest that defines it."""
        sized = _SIZE_ARGUMENTS.get(node.op)
        args = [arg for place, arg in enumerate(node.args) if place != sized], node.kwargs
        settings = repr(map_leaves(lambda arg: None if isinstance(arg, Value) else arg, args))
        if node.random or not self._masks.isdisjoint(node.inputs):
            if not any(value in self._rows for value in node.inputs):
                return settings, self._mask(node)
            if node.random or not rules.is_elementwise(node):
                raise _ExamplesMeet
        if not any(value in self._rows for value in node.inputs):
            return settings, *(self._whole(value) for value in node.inputs)
        expected, found = self._axes(node)
        if any(v in self._rows and expected.get(v) != self._rows[v] for v in node.inputs):
            raise _ExamplesMeet
        for value, rows in zip(node.outputs, found, strict=False):
            if value and rows:
                self._rows[value] = rows
        shapes = [self._share(v, self._rows.get(v)) for v in node.outputs[: len(found)] if v]
        return settings, *shapes, *(self._share(v, expected.get(v)) for v in node.inputs)

    def _mask(self, node: Node) -> Hashable:
        drawn = node.op is aten.bernoulli_.float
        if not (drawn or (rules.is_elementwise(node) and len(node.inputs) == 1)):
            raise _ExamplesMeet
        self._masks.add(node.output)
        return None

    def _whole(self, value: Value) -> Hashable:
        if value.constant is None:
            return value.shape
        constant = as_stored(value.constant)
        if constant.numel() > 2**16:  # a frozen weight
            return value.shape, constant.untyped_storage()._cdata, constant.storage_offset()
        return digest(constant.cpu())

    def _share(self, value: Value, rows: _Rows | None) -> Hashable:
        """Describes one example's part of a value. A constant's parts must all be alike."""
        mask = value in self._masks
        if rows is None or rows.axis < 0 or value.shape[rows.axis] == 1:
            if mask:  # one draw would serve the whole batch
                raise _ExamplesMeet
            return self._whole(value)
        shape = list(value.shape)
        shape[rows.axis] //= self._examples
        if value in self._rows or mask:
            return rows, *shape
        if value.constant is not None:
            apart = as_stored(value.constant).unflatten(rows.axis, (-1, self._examples, rows.run))
            first: Tensor = apart.narrow(rows.axis + 1, 0, 1)
            if bool((apart == first).all()):
                return rows, digest(first.cpu())
        repeated = value.made_by(aten.expand.default)
        if repeated and repeated.args[0].shape[rows.axis] == 1:
            return rows, *shape
        raise _ExamplesMeet

    def _axes(self, node: Node) -> tuple[dict[Value, _Rows], list[_Rows | None]]:
        """Returns where the inputs must have their examples, and where the outputs then do."""
        op, args = node.op, node.args
        source = next(value for value in node.inputs if value in self._rows)
        axis, run = rows = self._rows[source]
        outputs = len(node.outputs)

        def needs(condition: Any) -> None:
            if not condition:
                raise _ExamplesMeet

        def each(values: Any, where: _Rows) -> dict[Value, _Rows]:
            return {value: where for value in values if isinstance(value, Value)}

        if rules.is_elementwise(node) or op in rules.ELEMENTWISE_LOSSES:
            needs(op not in rules.ELEMENTWISE_LOSSES or args[rules.ELEMENTWISE_LOSSES[op]] == 0)
            from_end = axis - source.ndim
            expected = {value: _Rows(value.ndim + from_end, run) for value in node.inputs}
            return expected, [_Rows(node.output.ndim + from_end, run)] * outputs
        if op is aten.reshape.default:
            step = run * math.prod(source.shape[axis + 1 :])
            for new_axis, size in enumerate(node.output.shape):
                new_run, rest = divmod(step, math.prod(node.output.shape[new_axis + 1 :]))
                if not rest and size % (new_run * self._examples) == 0:
                    return {source: rows}, [_Rows(new_axis, new_run)]
            raise _ExamplesMeet
        if op is aten.permute.default:
            return {source: rows}, [_Rows(args[1].index(axis), run)]
        if op is aten.expand.default:
            return {source: rows}, [rows]
        if op in _ALONG:
            needs(args[_ALONG[op]] % source.ndim != axis)
            return {source: rows}, [rows] * outputs
        if op in _REDUCTIONS:
            dims = args[_REDUCTIONS[op]]
            dims = [dim % source.ndim for dim in ([dims] if isinstance(dims, int) else dims or [])]
            needs(dims and axis not in dims)
            lost = sum(dim < axis for dim in dims) if node.output.ndim < source.ndim else 0
            return {source: rows}, [_Rows(axis - lost, run)] * outputs
        if op in (aten.cat.default, aten.stack.default, aten.gather.default):
            dim, stacks = args[1] % node.output.ndim, op is aten.stack.default
            needs((stacks or dim != axis) and all(v.ndim == source.ndim for v in node.inputs))
            needs(len({value.shape[axis] for value in node.inputs}) == 1)
            return each(node.inputs, rows), [_Rows(axis + (stacks and dim <= axis), run)]
        if op in (aten.mm.default, aten.addmm.default):
            *bias, a, b = args
            needs(axis == 0 and b not in self._rows)
            return {a: rows} | {v: _Rows(v.ndim - 2, run) for v in bias}, [rows]
        if op is aten.embedding.default:
            needs(args[0] not in self._rows and not args[3])  # that scales by the batch's counts
            return {args[1]: rows}, [rows]
        if op is aten.index.Tensor:
            needs(args[1] == [source] and args[0] not in self._rows)
            return {source: rows}, [rows]
        if op is aten.native_layer_norm.default:
            needs(axis < source.ndim - len(args[1]))
            return {args[0]: rows}, [rows] * outputs
        if op is aten.constant_pad_nd.default:
            needs(axis < source.ndim - len(args[1]) // 2)
            return {source: rows}, [rows]
        if op is aten.native_batch_norm.default:
            needs(axis == 0 and not args[5])
            return {args[0]: rows}, [rows]
        if op is aten.mkldnn_rnn_layer.default:
            needs(args[0] in self._rows and self._rows[args[0]] == _Rows(1))
            return {args[0]: _Rows(1)} | each(args[5:7], _Rows(0)), [_Rows(1), _Rows(0), _Rows(0)]
        needs(
            op in _FIRST_AXIS and axis == 0 and not isinstance(node.kwargs.get("attn_mask"), Value)
        )
        needs(not _name(op).startswith("aten.nll_loss") or args[3] == 0)
        return each(args[: _FIRST_AXIS[op]], rows), [rows]


def _name(op: Any) -> str:
    return str(op) if hasattr(op, "overloadpacket") else str(op.__name__)
