"""Chooses how to run a nest: which axis fills the vectors, and what stays in registers.

The choice comes from a count of instructions, and never from a clock, so it is the same everywhere.
"""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import combinations, product
from typing import NamedTuple

from auxfed_client.kernels.functions import FROM_C
from auxfed_client.kernels.nests import Nest

_LATENCY = 4
"""Cycles before an addition's result can be used."""
_SLOW = {"div": 8, "sqrt": 10, "number": 0, "sum": 0, "max": 0}
"""Each other operation counts as one, and two of those fit in a cycle."""
_C_CALL = 40


class Schedule(NamedTuple):
    """A way to run a nest, with the cycles that it is estimated to take."""

    cycles: float
    vector: int
    """The axis that runs along a vector's lanes."""
    tile: tuple[int, ...]
    """How many entries of each axis one turn of the loops covers."""
    order: tuple[int, ...]
    """The loops, outermost first. Those that reduce are last."""


@cache
def schedule(nest: Nest) -> Schedule:
    """Returns the schedule that is estimated to be the fastest."""
    axes = range(len(nest.shape))
    contiguous = [axis for axis in axes if any(strides[axis] == 1 for strides in nest.strides)]
    gapless = [axis for axis in contiguous if all(strides[axis] <= 1 for strides in nest.strides)]
    thin = all(nest.shape[axis] < nest.unit.lanes // 2 for axis in gapless)
    estimates = [_Estimate(nest, axis) for axis in (axes if thin else gapless)]
    cycles, vector, tile = min(
        (each.cycles(tile), each.vector, tile) for each in estimates for tile in each.tiles()
    )
    return Schedule(cycles, vector, tile, _order(nest, vector))


def _order(nest: Nest, vector: int) -> tuple[int, ...]:
    """Sweeps the largest array once, and the smaller ones, which stay in the cache, many times."""
    inner = nest.behind([arg for place in nest.reductions for arg in nest.code[place].args])
    read = [nest.strides[int(nest.code[p].detail)] for p in inner if nest.code[p].op == "load"]
    read.sort(key=lambda strides: -_span(nest, strides))
    gathered = [strides for strides in nest.strides if strides[vector] > 1]

    def depth(axis: int) -> list[bool]:
        return [*(not strides[axis] for strides in read), any(s[axis] == 1 for s in gathered)]

    return *sorted(nest.parallel, key=depth), *sorted(nest.reduced)


def _span(nest: Nest, strides: tuple[int, ...]) -> int:
    return sum((size - 1) * stride for size, stride in zip(nest.shape, strides, strict=True))


class _Estimate:
    """A count of a nest's cycles, given the axis of its vectors."""

    def __init__(self, nest: Nest, vector: int) -> None:
        self._nest, self.vector, self._lanes = nest, vector, nest.unit.lanes
        terms = [nest.code[place].args[0] for place in nest.reductions]
        self._inner = self._count(nest.behind(terms))
        self._outer = self._count(nest.behind(list(nest.results)))
        everywhere = frozenset(nest.parallel)
        for strides in nest.strides[: len(nest.results)]:
            self._outer["memory", everywhere] += 2 * self._accesses(strides)
        for place in nest.reductions:
            if nest.code[nest.code[place].args[0]].op != "mul":  # or else it is one fma
                self._inner["arithmetic", nest.axes[place]] += 1
            if vector in nest.reduced:
                self._outer["arithmetic", nest.axes[place]] += 3 * int(math.log2(self._lanes))
        self._turns = math.prod(self._vectors(a, nest.shape[a]) for a in nest.reduced)

    def _accesses(self, strides: tuple[int, ...]) -> int:
        return 1 if strides[self.vector] <= 1 else 2 * self._lanes

    def _vectors(self, axis: int, entries: int) -> int:
        return -(-entries // self._lanes) if axis == self.vector else entries

    def _count(self, places: set[int]) -> Counter[tuple[str, frozenset[int]]]:
        """Sums the instructions that load and that compute, by the axes that they depend on."""
        nest, counts = self._nest, Counter[tuple[str, frozenset[int]]]()
        for place in sorted(places):
            op, _, detail = nest.code[place]
            if op == "load":
                counts["memory", nest.axes[place]] += self._accesses(nest.strides[int(detail)])
            else:
                cost = _C_CALL * self._lanes if op in FROM_C else _SLOW.get(op, 1)
                counts["arithmetic", nest.axes[place]] += cost
        return counts

    def tiles(self) -> Iterator[tuple[int, ...]]:
        """Gives the tiles whose running totals fit in the registers."""
        nest = self._nest
        least = [self._lanes if axis == self.vector else 1 for axis in range(len(nest.shape))]
        yield tuple(least)
        if not nest.reductions:
            return
        is_product = len(nest.reductions) == 1 and sum(self._inner.values()) == 3
        room = nest.unit.registers - 1 if is_product else 5
        for axes in combinations(nest.parallel, min(2, len(nest.parallel))):
            most = (min(room, self._vectors(axis, nest.shape[axis])) for axis in axes)
            for counts in product(*(range(1, n + 1) for n in most)):
                if math.prod(counts) * len(nest.reductions) + min(counts, default=1) <= room:
                    tile = least.copy()
                    for axis, count in zip(axes, counts, strict=True):
                        tile[axis] *= count
                    yield tuple(tile)

    def cycles(self, tile: tuple[int, ...]) -> float:
        nest, total = self._nest, 0.0
        tiled = [axis for axis in nest.parallel if tile[axis] > 1]
        others = math.prod(nest.shape[axis] for axis in nest.parallel if axis not in tiled)
        for pieces in product(*(blocks(nest.shape[axis], tile[axis]) for axis in tiled)):
            sizes = {a: self._vectors(a, n) for a, (_, _, n) in zip(tiled, pieces, strict=True)}
            cycles = self._time(self._outer, sizes)
            if nest.reductions:
                cycles += self._turns * max(_LATENCY, self._time(self._inner, sizes))
            total += cycles * math.prod(count for _, count, _ in pieces)
        return total * others

    @staticmethod
    def _time(counts: Counter[tuple[str, frozenset[int]]], sizes: dict[int, int]) -> float:
        totals = {"memory": 0, "arithmetic": 0}
        for (kind, axes), count in counts.items():
            totals[kind] += count * math.prod(n for axis, n in sizes.items() if axis in axes)
        return max(totals.values()) / 2 + totals["memory"] / 8 + 0.25


def blocks(length: int, tile: int) -> list[tuple[int, int, int]]:
    """Returns the start, the number and the size of an axis's whole tiles, and of the last one."""
    whole, rest = divmod(length, tile)
    found = [(0, whole, tile), (whole * tile, 1, rest)]
    return [(start, count, size) for start, count, size in found if count and size]
