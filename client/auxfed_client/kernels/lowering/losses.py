"""The negative log-likelihood and the squared error."""

import math
from typing import Any

from auxfed_client.capture.graph import Node
from auxfed_client.kernels.arrays import Array, Operand, equal, full, where
from auxfed_client.kernels.lowering.registry import lowers
from auxfed_client.kernels.script import Script

_NONE, _MEAN = 0, 1  # a loss's reduction
_EXACT = 2**24
"""Labels are read as floats, which hold every whole number below this."""


def _of_rows(scores: int) -> Any:
    def applies(node: Node) -> bool:
        shape, ignored = node.args[scores].shape, node.args[scores + 4]
        return len(shape) == 2 and max(shape[1], abs(ignored)) < _EXACT

    return applies


def _at_label(script: Script, target: Array, classes: int, ignored: int, values: Operand) -> Array:
    """Returns [examples, classes], with `values` at each counted label and 0 elsewhere."""
    label = target.reshape((*target.shape, 1))
    chosen = where(equal(label, script.positions([classes])), values, 0)
    return where(equal(label, ignored), 0, chosen) if 0 <= ignored < classes else chosen


@lowers("nll_loss_forward", _of_rows(0), labels=1)
def _nll_loss(
    script: Script,
    node: Node,
    scores: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignored: int,
) -> tuple[Array, Array]:
    classes, axes = scores.shape[1], [1] if reduction == _NONE else [0, 1]
    outside = where(target < 0, 1, target >= classes)
    script.faults.append(script.sum(where(equal(target, ignored), 0, outside), [0]))
    terms = _at_label(
        script, target, classes, ignored, -scores if weight is None else -scores * weight
    )
    total: Array = script.sum(terms, axes).reshape(node.output.shape)
    if reduction == _NONE:
        return total, full(0)
    counted = _at_label(script, target, classes, ignored, 1 if weight is None else weight)
    mass = script.sum(counted, axes).reshape(())
    return total / mass if reduction == _MEAN else total, mass


@lowers("nll_loss_backward", _of_rows(1), labels=2)
def _nll_loss_backward(
    script: Script, node: Node, g: Array, scores: Array, target: Array, *rest: Any
) -> Array:
    weight, reduction, ignored, mass = rest
    g = -(g / mass if reduction == _MEAN else g).reshape((*g.shape, 1))
    return _at_label(script, target, scores.shape[1], ignored, g if weight is None else g * weight)


@lowers("mse_loss")
def _squared_error(script: Script, node: Node, x: Array, target: Array, reduction: int) -> Array:
    squares = (x - target) * (x - target)
    if reduction == _NONE:
        return squares
    total = script.sum(squares, range(squares.ndim)).reshape(())
    return total / math.prod(squares.shape) if reduction == _MEAN else total


@lowers("mse_loss_backward")
def _squared_error_backward(
    script: Script, node: Node, g: Array, x: Array, target: Array, reduction: int
) -> Array:
    return (x - target) * (2 / math.prod(x.shape) if reduction == _MEAN else 2) * g
