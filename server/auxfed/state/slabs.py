"""Memory for many tensors of a few sizes, cut from large blocks.

NumPy asks the system for huge pages for a large block. Filling one then takes a fault for each
2 MiB, where a tensor of its own would take one for each 4 KiB.
"""

import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_BLOCK_BYTES, _LINE = 64 * 2**20, 64


class Slabs:
    """A tensor's place is used again once nothing refers to the tensor."""

    SIZES = range(2**14, _BLOCK_BYTES // 8)
    """In bytes. Smaller ones wouldn't gain, and larger ones would leave much of a block unused."""

    def __init__(self) -> None:
        self._free: dict[int, list[NDArray[np.uint8]]] = defaultdict(list)
        self._rest = np.empty(0, np.uint8)

    def copy_of(self, tensor: Tensor) -> Tensor:
        free = self._free[tensor.nbytes]
        place = free.pop() if free else self._cut(tensor.nbytes)
        weakref.finalize(lent := place[:], free.append, place).atexit = False
        return torch.from_numpy(lent).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def _cut(self, size: int) -> NDArray[np.uint8]:
        if len(self._rest) < size + _LINE:
            self._rest = np.empty(_BLOCK_BYTES, np.uint8)
        start = -self._rest.ctypes.data % _LINE
        place, self._rest = self._rest[start : start + size], self._rest[start + size :]
        return place
