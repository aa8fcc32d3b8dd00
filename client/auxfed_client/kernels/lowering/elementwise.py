"""Arithmetic, comparisons and activations, with the formulas that PyTorch's own kernels use."""

import math
from collections.abc import Callable
from typing import Any

import torch

from auxfed_client.capture.graph import Node
from auxfed_client.kernels.arrays import Array, Operand, clamp, equal, formula, unequal, where
from auxfed_client.kernels.lowering.registry import lowers
from auxfed_client.kernels.script import Script


def exp(x: Array) -> Array:
    return formula("exp", x)


def tanh(x: Array) -> Array:
    return formula("tanh", x)


def sigmoid(x: Array) -> Array:
    return formula("sigmoid", x)


def rsqrt(x: Array) -> Array:
    return 1 / formula("sqrt", x)


def _scaled(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else x * factor


def _or(x: Array, y: Array) -> Array:
    return where(x, 1, unequal(y, 0))


def _clamp(x: Array, low: float | None = None, high: float | None = None) -> Array:
    return clamp(x, -math.inf if low is None else low, math.inf if high is None else high)


def _normal_cdf(x: Array, approximate: str) -> Array:
    if approximate == "none":
        return 0.5 * formula("erfc", x * -math.sqrt(0.5))
    return 0.5 * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))


def _gelu_backward(g: Array, x: Array, approximate: str = "none") -> Array:
    cdf = _normal_cdf(x, approximate)
    if approximate == "none":
        return g * (cdf + x * exp(-0.5 * x * x) * math.sqrt(0.5 / math.pi))
    inner = math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * (x * x))
    return g * (cdf + 2 * x * cdf * (1 - cdf) * inner)


_POWERS: dict[float, Callable[[Array], Array]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    0.5: lambda x: formula("sqrt", x),
    -0.5: rsqrt,
}

_NUMBERS: dict[str, Callable[..., Array]] = {
    "add.Tensor add.Scalar": lambda x, y, places=1, alpha=1: x + _scaled(y, places * alpha),
    "sub.Tensor sub.Scalar": lambda x, y, places=1, alpha=1: x - _scaled(y, places * alpha),
    "rsub.Scalar": lambda x, y, alpha: y - _scaled(x, alpha),
    "mul.Tensor mul.Scalar": lambda x, y: x * y,
    "div.Tensor div.Scalar": lambda x, y: x / y,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "abs": lambda x: formula("abs", x),
    "sqrt": lambda x: formula("sqrt", x),
    "log": lambda x: formula("log", x),
    "rsqrt": rsqrt,
    "exp": exp,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "relu": lambda x: clamp(x, 0),
    "threshold_backward": lambda g, x, threshold: where(x <= threshold, 0, g),
    "clamp clamp_min hardtanh": _clamp,
    "hardtanh_backward": lambda g, x, low, high: where(x > low, where(x < high, g, 0), 0),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda g, x, slope, is_result: where(x > 0, g, g * slope),
    "silu": lambda x: x / (1 + exp(-x)),
    "silu_backward": lambda g, x: g * (s := sigmoid(x)) * (1 + x * (1 - s)),
    "gelu": lambda x, approximate="none": x * _normal_cdf(x, approximate),
    "gelu_backward": _gelu_backward,
    "hardsigmoid": lambda x: clamp(x + 3, 0, 6) / 6,
    "hardsigmoid_backward": lambda g, x: where(x > -3, where(x < 3, g / 6, 0), 0),
    "where.self": where,
    "masked_fill.Scalar": lambda x, mask, value: where(mask, value, x),
    "_to_copy": lambda x, **settings: x,
}
_TRUTHS: dict[str, Callable[..., Array]] = {
    "lt.Scalar lt.Tensor": lambda x, y: x < y,
    "le.Scalar le.Tensor": lambda x, y: x <= y,
    "gt.Scalar gt.Tensor": lambda x, y: x > y,
    "ge.Scalar ge.Tensor": lambda x, y: x >= y,
    "eq.Scalar eq.Tensor": equal,
    "ne.Scalar ne.Tensor": unequal,
    "logical_not bitwise_not": lambda x: equal(x, 0),
    "logical_and bitwise_and.Tensor": lambda x, y: where(x, unequal(y, 0), 0),
    "logical_or bitwise_or.Tensor": _or,
}


def _register(formulas: dict[str, Callable[..., Array]], truths: bool) -> None:
    def applies(node: Node) -> bool:
        plain = all(not isinstance(arg, complex) and arg == arg for arg in node.args)
        return plain and (node.output.dtype == torch.bool) == truths

    def lowering(function: Callable[..., Array]) -> Callable[..., Array]:
        def lower(script: Script, node: Node, *args: Any, **kwargs: Any) -> Array:
            return function(*(_once(script, node, arg) for arg in args), **kwargs)

        return lower

    for names, function in formulas.items():
        lowers(names, applies)(lowering(function))


def _once(script: Script, node: Node, arg: Any) -> Any:
    """Stores an operand that broadcasts, so that it isn't computed again for each use."""
    return script.stored(arg) if isinstance(arg, Array) and arg.shape != node.output.shape else arg


_register(_NUMBERS, truths=False)
_register(_TRUTHS, truths=True)


@lowers(
    "pow.Tensor_Scalar", lambda node: node.args[1] in _POWERS and node.output.dtype != torch.bool
)
def _power(script: Script, node: Node, x: Array, exponent: float) -> Array:
    return _POWERS[exponent](x)


@lowers("nan_to_num")
def _nan_to_num(script: Script, node: Node, x: Array, *given: float | None) -> Array:
    largest = torch.finfo(script.dtype).max
    usual = 0, largest, -largest
    nan, high, low = (u if g is None else g for g, u in zip(given, usual, strict=True))
    return where(unequal(x, x), nan, where(x > largest, high, where(x < -largest, low, x)))
