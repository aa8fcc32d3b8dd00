"""Reads Flower's arrays, which are in NumPy's file format, without parsing one header again.

`np.load` takes longer over a header than over the numbers of most layers.
"""

import io
import math
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Array
from flwr.common.constant import SType
from numpy.typing import NDArray

from auxfed_common.patching import replaced

Buffer = bytes | memoryview

_VERSION_1, _PREAMBLE = b"\x93NUMPY\x01\x00", 10
_BY_FLOWER = Array.numpy


def as_numpy(array: Array, content: Buffer | None = None) -> NDArray[Any]:
    """Returns what `Array.numpy` does. `content` stands for the array's `data`."""
    content = array.data if content is None else content
    if array.stype != SType.NUMPY or content[: len(_VERSION_1)] != _VERSION_1:
        return _BY_FLOWER(array)
    start = _PREAMBLE + int.from_bytes(content[len(_VERSION_1) : _PREAMBLE], "little")
    shape, is_fortran, dtype = _header(bytes(content[len(_VERSION_1) : start]))
    if dtype.hasobject or not dtype.itemsize:
        return _BY_FLOWER(array)
    values = np.frombuffer(content, dtype, math.prod(shape), start).copy()
    return values.reshape(shape, order="F" if is_fortran else "C")


@lru_cache(4096)
def _header(text: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return np.lib.format.read_array_header_1_0(io.BytesIO(text))


def read_quickly() -> AbstractContextManager[None]:
    return replaced(Array, "numpy", as_numpy)
