"""Clients' states in a nameless file in memory, which this machine's workers use directly.

It takes one copy each way and no message, where Ray's object store takes several calls for each
state. The file goes when the coordinator does, however that ends. It needs Linux.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from auxfed.backends.base import RemoteState

_SLOT_BYTES = 2**38
"""How far apart the slots are. The file is sparse, so only what is written takes memory."""


def raw(tensor: Tensor) -> Any:
    """Returns a contiguous tensor's memory, as bytes."""
    return tensor.view(-1).view(torch.uint8).numpy().data


class Span(NamedTuple):
    """Where a tensor lies, for any process of this machine."""

    path: Path
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        with self.path.open("rb") as file:
            file.seek(self.start)
            count = file.readinto(raw(tensor))
        assert count == tensor.nbytes
        return tensor


def write(path: Path, slot: int, tensors: Mapping[str, Tensor]) -> dict[str, Span]:
    """Writes one client's tensors into a slot."""
    spans = {}
    with path.open("r+b") as file:
        file.seek(slot * _SLOT_BYTES)
        for name, tensor in tensors.items():
            spans[name] = Span(path, file.tell(), tuple(tensor.shape), tensor.dtype)
            file.write(raw(tensor.contiguous()))
    return spans


class StateFile:
    """The coordinator's side, which knows the free slots.

    A slot is free again only if it became a `Slot`. So one given to a worker that hung is never
    reused, and that worker can spoil nothing if it wakes.
    """

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("auxfed-states")
        self.path = Path("/proc/self").resolve() / "fd" / str(self._descriptor)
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
class Slot:
    """A slot that has been written. It is free once no state refers to it."""

    file: StateFile
    number: int

    def __del__(self) -> None:
        self.file.free.append(self.number)


@dataclass(eq=False)
class FileState(RemoteState):
    slot: Slot
    span: Span
    node: str

    on_this_machine = True

    def __post_init__(self) -> None:
        self.nbytes = torch.Size(self.span.shape).numel() * self.span.dtype.itemsize

    def fetch(self) -> Tensor:
        return self.span.read()
