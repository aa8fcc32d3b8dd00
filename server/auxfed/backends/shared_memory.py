"""Clients' states in a nameless file in memory, which this machine's workers use directly.

It takes one copy each way and no message, where Ray's object store takes several calls for each
state. The file goes when the coordinator does, however that ends. It needs Linux.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from auxfed.backends.base import RemoteState


@dataclass(frozen=True)
class StateSlots:
    """How any process of this machine reaches the file."""

    path: Path
    width: int
    dtype: torch.dtype

    def read(self, slot: int) -> Tensor:
        state = torch.empty(self.width, dtype=self.dtype)
        with self.path.open("rb") as file:
            file.seek(slot * state.nbytes)
            count = file.readinto(state.numpy().data)
        assert count == state.nbytes
        return state

    def write(self, slots: Sequence[int], states: Tensor) -> None:
        with self.path.open("r+b") as file:
            for slot, state in zip(slots, states, strict=True):
                file.seek(slot * state.nbytes)
                file.write(state.numpy().data)


class StateFile:
    """The coordinator's side, which knows the free slots.

    A slot is free again only if it became a `FileState`. So one given to a worker that hung
    is never reused, and that worker can spoil nothing if it wakes.
    """

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        self._descriptor = os.memfd_create("auxfed-states")
        path = Path("/proc/self").resolve() / "fd" / str(self._descriptor)
        self.slots = StateSlots(path, width, dtype)
        self.free: list[int] = []
        self._used = 0

    def take(self) -> int:
        if self.free:
            return self.free.pop()
        self._used += 1
        return self._used - 1

    def __del__(self) -> None:
        os.close(self._descriptor)


@dataclass(eq=False)
class FileState(RemoteState):
    file: StateFile
    slot: int
    node: str

    def fetch(self) -> Tensor:
        return self.file.slots.read(self.slot)

    def __del__(self) -> None:
        self.file.free.append(self.slot)
