"""Rules for a GPU, where a call for each client never pays.

An operation that has no rule of ours takes `torch.vmap`'s, if that has one.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from auxfed_client.capture.graph import Node
from auxfed_client.capture.rules import fold, on_gpu, over, rule, unfold


def mapped(node: Node) -> Callable[..., Any] | None:
    """Returns vmap's rule as a function of the node's input tensors, if it has one for the node."""
    name = getattr(node.op, "name", None)
    if node.random or node.writes or not (name and node.inputs and any(node.outputs)):
        return None
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name(), "FuncTorchBatched"):
        return None
    if any(
        value.device != node.inputs[0].device for value in (*node.inputs, *node.outputs) if value
    ):
        return None
    call = node.bound(node.op)

    def present(*tensors: Tensor) -> list[Tensor]:
        found = call(*tensors)
        each = zip([found] if isinstance(found, Tensor) else found, node.outputs, strict=True)
        return [tensor for tensor, value in each if value]

    together = torch.vmap(present, tuple(0 if value.varies else None for value in node.inputs))

    def run(*tensors: Tensor) -> list[Tensor | None]:
        pairs = zip(tensors, node.inputs, strict=True)
        found = iter(together(*(tensor if value.varies else tensor[0] for tensor, value in pairs)))
        return [next(found) if value else None for value in node.outputs]

    with suppress(RuntimeError):  # a rule may refuse some arguments
        blanks = (torch.empty(2, *v.shape, dtype=v.dtype, device="meta") for v in node.inputs)
        each = zip(run(*blanks), node.outputs, strict=True)
        if all(v is None or (t is not None and t.shape[1:] == v.shape) for t, v in each):
            return run
    return None


def _in_joined_tables(indices: Tensor, rows: int) -> Tensor:
    """Returns the rows of the clients' tables, laid end to end. One out of range stays so."""
    starts = torch.arange(0, len(indices) * rows, rows, device=indices.device)
    moved = indices + starts.view(-1, *[1] * (indices.ndim - 1))
    return moved.masked_fill_((indices < 0) | (indices >= rows), -1)


@rule("embedding", on_gpu)
def _embedding(node: Node, tables: Tensor, indices: Tensor, *rest: Any) -> Any:
    if tables.stride(0) == 0:
        return node.op(tables[0], indices)
    return node.op(fold(tables), _in_joined_tables(indices, tables.shape[1]))


@rule("embedding_dense_backward", on_gpu)
def _embedding_backward(
    node: Node, gradient: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Any:
    joined = _in_joined_tables(indices, rows), len(indices) * rows
    tables = node.op(gradient, *joined, -1, by_frequency).unflatten(0, (-1, rows))
    if padding >= 0:
        tables[:, padding].zero_()
    return tables


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return fold(gates if bias is None else gates + bias[:, None])  # type: ignore[no-any-return]


@rule("_thnn_fused_lstm_cell _thnn_fused_gru_cell")
def _cell(
    node: Node, from_input: Tensor, from_hidden: Tensor, state: Tensor, *biases: Tensor | None
) -> Any:
    """Takes the clients' batches as one. The kernel only adds its biases to the gates."""
    gates = map(_biased, (from_input, from_hidden), biases)
    return unfold(node, len(state), node.op(*gates, fold(state)))


@rule("_thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward")
def _cell_backward(node: Node, *args: Any) -> Any:
    """Its last outputs are the biases' gradients, which are its first, summed over the examples."""
    *tensors, has_bias = args
    found = node.op(*map(fold, tensors), False)
    biases = len(found) // 2
    apart = [each.unflatten(0, (len(tensors[-1]), -1)) for each in found[:-biases]]
    return *apart, *(each.sum(1) if has_bias else None for each in apart[:biases])


@rule("_fused_rms_norm")
def _rms_norm(node: Node, x: Tensor, shape: list[int], weight: Tensor | None, eps: Any) -> Any:
    y, scale = node.op(x, shape, None, eps)
    return y if weight is None else y.mul_(over(x, weight)), scale


@rule("_fused_rms_norm_backward")
def _rms_norm_backward(
    node: Node,
    gradient: Tensor,
    x: Tensor,
    shape: list[int],
    scale: Tensor,
    weight: Tensor | None,
    wanted: list[bool],
) -> Any:
    inner = gradient if weight is None else gradient * over(x, weight)
    args = inner.contiguous(), x, shape, scale.contiguous(), None, [True, False]
    of_x, of_weight = node.op(*args)[0] if wanted[0] else None, None
    if wanted[1]:
        of_weight = (gradient * x * scale).reshape(len(x), -1, *shape).sum(1).to(x.dtype)
    return of_x, of_weight
