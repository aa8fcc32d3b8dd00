"""Sums of products over named axes: matrix products, and each pass of a convolution.

A vector's lanes must be neighbours in memory. So an operand is copied into another layout where
that is estimated to repay the copy.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from auxfed_client.kernels.arrays import Array, Operand, View, fma, formula
from auxfed_client.kernels.nests import Nest, Statement
from auxfed_client.kernels.schedules import schedule
from auxfed_client.kernels.script import Script

_CACHED = 40_000
"""How many floats the smaller operand may have, and still stay in a core's own cache."""
_COPY_CYCLES = 1.0
"""For each element that changes its layout."""


@dataclass(frozen=True)
class Term:
    """An operand or the result. `axes` has a letter for each axis of `opened(view)`."""

    view: View
    axes: str
    opened: Callable[[View], View] = lambda view: view
    innermost: Sequence[int] | None = None
    """The axes of `view` that may be made the innermost, if not all of them."""

    def layouts(self) -> Iterator[tuple[int | None, "Term"]]:
        """Gives the term as it is, and in new memory with each other innermost axis."""
        view = self.view
        yield None, self
        for axis in range(view.ndim) if self.innermost is None else self.innermost:
            if view.shape[axis] > 1 and view.strides[axis] != 1:
                order = [*(other for other in view.order if other != axis), axis]
                yield axis, replace(self, view=View.fresh(view.shape, order))

    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axes, self.opened(self.view).shape, strict=True))

    def over(self, sizes: dict[str, int], array: Array | None = None) -> Array:
        """Returns the view, or an array of its shape, with an axis for each of these letters."""

        def spread(view: View) -> View:
            strides = dict(zip(self.axes, (opened := self.opened(view)).strides, strict=True))
            own = [strides.get(letter, 0) if size > 1 else 0 for letter, size in sizes.items()]
            return opened.restrided([*sizes.values()], own)

        return (self.view if array is None else array.expand(self.view.shape)).viewed(spread)


def contract(script: Script, a: Term, b: Term, result: Term, overlaps: bool = False) -> View:
    """Returns Σ a·b over the axes that `result` lacks, in whichever layout is fastest.

    If the result `overlaps` itself, or has gaps, each element is the sum of all that falls on it.
    """
    a, b, result = _laid_out(script, a, b, result)
    if overlaps:
        script.assign((result.view, 0))
    _emit(script, a, b, result, result.view if overlaps else None, None)
    return result.view


def accumulate(script: Script, a: Term, b: Term, result: Term, start: Array, scale: Array) -> None:
    """Writes start + scale·Σ a·b to the result's own view."""
    a, b, result = _laid_out(script, a, b, replace(result, innermost=()))
    _emit(script, a, b, result, start, scale)


def multiply(script: Script, a: Array, b: Array) -> View:
    """Returns a matrix product. Leading axes are a batch."""
    batch, result = "abc"[: a.ndim - 2], View.fresh((*a.shape[:-1], b.shape[-1]))
    factors = Term(script.stored(a), f"{batch}ik"), Term(script.stored(b), f"{batch}kj")
    return contract(script, *factors, Term(result, f"{batch}ij"))


def _statement(
    a: Term, b: Term, result: Term, start: Array | None = None, scale: Array | None = None
) -> Statement:
    sizes = result.sizes() | a.sizes() | b.sizes()
    total: Array = formula("sum", a.over(sizes) * b.over(sizes))
    factor: Operand = 1 if scale is None else result.over(sizes, scale)
    if start is not None:
        total = fma(factor, total, result.over(sizes, start))
    reduced = frozenset(axis for axis, letter in enumerate(sizes) if letter not in result.axes)
    out = result.over(sizes)
    assert isinstance(out, View)
    return Statement(((out, total),), reduced)


