"""How to take one operation for several clients in one call.

A rule gets the node's arguments, with a first axis for the clients on every tensor, and returns
the outputs in the same way. An operation without a rule is called for each client in turn.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from auxfed_client.capture.graph import Node, Value, aten, paste, window
from auxfed_client.capture.products import multiply
from auxfed_client.capture.schemas import is_pointwise

Rule = Callable[..., Any]

_NONE, _MEAN = 0, 1  # a loss's reduction
_FEW_CLASSES = 16
"""Fewer don't fill a CPU's vector registers, so the softmax is faster across the examples."""

_RULES: dict[Any, list[tuple[Rule, Callable[[Node], bool] | None]]] = {}


def ops(names: str) -> list[Any]:
    """Returns the operations that are named as `name` or `name.overload`."""
    parts = (name.partition(".") for name in names.split())
    return [getattr(getattr(aten, name), overload or "default") for name, _, overload in parts]


POOLS = ops("""max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d
    avg_pool2d_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward adaptive_max_pool2d
    adaptive_max_pool2d_backward""")
ATTENTION = ops("""_scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward""")
ELEMENTWISE_LOSSES = {
    **dict.fromkeys(ops("mse_loss smooth_l1_loss huber_loss soft_margin_loss"), 2),
    aten.binary_cross_entropy.default: 3,
    aten.binary_cross_entropy_with_logits.default: 4,
}
"""The place of each one's reduction."""


def is_elementwise(node: Node) -> bool:
    return is_pointwise(node.op) and not (node.random or node.writes)


def rule_for(node: Node) -> Callable[..., Any] | None:
    """Returns the rule as a function of the node's input tensors, if the node has one."""
    if node.random:
        return None
    if is_elementwise(node):
        return _elementwise(node)
    for rule, applies in _RULES.get(node.op, ()):
        if applies is None or applies(node):
            return node.bound(partial(rule, node))
    return None


def rule(names: str | Sequence[Any], when: Callable[[Node], bool] | None = None) -> Rule:
    def register(function: Rule) -> Rule:
        for op in ops(names) if isinstance(names, str) else names:
            _RULES.setdefault(op, []).append((function, when))
        return function

    return register


def _elementwise(node: Node) -> Callable[..., Any] | None:
    """Returns the rule for an elementwise node, if it has one.

    Tensors that all the clients share come as they are, since they broadcast.
    """
    inputs, rank = node.inputs, node.output.ndim
    types = {value.dtype for value in inputs} - {torch.bool}
    scalars = [value for value in inputs if value.varies and not value.ndim]
    if scalars and (len(types) > 1 or node.op is aten.masked_fill.Tensor):
        return None  # with an axis for the clients, a scalar would decide the result's type
    if any(value.varies and value.device != node.output.device for value in inputs):
        return None
    kwargs = {key: value for key, value in node.kwargs.items() if key != "memory_format"}
    call = Node(node.op, node.args, kwargs).bound(node.op)
    missing = [(slice(None), *[None] * (rank - v.ndim)) if v.varies else () for v in inputs]
    if "backward" in str(node.op) and not all(value.varies for value in inputs):
        # These never had to broadcast, and oneDNN's kernels don't.
        call = partial(_broadcast, call)
    if all(len(index) <= 1 for index in missing):
        return call
    return lambda *tensors: call(*(t[i] for t, i in zip(tensors, missing, strict=True)))


def _broadcast(call: Callable[..., Any], *tensors: Tensor) -> Any:
    return call(*torch.broadcast_tensors(*tensors))


def _past(dim: int) -> int:
    """Returns the same axis, counted past the clients' one."""
    return dim + 1 if dim >= 0 else dim


def on_gpu(node: Node) -> bool:
    return node.inputs[0].device.type != "cpu"


def _has_axes(node: Node) -> bool:
    return node.inputs[0].ndim > 0


def fold(tensor: Any) -> Any:
    """Makes the clients' batches into one."""
    return tensor.flatten(0, 1) if isinstance(tensor, Tensor) else tensor


def over(x: Tensor, weight: Tensor) -> Tensor:
    """Returns each client's weight, in a shape that broadcasts over the last axes of its x."""
    return weight[(slice(None), *[None] * (x.ndim - weight.ndim))]


def unfold(node: Node, clients: int, results: Any) -> list[Tensor | None]:
    pairs = zip([results] if isinstance(results, Tensor) else results, node.outputs, strict=True)
    return [result.reshape(clients, *value.shape) if value else None for result, value in pairs]


@rule("reshape")
def _reshape(node: Node, x: Tensor, shape: list[int]) -> Tensor:
    return x.reshape(x.shape[0], *shape)


@rule("expand")
def _expand(node: Node, x: Tensor, shape: list[int]) -> Tensor:
    return x.expand(x.shape[0], *shape)


@rule("permute")
def _permute(node: Node, x: Tensor, order: list[int]) -> Tensor:
    return x.permute(0, *[axis + 1 for axis in order])


@rule([window, paste])
def _leading_axes_kept(node: Node, *args: Any) -> Any:
    return node.op(*args)


@rule("select.int slice.Tensor unbind.int cumsum argmax max.dim min.dim glu _softmax _safe_softmax",
      lambda node: _has_axes(node) and node.args[1] is not None)  # fmt: skip
def _axis_second(node: Node, x: Tensor, dim: int, *rest: Any, **kwargs: Any) -> Any:
    return node.op(x, _past(dim), *rest, **kwargs)


@rule("split.Tensor unsafe_split.Tensor split_with_sizes _softmax_backward_data", _has_axes)
def _axis_third(node: Node, x: Tensor, other: Any, dim: int, *rest: Any) -> Any:
    return node.op(x, other, _past(dim), *rest)


