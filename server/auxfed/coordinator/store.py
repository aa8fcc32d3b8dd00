"""Per-client state: a vector for each client that has trained, in memory, on disk or remote."""

import heapq
import itertools
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from auxfed.backends.base import RemoteState

_SLAB_BYTES = 64 * 2**20


class _Entry(NamedTuple):
    place: int | RemoteState
    round: int


class ClientStore:
    """The clients' states. A round's are staged in free slots, and replace the old on `commit`.

    So a round that is abandoned leaves no trace. The first slots are in memory, as many as fit
    `budget` bytes, and the rest are in a nameless file under `spill_folder`. A state on a worker's
    node needs no slot.
    """

    def __init__(
        self, width: int, dtype: torch.dtype, budget: float, spill_folder: Path | None = None
    ) -> None:
        self.width, self.dtype = width, dtype
        self.state_bytes = max(1, width * dtype.itemsize)
        self.in_memory = int(budget // self.state_bytes)
        self.most_states = 0
        """How many it is expected to hold at once."""
        self._per_slab = max(1, min(self.in_memory, _SLAB_BYTES // self.state_bytes))
        self._slabs: list[Tensor] = []
        self._spill_folder = spill_folder
        self._file: IO[bytes] | None = None
        self.clear()

    def clear(self) -> None:
        self.unsaved: set[int] = set()
        """The clients whose states have changed since this was last cleared."""
        self.remote = 0
        """How many of the committed states are on workers' nodes."""
        self._entries: dict[int, _Entry] = {}
        self._staged: dict[int, int | RemoteState] = {}
        self._settled: dict[int, int | RemoteState] = {}
        self._free: list[int] = []
        self._slots = 0

    def place(self, client: int) -> Tensor | RemoteState | None:
        """Returns a client's state, or its handle. A tensor is read-only, and lasts to a commit."""
        if client in self._settled:
            return self._at(self._settled[client])
        return self._at(self._entries[client].place) if client in self._entries else None

    def _at(self, slot: int | RemoteState) -> Tensor | RemoteState:
        if isinstance(slot, RemoteState):
            return slot
        if slot < self.in_memory:
            return self._slab_row(slot)
        state = torch.empty(self.width, dtype=self.dtype)
        self._seek(slot).readinto(state.numpy().data)  # type: ignore[attr-defined]
        return state

    def state(self, client: int) -> Tensor | None:
        place = self.place(client)
        return place.fetch() if isinstance(place, RemoteState) else place

    def latest(self, client: int, width: int) -> Tensor | None:
        """Returns a copy of the start of a client's state: the staged one, if there is one."""
        place = self._at(self._staged[client]) if client in self._staged else self.place(client)
        state = place.fetch() if isinstance(place, RemoteState) else place
        return None if state is None else state[:width].clone()

    def changed_after(self, round: int) -> list[int]:
        """Returns the keys of the states that are staged, or are from a later round."""
        later = (key for key, entry in self._entries.items() if entry.round > round)
        return sorted({*later, *self._staged})

    def node_of(self, client: int) -> str | None:
        entry = self._entries.get(client)
        return entry.place.node if entry and isinstance(entry.place, RemoteState) else None

    def last_round(self, client: int) -> int | None:
        return self._entries[client].round if client in self._entries else None

    def stage(self, clients: Sequence[int], states: Iterable[Tensor | RemoteState]) -> None:
        for client, state in zip(clients, states, strict=True):
            if (earlier := self._staged.get(client)) != self._settled.get(client):
                self._release(earlier)  # an exchange that ran again
            if isinstance(state, RemoteState):
                self._staged[client] = state
                continue
            self._staged[client] = slot = self._take_slot()
            if slot < self.in_memory:
                self._slab_row(slot).copy_(state)
            else:
                self._seek(slot).write(state.numpy().data)

    def settle(self) -> None:
        """Lets the round's later exchanges read the states that are staged so far."""
        self._unsettle()
        self._settled = dict(self._staged)

    def _unsettle(self) -> None:
        for client, place in self._settled.items():
            if place != self._staged[client]:
                self._release(place)
        self._settled = {}

    def commit(self, rounds: int | Sequence[int]) -> None:
        """Keeps the staged states. `rounds` is their round, or each one's in the order staged."""
        self._unsettle()
        each = itertools.repeat(rounds) if isinstance(rounds, int) else rounds
        for (client, place), round in zip(self._staged.items(), each, strict=False):
            old = self._entries[client].place if client in self._entries else None
            self._release(old)
            self.remote += isinstance(place, RemoteState) - isinstance(old, RemoteState)
            self._entries[client] = _Entry(place, round)
        self.unsaved.update(self._staged)
        self._staged = {}

    def discard(self) -> None:
        """Forgets the staged states."""
        self._unsettle()
        for place in self._staged.values():
            self._release(place)
        self._staged = {}

    def close(self) -> None:
        self.clear()
        self._slabs = []
        if self._file:
            self._file.close()

    def _release(self, place: int | RemoteState | None) -> None:
        if isinstance(place, int):
            heapq.heappush(self._free, place)

    def _take_slot(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self._slots += 1
        return self._slots - 1

    def _slab_row(self, slot: int) -> Tensor:
        slab, index = divmod(slot, self._per_slab)
        if slab == len(self._slabs):  # NumPy asks for huge pages, which fill several times faster
            raw = np.empty((self._per_slab, self.state_bytes), np.uint8)
            self._slabs.append(torch.from_numpy(raw).view(self.dtype))
        return self._slabs[slab][index]

    def _seek(self, slot: int) -> IO[bytes]:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._spill_folder)  # noqa: SIM115
        self._file.seek((slot - self.in_memory) * self.state_bytes)
        return self._file
