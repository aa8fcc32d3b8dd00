"""Tensors that go out in many exchanges, and so are put in Ray's object store only once."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import ray
from torch import Tensor

from auxfed.backends.actor import INLINE_BYTES
from auxfed.backends.payloads import Payload


class Lasting:
    """Handles of tensors that never change, each for as long as its tensor lives."""

    def __init__(self) -> None:
        self._handles: dict[tuple[int, int], Any] = {}

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            place = tensor.data_ptr(), tensor.nbytes
            if tensor.nbytes >= INLINE_BYTES and place not in self._handles:
                self._handles[place] = None
                weakref.finalize(tensor, self._handles.pop, place)

    def apart(self, payload: Payload) -> tuple[Payload, list[Any]]:
        """Returns the payload with None for each such tensor, and their handles in its order."""
        buffers, handles = list[Any](), []
        for buffer in payload[1]:
            raw = np.frombuffer(buffer.raw(), np.uint8)
            if lasts := (place := (raw.ctypes.data, raw.nbytes)) in self._handles:
                self._handles[place] = self._handles[place] or ray.put(raw)
                handles.append(self._handles[place])
            buffers.append(None if lasts else buffer)
        return (payload[0], buffers), handles
