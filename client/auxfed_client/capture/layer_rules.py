"""Rules for convolutions and norm layers, whose weights differ between clients.

On a CPU they pay only for small tensors. For large ones, a call for each client is faster.
"""

import math
from typing import Any

from torch import Tensor

from auxfed_client.capture.graph import Node
from auxfed_client.capture.rules import fold, on_gpu, over, rule

SMALL = 2**16
"""Up to this many elements for each client, a CPU gains from taking the clients together."""
WITHOUT_GROUPING = ("cpu",)
"""The devices on which a grouped convolution is slower than one for each client."""


def _pays(node: Node) -> bool:
    """Returns whether one call for all the clients is the faster way."""
    values = [*node.inputs, *filter(None, node.outputs)]
    return on_gpu(node) or all(math.prod(v.shape) <= SMALL for v in values)


def _applies(node: Node) -> bool:
    return _pays(node) and len({value.dtype for value in node.inputs}) == 1


def _as_channels(tensor: Tensor) -> Tensor:
    """Returns [clients, examples, channels, ...] as [examples, clients × channels, ...]."""
    return tensor.transpose(0, 1).flatten(1, 2).contiguous()


def _from_channels(tensor: Tensor | None, clients: int) -> Tensor | None:
    return None if tensor is None else tensor.unflatten(1, (clients, -1)).transpose(0, 1)


def _apart(tensor: Tensor | None, clients: int) -> Tensor | None:
    return None if tensor is None else tensor.unflatten(0, (clients, tensor.shape[0] // clients))


def _joined(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else fold(tensor).contiguous()


def _grouped_pays(node: Node) -> bool:
    return node.inputs[0].device.type not in WITHOUT_GROUPING and _applies(node)


@rule("convolution", _grouped_pays)
def _convolution(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    """Takes each client as a group of one grouped convolution."""
    clients, (*settings, groups) = x.shape[0], rest
    y = node.op(_as_channels(x), _joined(weight), _joined(bias), *settings, groups * clients)
    return _from_channels(y, clients)


@rule("convolution_backward", _grouped_pays)
def _convolution_backward(
    node: Node, gradient: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any
) -> Any:
    clients, (*settings, groups, wanted) = x.shape[0], rest
    tensors = _as_channels(gradient), _as_channels(x), _joined(weight)
    bias_shape = bias_shape and [clients * bias_shape[0]]
    of_x, *of_weights = node.op(*tensors, bias_shape, *settings, groups * clients, wanted)
    return _from_channels(of_x, clients), *(_apart(each, clients) for each in of_weights)


def _batch_norm_applies(node: Node) -> bool:
    """Its kernels get the types that they had, so a GPU needn't have them all alike."""
    return on_gpu(node) or _applies(node)


@rule("native_batch_norm", _batch_norm_applies)
def _batch_norm(node: Node, x: Tensor, *rest: Any) -> Any:
    """Takes each client's channels as channels of their own, which so have their own statistics."""
    clients = x.shape[0]
    args: list[Any] = [_as_channels(x), *map(_joined, rest[:4]), *rest[4:]]
    for place in node.writes:
        args[place] = args[place].clone()
    y, *statistics = node.op(*args)
    statistics += [args[place] for place in node.writes]
    return _from_channels(y, clients), *(_apart(each, clients) for each in statistics)


@rule("native_batch_norm_backward", _batch_norm_applies)
def _batch_norm_backward(node: Node, gradient: Tensor, x: Tensor, *rest: Any) -> Any:
    clients = x.shape[0]
    args = _as_channels(gradient), _as_channels(x), *map(_joined, rest[:5]), *rest[5:]
    of_x, *of_weights = node.op(*args)
    return _from_channels(of_x, clients), *(_apart(each, clients) for each in of_weights)


@rule("native_layer_norm", _applies)
def _layer_norm(
    node: Node, x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    y, mean, scale = node.op(x, shape, None, None, eps)
    y = y if weight is None else y.mul_(over(x, weight))
    return y if bias is None else y.add_(over(x, bias)), mean, scale


@rule("native_layer_norm_backward", _applies)
def _layer_norm_backward(
    node: Node,
    gradient: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: list[bool],
) -> Any:
    def summed(terms: Tensor) -> Tensor:
        return terms.reshape(x.shape[0], -1, *shape).sum(1)

    inner = gradient if weight is None else gradient * over(x, weight)
    args = inner.contiguous(), x, shape, mean.contiguous(), scale.contiguous(), None, None
    of_x = node.op(*args, [True, False, False])[0] if wanted[0] else None
    of_weight = summed(gradient * (x - mean) * scale) if wanted[1] else None
    return of_x, of_weight, summed(gradient) if wanted[2] else None