def _laid_out(script: Script, a: Term, b: Term, result: Term) -> tuple[Term, Term, Term]:
    """Chooses the three layouts, and makes the copies that they need."""
    sizes = result.sizes() | a.sizes() | b.sizes()

    def options(term: Term) -> list[tuple[int | None, Term, set[int], set[int]]]:
        found = []
        for axis, each in term.layouts():
            strides = list(enumerate(each.over(sizes).viewed(lambda v: v).strides))  # type: ignore[attr-defined]
            found.append(
                (axis, each, {i for i, s in strides if s == 1}, {i for i, s in strides if s > 1})
            )
        return found

    def cycles(choice: Sequence[tuple[int | None, Term, set[int], set[int]]]) -> float:
        axes, terms, _, _ = zip(*choice, strict=True)
        copied = (t.view for t, axis in zip((a, b), axes, strict=False) if axis is not None)
        copied_to = (axis for axis in axes[:2] if axis is not None)
        fresh = [
            v for v, i in zip(copied, copied_to, strict=True) if _key(v, i) not in script.copies
        ]
        unusual = 0 if axes[2] is None else result.view.footprint / 4
        copying = _COPY_CYCLES * sum(math.prod(view.shape) for view in fresh)
        return schedule(Nest.of(_statement(*terms), script.unit)).cycles + copying + unusual

    def useful(choice: Sequence[tuple[int | None, Term, set[int], set[int]]]) -> bool:
        """Returns whether one axis has no gaps in any term, and is the reason for every change."""
        gaps = set[int]().union(*(wide for _, _, _, wide in choice))
        changed = [contiguous for axis, _, contiguous, _ in choice if axis is not None]
        return not changed or bool(set.intersection(*changed) - gaps)

    choices = filter(useful, product(options(a), options(b), options(result)))
    (of_a, new_a, *_), (of_b, new_b, *_), (_, result, *_) = min(choices, key=cycles)
    return _copy(script, a, of_a, new_a), _copy(script, b, of_b, new_b), result


def _key(view: View, innermost: int) -> tuple[View, int]:
    """Returns the key of a view's copy. A matrix and its transpose share their copies."""
    return view.permute(view.order), view.order.index(innermost)


def _copy(script: Script, term: Term, innermost: int | None, new: Term) -> Term:
    if innermost is None:
        return term
    key, order = _key(term.view, innermost), term.view.order
    if key not in script.copies:
        script.assign((new.view, term.view))
        script.copies[key] = new.view.permute(order)
    back = [order.index(axis) for axis in range(len(order))]
    return replace(term, view=script.copies[key].permute(back))


def _emit(
    script: Script, a: Term, b: Term, result: Term, start: Array | None, scale: Array | None
) -> None:
    """Takes a long sum in parts, if that lets the smaller operand stay in the cache."""
    first, later = (_statement(a, b, result, each, scale) for each in (start, result.view))
    factors = [
        v for term in (a, b) for v in term.over(result.sizes() | a.sizes() | b.sizes()).views()
    ]
    if len(factors) < 2 or not (axes := [i for i in first.reduced if first.shape[i] > 1]):
        script.statements.append(first)
        return
    for axis in range(len(first.shape)):
        if axis not in first.reduced and all(view.moves_along(axis) for view in factors):
            factors = [view.narrow(axis, 0, 1) for view in factors]
    smaller = min(factors, key=lambda view: view.footprint)
    axis = max(axes, key=lambda axis: (first.shape[axis] >= 8, smaller.strides[axis]))
    length, parts = first.shape[axis], -(-smaller.footprint // _CACHED)
    parts = min(parts, math.prod(first.shape[i] for i in axes) // 128) or 1
    size = -(-length // parts)
    size = -(-size // 16) * 16 if size > 16 or any(v.strides[axis] == 1 for v in factors) else size
    for at in range(0, length, size):
        statement, count = later if at else first, min(size, length - at)
        ((out, total),) = statement.writes
        part = out.narrow(axis, at, count), total.narrow(axis, at, count)
        script.statements.append(replace(statement, writes=(part,)))
