"""Strided views of memory, and elementwise formulas over them that are not yet computed.

Every element is a float of the run's type. A truth value is 0 or 1.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from auxfed_client.caching import cached_property

Shape = tuple[int, ...]


class NeedsCopy(Exception):
    """The error for a shape that no strides can give."""


@dataclass(eq=False)
class Buffer:
    """One client's memory for one array."""

    size: int
    number: float | None = None
    """Its only value, if that is known, in which case it needs no memory."""
    constant: Tensor | None = None
    is_bytes: bool = False
    """Whether it holds unsigned bytes, which are read as floats."""


class Array(ABC):
    """A view of memory, or an elementwise formula over views."""

    shape: Shape

    @abstractmethod
    def viewed(self, change: Callable[["View"], "View"]) -> Self:
        """Returns the array that results from changing each of its views in the same way."""

    @abstractmethod
    def views(self) -> list["View"]:
        """Returns the distinct views that it reads."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def permute(self, order: Sequence[int]) -> Self:
        def change(view: View) -> View:
            shape, strides = ([each[a] for a in order] for each in (view.shape, view.strides))
            return view.restrided(shape, strides)

        return self.viewed(change)

    def expand(self, shape: Sequence[int]) -> Self:
        def change(view: View) -> View:
            own = (s if n > 1 else 0 for n, s in zip(view.shape, view.strides, strict=True))
            return view.restrided(shape, [*[0] * (len(shape) - view.ndim), *own])

        return self if tuple(shape) == self.shape else self.viewed(change)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Self:
        def change(view: View) -> View:
            shape, strides = list(view.shape), list(view.strides)
            shape[axis], strides[axis] = length, strides[axis] * step
            return view.restrided(shape, strides, start * view.strides[axis])

        return self.viewed(change)

    def select(self, axis: int, index: int) -> Self:
        shape = list(self.shape)
        del shape[axis]
        return self.narrow(axis, index, 1).reshape(shape)

    def reshape(self, shape: Sequence[int]) -> Self:
        """Returns it in this shape.

        Raises `NeedsCopy` if it would merge axes that aren't neighbours in memory.
        """
        return self.viewed(lambda view: view.restrided(shape, _reshaped_strides(view, shape)))

    def split_axis(self, axis: int, parts: int) -> Self:
        return self.reshape(
            (*self.shape[:axis], parts, self.shape[axis] // parts, *self.shape[axis + 1 :])
        )

    def __add__(self, other: "Operand") -> "Formula":
        return formula("add", self, other)

    def __radd__(self, other: float) -> "Formula":
        return formula("add", other, self)

    def __sub__(self, other: "Operand") -> "Formula":
        return formula("sub", self, other)

    def __rsub__(self, other: float) -> "Formula":
        return formula("sub", other, self)

    def __mul__(self, other: "Operand") -> "Formula":
        return formula("mul", self, other)

    def __rmul__(self, other: float) -> "Formula":
        return formula("mul", other, self)

    def __truediv__(self, other: "Operand") -> "Formula":
        return formula("div", self, other)

    def __rtruediv__(self, other: float) -> "Formula":
        return formula("div", other, self)

    def __neg__(self) -> "Formula":
        return formula("mul", self, -1)

    def __lt__(self, other: "Operand") -> "Formula":
        return formula("lt", self, other)

    def __le__(self, other: "Operand") -> "Formula":
        return formula("le", self, other)

    def __gt__(self, other: "Operand") -> "Formula":
        return formula("lt", other, self)

    def __ge__(self, other: "Operand") -> "Formula":
        return formula("le", other, self)


Operand = Array | float


@dataclass(frozen=True)
class View(Array):
    """A buffer's elements, by shape, strides and offset."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def fresh(cls, shape: Sequence[int], order: Sequence[int] | None = None) -> "View":
        """Returns a view of new memory. `order` has its axes, the outermost first."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], step = step, step * shape[axis]
        return cls(Buffer(step), tuple(shape), tuple(strides))

    def viewed(self, change: Callable[["View"], "View"]) -> "View":
        return change(self)

    def views(self) -> list["View"]:
        return [] if self.buffer.number is not None else [self]

    def restrided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + shift)

    def moves_along(self, axis: int) -> bool:
        return self.shape[axis] > 1 and self.strides[axis] != 0

    @property
    def order(self) -> list[int]:
        """Its axes from the outermost in memory to the innermost that moves."""
        return sorted(range(self.ndim), key=lambda a: (self.moves_along(a), -self.strides[a]))

    @property
    def footprint(self) -> int:
        """How many distinct elements it has, at most."""
        moving = [(self.shape[a], self.strides[a]) for a in self.order if self.moves_along(a)]
        count = 1
        for size, stride in reversed(moving):
            count = min(count * size, count + (size - 1) * stride)
        return count


@dataclass(frozen=True, eq=False)
class Formula(Array):
    """An elementwise operation on arrays, not yet computed."""

    op: str
    args: tuple[Array, ...]
    shape: Shape

    def viewed(self, change: Callable[[View], View]) -> "Formula":
        done: dict[Array, Array] = {}
        for part in self.parts:
            if isinstance(part, Formula):
                args = tuple(done[arg] for arg in part.args)
                done[part] = result = replace(part, args=args, shape=args[0].shape)
            else:
                done[part] = part.viewed(change)
        return result

    def views(self) -> list[View]:
        return [view for part in self.parts if isinstance(part, View) for view in part.views()]

    @cached_property
    def parts(self) -> list[Array]:
        """Everything in it, once each, with arguments before the formulas that take them."""
        return [*dict.fromkeys(part for arg in self.args for part in parts_of(arg)), self]


def parts_of(array: Array) -> list[Array]:
    return array.parts if isinstance(array, Formula) else [array]


def full(number: float, shape: Sequence[int] = ()) -> View:
    return View(Buffer(1, number=float(number)), tuple(shape), (0,) * len(shape))


def formula(op: str, *operands: Operand) -> Formula:
    """Returns an elementwise operation, whose operands broadcast as PyTorch's do."""
    arrays = [each if isinstance(each, Array) else full(each) for each in operands]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return Formula(op, tuple(array.expand(shape) for array in arrays), shape)


