"""A list of statements, ready to run for one client after another in a single call."""

import ctypes
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from auxfed_client import baton
from auxfed_client.kernels.arrays import Buffer
from auxfed_client.kernels.library import library
from auxfed_client.kernels.nests import Nest, Statement, VectorUnit
from auxfed_client.kernels.schedules import schedule

_LINE = 16
"""Arrays start at multiples of this many floats, so that vectors don't straddle cache lines."""
_STAGGER = 5 * _LINE
"""A gap between arrays, or those whose sizes are powers of two would share the cache's sets."""
_LONG = 1_000_000
"""A call of more cycles repays passing the baton to another thread."""


def aligned_rows(count: int, width: int, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided((count, width), (_rounded(width), 1), dtype=dtype)


def _rounded(size: int) -> int:
    return -(-size // _LINE) * _LINE


class Picked:
    """The rows of a tensor at these indices, without a copy. A row may be picked more than once."""

    def __init__(self, source: Tensor, indices: Tensor) -> None:
        self.source, self._indices = source, indices.contiguous().numpy()
        inside = not len(self) or 0 <= self._indices.min() <= self._indices.max() < source.shape[0]
        assert inside and indices.dtype == torch.int64 and indices.ndim == 1
        self.address = self._indices.ctypes.data

    def __len__(self) -> int:
        return len(self._indices)


class Workspace(threading.local):
    """Memory for what routines don't return. Every client reuses it, so it stays in the cache.

    Each thread has its own.
    """

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8)

    def address(self, size: int) -> int:
        if self._memory.numel() < size:
            self._memory = torch.empty(size, dtype=torch.uint8)
        return self._memory.data_ptr()


class Call(NamedTuple):
    """A routine with the addresses of its arguments, ready to run."""

    arguments: tuple[Any, ...]
    """Its table, its sources, and their number."""
    cycles: float
    outputs: list[Tensor]
    given: Sequence[Tensor | Picked]
    """Kept so that their memory lasts."""


class Runs(Picked):
    """Picked rows, in runs of equal length.

    As a routine's first input, it has the nth row of the call `after` taken after the nth run. That
    routine must have another workspace.
    """

    def __init__(self, source: Tensor, indices: Tensor, length: int, after: Call) -> None:
        super().__init__(source, indices)
        self.length, self.after = length, after
        assert len(self) == length * len(after.given[0])


class Routine:
    """Compiled statements, which run for one client after another in a single call.

    It takes a tensor [C, size] for each input buffer, and returns one for each output buffer.
    """

    def __init__(
        self,
        statements: Sequence[Statement],
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        unit: VectorUnit,
        scratch: Workspace,
    ) -> None:
        self._inputs, self._outputs, self._scratch = inputs, outputs, scratch
        self._dtype = torch.float64 if unit.double else torch.float32
        buffers = dict.fromkeys(view.buffer for each in statements for view in each.views)
        constants = {buffer: buffer.constant for buffer in buffers if buffer.constant is not None}
        self._constants = list(constants.values())
        slots = {buffer: slot for slot, buffer in enumerate([*inputs, *outputs, *constants])}
        offsets, self._scratch_size = _packed(statements, buffers.keys() - slots.keys())
        table, nests = [], [Nest.of(statement, unit) for statement in statements]
        self._cycles = sum(schedule(nest).cycles for nest in nests)
        for statement, nest in zip(statements, nests, strict=True):
            table += [2 + 2 * len(statement.views), library().address(nest)]
            for view in statement.views:
                table += (
                    slots.get(view.buffer, len(slots)),
                    offsets.get(view.buffer, 0) + view.offset,
                )
        self._table = (ctypes.c_int64 * (len(table) + 1))(*table)
        self._fixed = [n for tensor in self._constants for n in (tensor.data_ptr(), 0, 0)]
        self._sources = ctypes.c_int64 * (3 * len(slots) + 3)

    def __call__(self, *given: Tensor | Picked) -> list[Tensor]:
        call, rows = self.bind(*given), given[0]
        with baton.passed_on() if call.cycles > _LONG else nullcontext():
            if isinstance(rows, Runs):
                runs = len(rows) // rows.length
                library().run_in_turn(*call.arguments, *rows.after.arguments, rows.length, runs)
            elif len(rows):
                library().run(*call.arguments, 0, len(rows))
        return call.outputs

    def bind(self, *given: Tensor | Picked) -> Call:
        clients, dtype, sources = len(given[0]), self._dtype, list[int]()
        for rows, buffer in zip(given, self._inputs, strict=True):
            tensor, picks = (rows, 0) if isinstance(rows, Tensor) else (rows.source, rows.address)
            (count, size), (stride, step) = tensor.shape, tensor.stride()
            # Machine code checks nothing, so a mistake here would read the wrong memory.
            assert (len(rows) if picks else count) == clients and size == buffer.size
            assert tensor.dtype == (torch.uint8 if buffer.is_bytes else dtype)
            assert step == 1 or size == 1
            sources += tensor.data_ptr(), stride * tensor.itemsize, picks
        outputs = [aligned_rows(clients, buffer.size, dtype) for buffer in self._outputs]
        for tensor in outputs:
            sources += tensor.data_ptr(), tensor.stride(0) * dtype.itemsize, 0
        sources += *self._fixed, self._scratch.address(self._scratch_size * dtype.itemsize), 0, 0
        arguments = self._table, self._sources(*sources), len(sources) // 3
        return Call(arguments, self._cycles * clients, outputs, given)


def _packed(statements: Sequence[Statement], local: set[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Gives each buffer the first place that is free while it is in use. Returns the size too."""
    last_use = {view.buffer: at for at, each in enumerate(statements) for view in each.views}
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for at, statement in enumerate(statements):
        live = [buffer for buffer in live if last_use[buffer] >= at]
        for buffer in (view.buffer for view in statement.views):
            if buffer in local and buffer not in offsets:
                start = 0
                for other in sorted(live, key=offsets.__getitem__):
                    if start + buffer.size <= offsets[other]:
                        break
                    start = _rounded(offsets[other] + other.size) + _STAGGER
                offsets[buffer] = start
                live.append(buffer)
    return offsets, max((start + buffer.size for buffer, start in offsets.items()), default=0)