@rule("select_backward slice_backward")
def _scatter(node: Node, gradient: Tensor, shape: list[int], dim: int, *rest: int) -> Any:
    return node.op(gradient, [gradient.shape[0], *shape], _past(dim), *rest)


@rule("cat stack", lambda node: len({value.ndim for value in node.inputs}) == 1)
def _join(node: Node, parts: list[Tensor], dim: int) -> Any:
    return node.op(parts, _past(dim))


@rule("gather", lambda node: all(value.ndim for value in node.inputs))
def _gather(node: Node, x: Tensor, dim: int, index: Tensor, **kwargs: Any) -> Tensor:
    return x.gather(_past(dim), index)


@rule("sum.dim_IntList mean.dim amax amin logsumexp var.correction std.correction", _has_axes)
def _reduce(node: Node, x: Tensor, dims: list[int] | None, *rest: Any, **kwargs: Any) -> Any:
    return node.op(x, [_past(dim) for dim in dims or range(x.ndim - 1)], *rest, **kwargs)


@rule("sum mean")
def _reduce_all(node: Node, x: Tensor, **kwargs: Any) -> Any:
    return node.op.overloadpacket(x.reshape(x.shape[0], -1), [1], **kwargs)


def _few_classes(x: Tensor, dim: int) -> bool:
    last = dim in (-1, x.ndim - 2)
    return last and x.is_cpu and x.shape[-1] < _FEW_CLASSES < math.prod(x.shape[:-1])


@rule("_log_softmax", _has_axes)
def _log_softmax(node: Node, x: Tensor, dim: int, to_float: bool) -> Any:
    if _few_classes(x, dim):
        return node.op(x.flatten(0, -2).T, 0, to_float).T.reshape(x.shape)
    return node.op(x, _past(dim), to_float)


@rule("_log_softmax_backward_data", _has_axes)
def _log_softmax_backward(node: Node, gradient: Tensor, y: Tensor, dim: int, dtype: Any) -> Any:
    if _few_classes(y, dim):
        return node.op(gradient.flatten(0, -2).T, y.flatten(0, -2).T, 0, dtype).T.reshape(y.shape)
    return node.op(gradient, y, _past(dim), dtype)


@rule("mm")
def _mm(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return multiply(a, b)


@rule("addmm", lambda node: all(factor == 1 for factor in node.kwargs.values()))
def _addmm(node: Node, bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return multiply(a, b, over(a, bias))


@rule(POOLS, lambda node: node.inputs[0].ndim == 4)
@rule("bmm")
def _examples_apart(node: Node, *args: Any) -> Any:
    """Takes the clients' batches as one. These treat each entry of their first axis alone."""
    return unfold(node, args[0].shape[0], node.op(*map(fold, args)))


@rule(ATTENTION, lambda node: node.kwargs.get("attn_mask") is None)
def _attention(node: Node, *args: Any, **kwargs: Any) -> Any:
    """Takes the clients' batches as one.

    The kernel assumes, without checking, that the last axes have no gaps.
    """
    dense = (a.contiguous() if isinstance(a, Tensor) and a.stride(-1) != 1 else a for a in args)
    return unfold(node, args[0].shape[0], node.op(*map(fold, dense), **kwargs))


def _shared(value: Value | None) -> bool:
    return value is None or not value.varies


@rule("embedding", lambda node: _shared(node.args[0]))
def _embedding(node: Node, table: Tensor, indices: Tensor, *rest: Any) -> Any:
    return node.op(table[0], indices, *rest)


@rule("nll_loss_forward", lambda node: node.args[0].ndim == 2 and _shared(node.args[2]))
def _nll_loss(
    node: Node, scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    weight = None if weight is None else weight[0]
    losses = node.op(fold(scores), fold(target), weight, _NONE, ignored)[0].view(target.shape)
    if reduction == _NONE:
        return losses, losses.new_zeros(target.shape[0])
    counted = target != ignored
    mass = counted if weight is None else weight[target * counted] * counted
    total = mass.sum(1, dtype=losses.dtype)
    return losses.sum(1) / total if reduction == _MEAN else losses.sum(1), total


@rule("nll_loss_backward", lambda node: node.args[1].ndim == 2 and _shared(node.args[3]))
def _nll_loss_backward(
    node: Node,
    gradient: Tensor,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    if reduction != _NONE:
        gradient = (gradient / total if reduction == _MEAN else gradient)[:, None].expand_as(target)
    weight = None if weight is None else weight[0]
    args = fold(gradient), fold(scores), fold(target), weight, _NONE, ignored, total[0]
    result: Tensor = node.op(*args)
    return result.reshape(scores.shape)


def _alike(values: Sequence[Value]) -> bool:
    return len({(value.shape, value.dtype) for value in values}) == 1


@rule(list(ELEMENTWISE_LOSSES), lambda node: _alike(node.inputs))
def _loss(node: Node, *args: Any) -> Tensor:
    place = ELEMENTWISE_LOSSES[node.op]
    losses: Tensor = node.op(*args[:place], _NONE, *args[place + 1 :])
    if args[place] == _NONE:
        return losses
    losses = losses.reshape(losses.shape[0], -1)
    return losses.mean(1) if args[place] == _MEAN else losses.sum(1)


@rule("mse_loss_backward smooth_l1_loss_backward huber_loss_backward",
      lambda node: _alike(node.inputs[1:]))  # fmt: skip
def _loss_backward(
    node: Node, gradient: Tensor, x: Tensor, target: Tensor, reduction: int, *rest: Any
) -> Any:
    gradient = over(x, gradient)
    gradient = gradient / math.prod(x.shape[1:]) if reduction == _MEAN else gradient
    return node.op(gradient.expand_as(x), x, target, _NONE, *rest)
