"""A statement as a nest of loops, apart from where its arrays lie."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from auxfed_client.caching import cached_property
from auxfed_client.kernels.arrays import Array, Formula, Shape, View, parts_of
from auxfed_client.kernels.functions import IN_FLOAT32, IN_FLOAT64

REDUCTIONS = ("sum", "max")


class VectorUnit(NamedTuple):
    """The vectors and registers that code is written for.

    It runs on any processor, and gives the same bits.
    """

    lanes: int
    registers: int
    double: bool


@dataclass(frozen=True)
class Statement:
    """A computation of arrays of one shape, each written to its view an element at a time.

    The operations `sum` and `max` run along the `reduced` axes, on which nothing else depends.
    A view that is written may also be read, and may then overlap itself.
    """

    writes: tuple[tuple[View, Array], ...]
    reduced: frozenset[int] = frozenset()

    @property
    def shape(self) -> Shape:
        return self.writes[0][0].shape

    @cached_property
    def destinations(self) -> list[View]:
        return [view for view, _ in self.writes]

    @cached_property
    def reads(self) -> list[View]:
        return list(dict.fromkeys(view for _, array in self.writes for view in array.views()))

    @cached_property
    def views(self) -> list[View]:
        return list(dict.fromkeys([*self.destinations, *self.reads]))


class Instruction(NamedTuple):
    """One operation in a nest's code."""

    op: str
    args: tuple[int, ...] = ()
    """Earlier instructions."""
    detail: int | str = 0
    """Which view a `load` reads, or a `number` in hexadecimal."""


@dataclass(frozen=True)
class Nest:
    """A statement's loops and code. Statements with equal nests share their machine code."""

    shape: Shape
    reduced: frozenset[int]
    strides: tuple[Shape, ...]
    """For each of the statement's views."""
    code: tuple[Instruction, ...]
    results: tuple[int, ...]
    """The instruction that goes to each of the first views."""
    bytes: frozenset[int]
    """The views that hold bytes."""
    unit: VectorUnit

    @classmethod
    def of(cls, statement: Statement, unit: VectorUnit) -> "Nest":
        slots = {view: slot for slot, view in enumerate(statement.views)}
        code: dict[Instruction, int] = {}
        places: dict[Array, int] = {}
        expansions = IN_FLOAT64 if unit.double else IN_FLOAT32

        def place(array: Array) -> int:
            for part in parts_of(array):
                if part in places:
                    continue
                if isinstance(part, Formula) and part.op in expansions:
                    places[part] = place(expansions[part.op](*part.args))
                else:
                    places[part] = code.setdefault(_instruction(part, slots, places), len(code))
            return places[array]

        results = tuple(place(array) for _, array in statement.writes)
        sizes, reduced, strides = zip(*_merged_axes(statement), strict=True)
        along = frozenset(axis for axis, is_reduced in enumerate(reduced) if is_reduced)
        of_bytes = frozenset(slot for view, slot in slots.items() if view.buffer.is_bytes)
        each = tuple(zip(*strides, strict=True))
        return cls(sizes, along, each, tuple(code), results, of_bytes, unit)

    @cached_property
    def parallel(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.reduced]

    @cached_property
    def reductions(self) -> list[int]:
        return [place for place, each in enumerate(self.code) if each.op in REDUCTIONS]

    @cached_property
    def axes(self) -> list[frozenset[int]]:
        """For each instruction, the axes along which its value changes."""
        found: list[frozenset[int]] = []
        for op, args, detail in self.code:
            own = frozenset[int]().union(*(found[arg] for arg in args))
            if op == "load":
                own = frozenset(a for a, stride in enumerate(self.strides[int(detail)]) if stride)
            found.append(own - self.reduced if op in REDUCTIONS else own)
        return found

    def behind(self, places: list[int]) -> set[int]:
        """Returns these instructions and those that they need, without entering a reduction."""
        needed = set(places)
        for place in reversed(range(len(self.code))):
            if place in needed and self.code[place].op not in REDUCTIONS:
                needed.update(self.code[place].args)
        return needed


def _instruction(part: Array, slots: dict[View, int], places: dict[Array, int]) -> Instruction:
    if isinstance(part, Formula):
        return Instruction(part.op, tuple(places[arg] for arg in part.args))
    assert isinstance(part, View)
    if part.buffer.number is None:
        return Instruction("load", detail=slots[part])
    return Instruction("number", detail=part.buffer.number.hex())


def _merged_axes(statement: Statement) -> Iterator[tuple[int, bool, Shape]]:
    """Gives each loop's length, whether it reduces, and each view's stride, outermost first."""
    views, shape = statement.views, statement.shape
    largest_first = sorted(views, key=lambda view: -view.footprint)
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    axes.sort(key=lambda a: (a in statement.reduced, [-view.strides[a] for view in largest_first]))
    loops: list[tuple[int, bool, Shape]] = []
    for axis in axes:
        size, reduces = shape[axis], axis in statement.reduced
        strides = tuple(view.strides[axis] for view in views)
        outer = reduces, tuple(size * stride for stride in strides)
        if (found := next((loop for loop in loops if loop[1:] == outer), None)) is not None:
            loops[loops.index(found)] = found[0] * size, reduces, strides
        else:
            loops.append((size, reduces, strides))
    yield from loops or [(1, False, (0,) * len(views))]
