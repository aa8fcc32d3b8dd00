"""Writes a nest as a function in LLVM's assembly language.

The vectors and the order of every sum are explicit, and LLVM is given no licence to rearrange
arithmetic. So the result is the same whichever processor the function is compiled for.
"""

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from auxfed_client.kernels.functions import FROM_C
from auxfed_client.kernels.nests import Nest
from auxfed_client.kernels.schedules import blocks, schedule

NAME = "KERNEL"
"""The function is NAME(bases, places). View i starts at bases[places[2i]] + places[2i + 1]."""

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une", "lt_or_nan": "ult"}
_INTRINSICS = {"fma": "fma", "sqrt": "sqrt", "abs": "fabs"}


class _Point(NamedTuple):
    """One vector of a tile."""

    offsets: tuple[int, ...]
    filled: int
    """How many of its lanes lie within the arrays."""


class _Writer:
    """LLVM's instructions and loops, on vectors of `width` floats."""

    def __init__(self, double: bool, width: int) -> None:
        self.double, self.width = double, width
        self.scalar = "double" if double else "float"
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._block = "entry"

    @property
    def type(self) -> str:
        return f"<{self.width} x {self.scalar}>"

    def emit(self, instruction: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"

    def loop(
        self, count: int, carried: list[str], body: Callable[[str, list[str]], list[str]]
    ) -> list[str]:
        """Writes a loop, and returns the last values of the carried vectors.

        `body` takes the counter and the carried vectors, and returns their next values.
        """
        if count == 1:
            return body("0", carried)
        first = len(self.lines) + 1
        before, head = self._block, f"loop{first}"
        self.lines.append(f"br label %{head}\n{head}:")
        self._block = head
        counter, *current = (self.emit("phi") for _ in range(1 + len(carried)))
        following = body(counter, current)
        step = self.emit(f"add nuw nsw i64 {counter}, 1")
        more = self.emit(f"icmp ult i64 {step}, {count}")
        self.lines.append(f"br i1 {more}, label %{head}, label %after{first}\nafter{first}:")
        kinds = ["i64", *[self.type] * len(carried)]
        phis = zip(kinds, ["0", *carried], [step, *following], strict=True)
        for line, (kind, initial, later) in enumerate(phis, first):
            self.lines[line] += f" {kind} [{initial}, %{before}], [{later}, %{self._block}]"
        self._block = f"after{first}"
        return following

    def number(self, value: float) -> str:
        with np.errstate(over="ignore"):
            rounded = value if self.double else float(np.float32(value))
        return f"splat ({self.scalar} 0x{struct.pack('>d', rounded).hex().upper()})"

    def address(self, pointer: str, elements: int | str, element: str) -> str:
        return self.emit(f"getelementptr {element}, ptr {pointer}, i64 {elements}")

    def shuffle(self, a: str, b: str, lanes: Iterable[int], width: int | None = None) -> str:
        kind, picks = f"<{width or self.width} x {self.scalar}>", [f"i32 {i}" for i in lanes]
        mask = f"<{len(picks)} x i32> <{', '.join(picks)}>"
        return self.emit(f"shufflevector {kind} {a}, {kind} {b}, {mask}")

    def load(self, pointer: str, stride: int, filled: int, element: str) -> str:
        """Loads a vector. Lanes that aren't filled read no memory."""
        if stride > 1:
            each = (self.address(pointer, lane * stride, element) for lane in range(filled))
            return self._joined([self._read(place, element, "{}") for place in each])
        if stride == 0:
            one = self._joined([self._read(pointer, element, "{}")])
            return self.shuffle(one, "poison", [0] * self.width)
        part = self._read(pointer, element, f"<{filled} x {{}}>")
        lanes = [min(lane, filled) for lane in range(self.width)]
        return self.shuffle(part, "zeroinitializer", lanes, filled) if filled < self.width else part

    def _read(self, pointer: str, element: str, form: str) -> str:
        stored, wanted = form.format(element), form.format(self.scalar)
        value = self.emit(f"load {stored}, ptr {pointer}, align 1")
        return value if stored == wanted else self.emit(f"uitofp {stored} {value} to {wanted}")

    def store(self, vector: str, pointer: str, stride: int, filled: int, element: str) -> None:
        if stride > 1:
            for lane in range(filled):
                one, place = self._lane(vector, lane), self.address(pointer, lane * stride, element)
                self.lines.append(f"store {self.scalar} {one}, ptr {place}")
        else:
            part = self.shuffle(vector, "poison", range(filled)) if filled < self.width else vector
            self.lines.append(f"store <{filled} x {self.scalar}> {part}, ptr {pointer}, align 4")

    def compare(self, predicate: str, a: str, b: str) -> str:
        return self.emit(f"fcmp {predicate} {self.type} {a}, {b}")

    def select(self, mask: str, a: str, b: str) -> str:
        return self.emit(f"select <{self.width} x i1> {mask}, {self.type} {a}, {self.type} {b}")

    def operate(self, op: str, *args: str) -> str:
        if op in _ARITHMETIC:
            return self.emit(f"{_ARITHMETIC[op]} {self.type} {', '.join(args)}")
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.v{self.width}f{64 if self.double else 32}"
            return self._call(self.type, name, args)
        if op in FROM_C:
            name, each = op if self.double else f"{op}f", range(self.width)
            return self._joined(
                [self._call(self.scalar, name, [self._lane(args[0], i)]) for i in each]
            )
        assert op == "two_to" and not self.double, op
        integers = f"<{self.width} x i32>"  # adding 2²³ puts a whole number in the low bits
        biased = self.operate("add", *args, self.number(2**23 + 127))
        bits = self.emit(f"bitcast {self.type} {biased} to {integers}")
        exponent = self.emit(f"shl {integers} {bits}, splat (i32 23)")
        return self.emit(f"bitcast {integers} {exponent} to {self.type}")

    def combine(self, reduction: str, total: str, term: str) -> str:
        if reduction == "sum":
            return self.operate("add", total, term)
        larger = self.select(self.compare("ogt", term, total), term, total)
        return self.select(self.compare("uno", term, term), term, larger)

    def across_lanes(self, reduction: str, vector: str) -> str:
        """Reduces the vector's lanes, and returns a vector of one lane."""
        width = self.width
        while self.width > 1:
            half = self.width // 2
            low, high = (self.shuffle(vector, "poison", range(i, i + half)) for i in (0, half))
            self.width = half
            vector = self.combine(reduction, low, high)
        self.width = width
        return vector

    def _call(self, kind: str, name: str, args: Sequence[str]) -> str:
        self.declarations[f"declare {kind} @{name}({', '.join([kind] * len(args))})"] = None
        return self.emit(f"call {kind} @{name}({', '.join(f'{kind} {arg}' for arg in args)})")

    def _lane(self, vector: str, lane: int) -> str:
        return self.emit(f"extractelement {self.type} {vector}, i32 {lane}")

    def _joined(self, scalars: list[str]) -> str:
        vector = "zeroinitializer"
        for lane, one in enumerate(scalars):
            vector = self.emit(
                f"insertelement {self.type} {vector}, {self.scalar} {one}, i32 {lane}"
            )
        return vector


class _Tile:
    """The instructions' values over one tile. Points that agree where it matters share a value."""

    def __init__(self, nest: Nest, vector: int, out: _Writer, pointers: list[str]) -> None:
        self._nest, self._vector, self._out, self._pointers = nest, vector, out, pointers
        self._values: dict[tuple[int, ...], str] = {}

    def _key(self, place: int, point: _Point) -> tuple[int, ...]:
        return place, *(point.offsets[axis] for axis in self._nest.axes[place])

    def set(self, place: int, point: _Point, value: str) -> None:
        self._values[self._key(place, point)] = value

    def value(self, place: int, point: _Point) -> str:
        if (key := self._key(place, point)) not in self._values:
            self._values[key] = self._compute(place, point)
        return self._values[key]

    def location(self, slot: int, point: _Point) -> tuple[str, int, int, str]:
        """Returns the address, the stride between lanes, how many lanes to take, and their type."""
        strides, element = self._nest.strides[slot], _element(self._nest, slot)
        shift = sum(offset * stride for offset, stride in zip(point.offsets, strides, strict=True))
        address = self._out.address(self._pointers[slot], shift, element)
        return address, strides[self._vector], point.filled, element

    def _compute(self, place: int, point: _Point) -> str:
        out, (op, args, detail) = self._out, self._nest.code[place]
        if op == "number":
            return out.number(float.fromhex(str(detail)))
        if op == "load":
            return out.load(*self.location(int(detail), point))
        if op in _COMPARISONS:
            return out.select(self._mask(place, point), out.number(1), out.number(0))
        if op == "where":
            then, otherwise = (self.value(arg, point) for arg in args[1:])
            return out.select(self._mask(args[0], point), then, otherwise)
        return out.operate(op, *(self.value(arg, point) for arg in args))

    def _mask(self, place: int, point: _Point) -> str:
        op, args, _ = self._nest.code[place]
        if op in _COMPARISONS:
            return self._out.compare(_COMPARISONS[op], *(self.value(arg, point) for arg in args))
        return self._out.compare("une", self.value(place, point), self._out.number(0))


class _Kernel:
    """The writer of one nest's function."""

    def __init__(self, nest: Nest) -> None:
        self._nest, self._schedule = nest, schedule(nest)
        self._vector, self._lanes = self._schedule.vector, nest.unit.lanes
        self._out = _Writer(nest.unit.double, self._lanes)

    def text(self) -> str:
        out, nest = self._out, self._nest
        pointers = [self._pointer(slot) for slot in range(len(nest.strides))]
        self._loops(self._schedule.order[: len(nest.parallel)], self._tile, pointers, {}, [])
        head = f"define void @{NAME}(ptr %bases, ptr %places) #0 {{\nentry:"
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'
        return "\n".join([*out.declarations, head, *out.lines, "ret void\n}", attributes])

    def _pointer(self, slot: int) -> str:
        out = self._out
        entries = (out.emit(f"getelementptr i64, ptr %places, i64 {2 * slot + i}") for i in (0, 1))
        base, offset = (out.emit(f"load i64, ptr {entry}") for entry in entries)
        entry = out.emit(f"getelementptr ptr, ptr %bases, i64 {base}")
        return out.address(out.emit(f"load ptr, ptr {entry}"), offset, _element(self._nest, slot))

    def _loops(
        self,
        axes: Sequence[int],
        body: Callable[[list[str], dict[int, int], list[str]], list[str]],
        pointers: list[str],
        sizes: dict[int, int],
        carried: list[str],
    ) -> list[str]:
        """Calls `body` with the pointers at each tile, and the tile's size along each axis."""
        if not axes:
            return body(pointers, sizes, carried)
        out, axis = self._out, axes[0]
        strides = [each[axis] for each in self._nest.strides]

        def turn(start: int, size: int, counter: str, carried: list[str]) -> list[str]:
            index = out.emit(f"add i64 {out.emit(f'mul i64 {counter}, {size}')}, {start}")
            moved = [
                out.address(at, out.emit(f"mul i64 {index}, {stride}"), _element(self._nest, slot))
                for slot, (at, stride) in enumerate(zip(pointers, strides, strict=True))
            ]
            return self._loops(axes[1:], body, moved, sizes | {axis: size}, carried)

        for start, count, size in blocks(self._nest.shape[axis], self._schedule.tile[axis]):
            carried = out.loop(count, carried, partial(turn, start, size))
        return carried

    def _points(self, sizes: dict[int, int]) -> list[_Point]:
        """Lists a tile's vectors.

        The axis with the most vectors changes slowest, so that few operands are held.
        """
        axes, vector = range(len(self._nest.shape)), self._vector
        each = {a: range(0, sizes.get(a, 1), self._lanes if a == vector else 1) for a in axes}
        order, points = sorted(axes, key=lambda axis: -len(each[axis])), []
        for chosen in product(*(each[axis] for axis in order)):
            offsets = tuple(chosen[order.index(axis)] for axis in axes)
            points.append(_Point(offsets, min(self._lanes, sizes.get(vector, 1) - offsets[vector])))
        return points

    def _tile(self, pointers: list[str], sizes: dict[int, int], _: list[str]) -> list[str]:
        nest, out, points = self._nest, self._out, self._points(sizes)
        totals = list(product(points, nest.reductions))
        initial = [out.number(0 if nest.code[p].op == "sum" else -math.inf) for _, p in totals]
        inner = self._schedule.order[len(nest.parallel) :]
        values = self._loops(inner, self._add_terms, pointers, sizes, initial)
        across, tile = self._vector in nest.reduced, _Tile(nest, self._vector, out, pointers)
        for (point, place), value in zip(totals, values, strict=True):
            tile.set(
                place, point, out.across_lanes(nest.code[place].op, value) if across else value
            )
        out.width = 1 if across else self._lanes
        for point in points:
            for slot, value in enumerate([tile.value(place, point) for place in nest.results]):
                out.store(value, *tile.location(slot, point))
        out.width = self._lanes
        return []

    def _add_terms(
        self, pointers: list[str], sizes: dict[int, int], totals: list[str]
    ) -> list[str]:
        nest, out, found = self._nest, self._out, []
        tile, each = _Tile(nest, self._vector, out, pointers), self._points(sizes)
        for (point, place), total in zip(product(each, nest.reductions), totals, strict=True):
            reduction, (term,), _ = nest.code[place]
            if reduction == "sum" and nest.code[term].op == "mul":
                new = out.operate(
                    "fma", *(tile.value(a, point) for a in nest.code[term].args), total
                )
            else:
                new = out.combine(reduction, total, tile.value(term, point))
            if self._vector in nest.reduced and point.filled < self._lanes:
                lanes = (i if i < point.filled else self._lanes + i for i in range(self._lanes))
                new = out.shuffle(new, total, lanes)
            found.append(new)
        return found


def _element(nest: Nest, slot: int) -> str:
    return "i8" if slot in nest.bytes else "double" if nest.unit.double else "float"


def assembly(nest: Nest) -> str:
    return _Kernel(nest).text()
