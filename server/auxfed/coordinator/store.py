"""Per-client state: a row for each client that has trained, in memory or spilled to disk."""

import heapq
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

_SLAB_BYTES = 64 * 2**20


class _Entry(NamedTuple):
    slot: int
    round: int


class ClientStore:
    """A round's rows are staged in free slots, and replace the old ones only on `commit`.

    So a round that is abandoned leaves no trace. The first slots are in memory, as many as fit
    `budget` bytes, and the rest are in a nameless file under `spill_folder`.
    """

    def __init__(
        self, width: int, dtype: torch.dtype, budget: float, spill_folder: Path | None = None
    ) -> None:
        self.width, self.dtype = width, dtype
        self.row_bytes = max(1, width * dtype.itemsize)
        self.unsaved: set[int] = set()
        """The clients whose rows have changed since this was last cleared."""
        self._in_memory = int(budget // self.row_bytes)
        self._per_slab = max(1, min(self._in_memory, _SLAB_BYTES // self.row_bytes))
        self._slabs: list[Tensor] = []
        self._spill_folder = spill_folder
        self._file: IO[bytes] | None = None
        self._entries: dict[int, _Entry] = {}
        self._staged: dict[int, _Entry] = {}
        self._free: list[int] = []
        self._slots = 0

    def row(self, client: int) -> Tensor | None:
        """Valid until the next commit, and not to be written to."""
        if client not in self._entries:
            return None
        slot = self._entries[client].slot
        if slot < self._in_memory:
            return self._slab_row(slot)
        row = torch.empty(self.width, dtype=self.dtype)
        self._seek(slot).readinto(row.numpy().data)  # type: ignore[attr-defined]
        return row

    def last_round(self, client: int) -> int | None:
        return self._entries[client].round if client in self._entries else None

    def stage(self, clients: Sequence[int], rows: Tensor, rounds: Iterable[int]) -> None:
        if not self.width:
            return
        for client, row, round in zip(clients, rows, rounds, strict=False):
            slot = self._take_slot()
            if slot < self._in_memory:
                self._slab_row(slot).copy_(row)
            else:
                self._seek(slot).write(row.numpy().data)
            self._staged[client] = _Entry(slot, round)

    def commit(self) -> None:
        for client in self._staged.keys() & self._entries.keys():
            heapq.heappush(self._free, self._entries[client].slot)
        self._entries |= self._staged
        self.unsaved.update(self._staged)
        self._staged = {}

    def close(self) -> None:
        self._slabs = []
        if self._file:
            self._file.close()

    def _take_slot(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self._slots += 1
        return self._slots - 1

    def _slab_row(self, slot: int) -> Tensor:
        slab, index = divmod(slot, self._per_slab)
        if slab == len(self._slabs):  # NumPy asks for huge pages, which fill several times faster
            raw = np.empty((self._per_slab, self.row_bytes), np.uint8)
            self._slabs.append(torch.from_numpy(raw).view(self.dtype))
        return self._slabs[slab][index]

    def _seek(self, slot: int) -> IO[bytes]:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._spill_folder)  # noqa: SIM115
        self._file.seek((slot - self._in_memory) * self.row_bytes)
        return self._file
