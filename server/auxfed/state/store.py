"""The clients' states: tensors by client and name, in memory, on disk or on workers."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import torch
from torch import Tensor

from aux_opt import Vectors
from auxfed.backends.base import Place, RemoteState, fetched
from auxfed.backends.shared_memory import raw
from auxfed.state.slabs import Slabs
from auxfed_client.workers.states import BEST, PROBE_RESIDUALS

Prefixes = str | tuple[str, ...]


class _Spilled(NamedTuple):
    start: int
    nbytes: int
    shape: torch.Size
    dtype: torch.dtype


_Layer = dict[int, dict[str, Place | _Spilled | None]]
"""Changes to some clients' states. None removes a tensor."""


class ClientStore:
    """The clients' states, in three layers: an exchange's, a round's, and those that count.

    An exchange can run again, and a round can be abandoned, without a trace. Tensors beyond
    `budget` bytes go to a nameless file under `spill_folder`. `declared` has the bytes of those
    that each client is known to keep.
    """

    def __init__(
        self,
        budget: float,
        declared: Mapping[str, int] | None = None,
        spill_folder: Path | None = None,
    ) -> None:
        self.budget, self.declared = budget, declared or {}
        self.state_bytes = sum(self.declared.values())
        """The size of the largest state so far."""
        self._spill_folder = spill_folder
        self._file: IO[bytes] | None = None
        self.clear()

    def clear(self) -> None:
        self.unsaved: set[int] = set()
        """The clients whose states have changed since this was last cleared."""
        self.changes = 0
        """How many times a round has changed a client's state."""
        self.rounds: dict[int, int] = {}
        """The round in which each client last stored anything after its own work."""
        self.memory_bytes = self.remote_bytes = self._spilled_bytes = 0
        self._committed: _Layer = {}
        self._settled: _Layer = {}
        self._staged: _Layer = {}
        self._free: dict[int, list[int]] = defaultdict(list)
        self._slabs = Slabs()

    def places(self, client: int, prefixes: Prefixes = "") -> dict[str, Place]:
        """Returns a client's tensors or their handles, as the last exchange left them."""
        entries = self._committed.get(client, {}) | self._settled.get(client, {})
        return {
            name: self._read(place) if isinstance(place, _Spilled) else place
            for name, place in sorted(entries.items())
            if place is not None and name.startswith(prefixes)
        }

    def state(self, client: int, prefixes: Prefixes = "") -> Vectors:
        """Returns the tensors themselves. They are read-only."""
        return fetched(self.places(client, prefixes))

    def clients(self) -> list[int]:
        """Returns those that have any state that counts."""
        return [*self._committed]

    def remote_places(self, client: int) -> list[RemoteState]:
        return [p for p in self._committed.get(client, {}).values() if isinstance(p, RemoteState)]

    def node_of(self, client: int) -> str | None:
        return next((place.node for place in self.remote_places(client)), None)

    def last_seen(self, client: int, round: int) -> int:
        """Returns how many rounds ago a client stored its state: 0 for never, 1 for this one."""
        if _worked(self._settled.get(client, {})):
            return 1
        return round - self.rounds.get(client, round)

    def changed_after(self, round: int) -> list[int]:
        """Returns the clients that have stored a state in a later round, or in the current one."""
        later = (client for client, last in self.rounds.items() if last > round)
        return sorted({*later, *self._settled})

    def stage(self, client: int, changes: Mapping[str, Place | None], copies: bool = True) -> None:
        """Adds to the exchange's changes. It `copies` each tensor, or else takes it as it is."""
        if changes:
            kept = {name: self._keep(place, copies) for name, place in changes.items()}
            self._merge({client: kept}, self._staged)
            size = sum(place.nbytes for place in changes.values() if place is not None)
            self.state_bytes = max(self.state_bytes, size)

    def settle(self) -> None:
        """Ends an exchange, whose changes the round's later ones then read."""
        self._merge(self._staged, self._settled)

    def commit(self, round: int) -> None:
        """Makes the round's changes count."""
        self.settle()
        self.rounds |= {client: round for client, own in self._settled.items() if _worked(own)}
        self.unsaved.update(self._settled)
        self.changes += len(self._settled)
        self._merge(self._settled, self._committed)

    def discard(self, only_exchange: bool = False) -> None:
        """Forgets the changes of the exchange, or of the whole round."""
        for layer in (self._staged, self._settled)[: 1 if only_exchange else 2]:
            self._merge({client: dict.fromkeys(own) for client, own in layer.items()}, layer)
            layer.clear()

    def restore(
        self, client: int, state: Vectors, round: int, whole: bool, copies: bool = True
    ) -> None:
        """Takes in a saved state, or a part of one."""
        replaced = dict.fromkeys(self._committed.get(client, ()) if whole else ())
        self.stage(client, {**replaced, **state}, copies)
        self._merge(self._staged, self._committed)
        self.unsaved.add(client)
        if round:
            self.rounds[client] = round

    def close(self) -> None:
        self.clear()
        if self._file:
            self._file.close()

    def _merge(self, changes: _Layer, into: _Layer) -> None:
        """Moves the changes into a layer, and frees what they replace."""
        for client, own in changes.items():
            kept = into.setdefault(client, {})
            for name, place in own.items():
                if isinstance(old := kept.get(name), _Spilled):
                    self._free[old.nbytes].append(old.start)
                elif old is not None:
                    self._count(old, -1)
                kept[name] = place
        changes.clear()

    def _keep(self, place: Place | None, copies: bool) -> Place | _Spilled | None:
        if isinstance(place, Tensor) and copies:
            if place.nbytes and self.memory_bytes + place.nbytes > self.budget:
                return self._spill(place)
            if place.nbytes in Slabs.SIZES and place.nbytes in self.declared.values():
                place = self._slabs.copy_of(place)
            else:
                place = place.clone(memory_format=torch.contiguous_format)
        if place is not None:
            self._count(place, 1)
        return place

    def _count(self, place: Place, sign: int) -> None:
        if isinstance(place, Tensor) or place.on_this_machine:
            self.memory_bytes += sign * place.nbytes
        else:
            self.remote_bytes += sign * place.nbytes

    def _spill(self, tensor: Tensor) -> _Spilled:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._spill_folder)  # noqa: SIM115
        if not (free := self._free[tensor.nbytes]):
            free.append(self._spilled_bytes)
            self._spilled_bytes += tensor.nbytes
        start = self._file.seek(free.pop())
        self._file.write(raw(tensor.contiguous()))
        return _Spilled(start, tensor.nbytes, tensor.shape, tensor.dtype)

    def _read(self, place: _Spilled) -> Tensor:
        assert self._file
        tensor = torch.empty(place.shape, dtype=place.dtype)
        self._file.seek(place.start)
        self._file.readinto(raw(tensor))  # type: ignore[attr-defined]
        return tensor


def _worked(changes: Mapping[str, object]) -> bool:
    return any(not name.startswith((PROBE_RESIDUALS, BEST)) for name in changes)


@dataclass(frozen=True)
class Tables:
    """The part of a store that one exchange reads, as a backend's `States`."""

    store: ClientStore
    prefixes: Prefixes
    writes: bool
    homes: float = math.inf

    @property
    def state_bytes(self) -> int:
        return self.store.state_bytes * self.writes

    @property
    def room(self) -> float:
        return self.store.budget - self.store.memory_bytes

    @property
    def remote_bytes(self) -> int:
        return self.store.remote_bytes

    def places(self, client: int) -> dict[str, Place]:
        return self.store.places(client, self.prefixes)

    def node_of(self, client: int) -> str | None:
        return self.store.node_of(client)

    def stage(self, client: int, changes: Mapping[str, Place | None]) -> None:
        self.store.stage(client, changes)
