"""A dataset as it is when a run starts, for the runs that read it as they go."""

import io
import mmap
import pickle
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from auxfed_client.data.limits import usable_memory

_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)
_IMMUTABLE = ("pyarrow", "datasets.table", "tokenizers", "transformers")


def snapshot(dataset: Any) -> Any:
    """Returns a copy that later changes to the dataset don't reach, as they don't one in memory.

    It shares code, mapped files, and arrays too large to copy. A dataset that can't be copied, such
    as one with an open file, is returned as it is.
    """
    with io.BytesIO() as file:
        pickler = _Sharing(file)
        try:
            pickler.dump(dataset)
            file.seek(0)
            return _Unsharing(file, pickler.shared).load()
        except Exception:
            return dataset


class _Sharing(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.shared: list[Any] = []
        self._room, self._copies = usable_memory() // 8, dict[int, tuple[int, Any]]()

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, np.ndarray | Tensor) and not getattr(value, "is_sparse", False):
            if id(value) not in self._copies:
                self._copies[id(value)] = len(self.shared), value
                self.shared.append(self._copy(value))
            return self._copies[id(value)][0]
        if isinstance(value, _CODE) or str(type(value).__module__).startswith(_IMMUTABLE):
            self.shared.append(value)
            return len(self.shared) - 1
        return None

    def _copy(self, array: Any) -> Any:
        is_mapped = isinstance(array, np.memmap) or isinstance(getattr(array, "base", 0), mmap.mmap)
        if is_mapped or array.nbytes > self._room:
            return array
        self._room -= array.nbytes
        return array.detach().clone() if isinstance(array, Tensor) else array.copy("K")


class _Unsharing(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared: list[Any]) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_load(self, place: Any) -> Any:
        return self._shared[place]
