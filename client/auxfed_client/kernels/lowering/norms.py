"""Sums, softmaxes and norm layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from auxfed_client.capture.graph import Node
from auxfed_client.kernels.arrays import Array, Shape, View, equal, fma, formula, full, where
from auxfed_client.kernels.lowering.elementwise import exp, rsqrt
from auxfed_client.kernels.lowering.images import per_channel
from auxfed_client.kernels.lowering.registry import lowers
from auxfed_client.kernels.script import Script


def _of_floats(node: Node) -> bool:
    return node.inputs[0].ndim > 0 and node.output.dtype != torch.bool


@lowers("sum sum.dim_IntList", _of_floats)
def _sum(
    script: Script, node: Node, x: Array, dims: Any = None, *rest: Any, **kwargs: Any
) -> Array:
    return script.sum(x, dims or range(x.ndim)).reshape(node.output.shape)


@lowers("mean mean.dim", _of_floats)
def _mean(script: Script, node: Node, x: Array, *rest: Any, **kwargs: Any) -> Array:
    return _sum(script, node, x, *rest) / (math.prod(x.shape) // math.prod(node.output.shape))


@lowers("_softmax _safe_softmax", _of_floats)
def _softmax(script: Script, node: Node, x: Array, dim: int, *rest: Any) -> Array:
    """Lowers a softmax. The safe one gives zeros for a row that is −∞ throughout."""
    x = script.stored(x)
    (top,) = script.reduce("max", [dim], x)
    weights = script.stored(exp(x - top))
    shares = weights * script.stored(1 / script.sum(weights, [dim]))
    return where(equal(top, -math.inf), 0, shares) if "safe" in str(node.op) else shares


@lowers("_log_softmax", _of_floats)
def _log_softmax(script: Script, node: Node, x: Array, dim: int, to_float: bool) -> Array:
    x = script.stored(x)
    shifted = x - script.reduce("max", [dim], x)[0]
    return shifted - script.stored(formula("log", script.sum(exp(shifted), [dim])))


@lowers("_softmax_backward_data", _of_floats)
def _softmax_backward(script: Script, node: Node, g: Array, y: Array, dim: int, _: Any) -> Array:
    g = script.stored(g)
    return y * (g - script.sum(g * y, [dim]))


@lowers("_log_softmax_backward_data", _of_floats)
def _log_softmax_backward(
    script: Script, node: Node, g: Array, y: Array, dim: int, _: Any
) -> Array:
    return g - exp(y) * script.sum(g, [dim])


def _count(x: Array, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _moments(script: Script, x: Array, axes: Sequence[int]) -> tuple[View, View]:
    """Returns the mean, and the variance about it."""
    mean = script.stored(script.sum(x, axes) / _count(x, axes))
    return mean, script.stored(script.sum((x - mean) * (x - mean), axes) / _count(x, axes))


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    if weight is None:
        return x if bias is None else x + bias
    return x * weight if bias is None else fma(x, weight, bias)


def _through_moments(g: Array, normal: Array, sums: Sequence[View], count: int) -> Array:
    """Returns the gradient of (x − mean)/deviation times the deviation, from Σg and Σg·normal."""
    return g - fma(normal, sums[1], sums[0]) * (1 / count)


def _channels(script: Script, rank: int, *arrays: Array | None) -> list[Any]:
    return [None if each is None else per_channel(script.stored(each), rank) for each in arrays]


def _flat(x: Array) -> Array:
    return x.reshape([math.prod(x.shape)])


@lowers("native_batch_norm")
def _batch_norm(script: Script, node: Node, x: Array, *rest: Any) -> list[Array | None]:
    weight, bias, *running = _channels(script, x.ndim, *rest[:4])
    training, momentum, eps = rest[4:]
    if not training:
        normal = (x - running[0]) * script.stored(rsqrt(running[1] + eps))
        return [_affine(normal, weight, bias), full(0, [0]), full(0, [0])]
    x, axes = script.stored(x), [0, *range(2, x.ndim)]
    mean, variance = _moments(script, x, axes)
    scale, count = script.stored(rsqrt(variance + eps)), _count(x, axes)
    batch = mean, variance * (count / (count - 1) if count > 1 else math.nan)
    pairs = zip(running, batch, strict=True)
    moved = [new * momentum + old * (1 - momentum) for old, new in pairs if old is not None]
    return [_affine((x - mean) * scale, weight, bias), *map(_flat, [mean, scale, *moved])]


@lowers("native_batch_norm_backward")
def _batch_norm_backward(script: Script, node: Node, g: Array, x: Array, *rest: Any) -> list[Array]:
    training, eps, _ = rest[5:]
    weight, mean, scale = _channels(
        script, x.ndim, rest[0], *(rest[3:5] if training else rest[1:3])
    )
    scale = scale if training else script.stored(rsqrt(scale + eps))
    g, normal, axes = script.stored(g), (x - mean) * scale, [0, *range(2, x.ndim)]
    sums = script.reduce("sum", axes, g, g * normal)
    of_x = _through_moments(g, normal, sums, _count(x, axes)) if training else g
    return [of_x * script.stored(_affine(scale, weight, None)), _flat(sums[1]), _flat(sums[0])]


@lowers("native_layer_norm")
def _layer_norm(script: Script, node: Node, x: Array, shape: list[int], *rest: Any) -> list[Array]:
    x = script.stored(x)
    mean, variance = _moments(script, x, range(-len(shape), 0))
    scale = script.stored(rsqrt(variance + rest[2]))
    return [_affine((x - mean) * scale, *rest[:2]), mean, scale]


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    script: Script, node: Node, g: Array, x: Array, shape: list[int], *rest: Any
) -> list[Array]:
    mean, scale, weight = rest[:3]
    g, normal = script.stored(g), (x - mean) * scale
    inner, axes = _affine(g, weight, None), range(-len(shape), 0)
    sums = script.reduce("sum", axes, inner, inner * normal)
    of_x = _through_moments(inner, normal, sums, _count(g, axes)) * scale
    sums = script.reduce("sum", range(x.ndim - len(shape)), g * normal, g)
    return [of_x, *(each.reshape(shape) for each in sums)]


@dataclass(frozen=True)
class _Groups:
    """GroupNorm's sums, taken first within each channel, so that any layout fills the vectors."""

    script: Script
    shape: Shape
    count: int

    def mean(self, sums: Array) -> Array:
        """Returns [examples, groups], from each channel's sum."""
        totals = self.script.sum(sums.split_axis(1, self.count), [2])
        return totals.reshape((self.shape[0], self.count)) / (
            math.prod(self.shape[1:]) / self.count
        )

    def spread(self, values: Array) -> Array:
        """Returns each channel's entry of [examples, groups], to broadcast with the input."""
        examples, channels, *pixels = self.shape
        each = values.reshape((*values.shape, 1)).expand((*values.shape, channels // self.count))
        (each,) = self.script.copied(each, order=range(3))
        return each.reshape((examples, channels, *[1] * len(pixels)))


@lowers("native_group_norm")
def _group_norm(script: Script, node: Node, x: Array, *rest: Any) -> list[Array]:
    x, groups, pixels = script.stored(x), _Groups(script, x.shape, rest[5]), range(2, x.ndim)
    mean = script.stored(groups.mean(script.sum(x, pixels)))
    centred = x - groups.spread(mean)
    scale = script.stored(rsqrt(groups.mean(script.sum(centred * centred, pixels)) + rest[6]))
    weight, bias = _channels(script, x.ndim, *rest[:2])
    return [_affine(centred * groups.spread(scale), weight, bias), mean, scale]


@lowers("native_group_norm_backward")
def _group_norm_backward(script: Script, node: Node, g: Array, x: Array, *rest: Any) -> list[Array]:
    groups, (weight,) = _Groups(script, x.shape, rest[6]), _channels(script, x.ndim, rest[2])
    mean, scale = map(groups.spread, rest[:2])
    g, normal = script.stored(g), (x - mean) * scale
    sums = script.reduce("sum", range(2, x.ndim), g * normal, g)
    along, level = (groups.spread(groups.mean(_affine(each, weight, None))) for each in sums)
    of_x = (_affine(g, weight, None) - fma(normal, along, level)) * scale
    return [of_x, *(script.reshape(s, x.shape[1:2]) for s in script.reduce("sum", [0], *sums))]
