"""Transcendental functions in float32, as polynomials that a CPU takes a vector at a time.

Float64 ones are calls to the C library.
"""

import math
from collections.abc import Callable, Sequence

from auxfed_client.kernels.arrays import Array, Operand, clamp, fma, formula, where

_ROUNDER = 1.5 * 2**23
"""Adding this to a float32 leaves no bits for a fraction."""
_LN2_HIGH = 355 / 512
_ERFC = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_ERFC_SCALE = 0.3275911
"""Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7."""


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Returns c₁·x + c₂·x² + …"""
    total: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return x * total


def _reduced(x: Array) -> tuple[Array, Array]:
    """Returns a whole n and a small p for which eˣ = 2ⁿ·(1 + p)."""
    n = fma(x, 1 / math.log(2), _ROUNDER) - _ROUNDER
    rest = fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x))
    return n, _polynomial(rest, [1 / math.factorial(k) for k in range(1, 8)])


def _exp(x: Array) -> Array:
    vanishes = x < -104  # some processors take a hundred cycles to underflow
    n, p = _reduced(where(vanishes, 0, clamp(x, high=89)))
    half = fma(n, 0.5, _ROUNDER) - _ROUNDER  # 2ⁿ itself may be out of range
    return where(vanishes, 0, (1 + p) * formula("two_to", half) * formula("two_to", n - half))


def _sigmoid(x: Array) -> Array:
    n, p = _reduced(clamp(-x, -87, 87))
    power = formula("two_to", n)
    return where(x < -87, 0, 1 / fma(power, p, power + 1))


def _tanh(x: Array) -> Array:
    n, p = _reduced(2 * clamp(x, -10, 10))
    power = formula("two_to", n)
    less_one = fma(power, p, power - 1)
    return less_one / (less_one + 2)


def _erfc(x: Array) -> Array:
    tail = _polynomial(1 / fma(formula("abs", x), _ERFC_SCALE, 1), _ERFC) * _exp(-x * x)
    return where(x < 0, 2 - tail, tail)


Expansions = dict[str, Callable[[Array], Array]]
IN_FLOAT32: Expansions = {"exp": _exp, "sigmoid": _sigmoid, "tanh": _tanh, "erfc": _erfc}
IN_FLOAT64: Expansions = {"sigmoid": lambda x: 1 / (1 + formula("exp", -x))}
FROM_C = ("exp", "tanh", "erfc", "log", "log1p")