def fma(a: Operand, b: Operand, c: Operand) -> Formula:
    """Returns a·b + c, rounded once."""
    return formula("fma", a, b, c)


def where(condition: Array, then: Operand, otherwise: Operand) -> Formula:
    return formula("where", condition, then, otherwise)


def equal(a: Operand, b: Operand) -> Formula:
    return formula("eq", a, b)


def unequal(a: Operand, b: Operand) -> Formula:
    return formula("ne", a, b)


def clamp(x: Array, low: float = -math.inf, high: float = math.inf) -> Array:
    """Limits x to this range. NaN stays NaN."""
    x = where(x < low, low, x) if low > -math.inf else x
    return where(x > high, high, x) if high < math.inf else x


def _runs(view: View) -> Iterator[tuple[int, int]]:
    """Gives the size and stride of each run of axes that steps evenly, from the last."""
    size, stride = 1, 0
    for own_size, own_stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if own_size == 1:
            continue
        if size > 1 and own_stride != size * stride:
            yield size, stride
            size = 1
        size, stride = size * own_size, stride if size > 1 else own_stride
    yield size, stride


def _reshaped_strides(view: View, shape: Sequence[int]) -> list[int]:
    runs, left, stride, strides = _runs(view), 1, 0, []
    for size in reversed(shape):
        if size > 1 and left == 1:
            left, stride = next(runs)
        if left % size:
            raise NeedsCopy
        strides.append(stride if size > 1 else 0)
        left, stride = left // size, stride * size
    return strides[::-1]
