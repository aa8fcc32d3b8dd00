"""Reads pickles of lists, dictionaries and arrays of numbers, without running what they name."""

import pickle
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from auxfed_common.errors import InputError


class _Dtype:
    """A stand-in for NumPy's dtype, whose own unpickling trusts the file."""

    def __init__(self, code: str, *_: object) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class _Array(list[Any]):
    """A stand-in for NumPy's array, which becomes nested lists."""

    def __init__(self, *_: object) -> None:
        super().__init__()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, content = state
        if isinstance(content, list) and len(shape) < 2:  # an array of objects
            self.extend(content)
        else:
            self.extend(_from_buffer(content, dtype, shape or (1,), "F" if fortran else "C"))


def _from_buffer(content: Any, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> Any:
    if isinstance(content, list):
        return np.array(content).reshape(shape).tolist()
    values = np.frombuffer(content, dtype.byte_order + dtype.code)
    return values.reshape(shape, order=order).tolist()


_STAND_INS: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Array,
    ("numpy", "_reconstruct"): _Array,
    ("numpy", "_frombuffer"): _from_buffer,
    ("numpy", "scalar"): lambda dtype, content: _from_buffer(content, dtype, (), "C"),
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    ("collections", "OrderedDict"): dict,
    ("collections", "defaultdict"): lambda *_: {},
    **{
        (module, kind.__name__): kind
        for module in ("builtins", "__builtin__")
        for kind in (list, set, frozenset)
    },
    ("__builtin__", "bytes"): lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, file: BinaryIO) -> None:
        super().__init__(file)
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        if stand_in := _STAND_INS.get((module.partition(".")[0], name)):
            return stand_in
        loading = f"pickle.load(open({self._path.name!r}, 'rb'))"
        if self._path.suffix.lower() == ".npy":
            loading = f"numpy.load({self._path.name!r}, allow_pickle=True)"
        raise refusal(self._path, f"it holds a {module}.{name}", loading)


def load(path: Path, file: BinaryIO) -> Any:
    """Returns the pickle at the open file's position, with its arrays as lists."""
    return _Unpickler(path, file).load()


def refusal(path: Path, cause: str, loading: str) -> InputError:
    """Returns the error for a pickle of other objects, with the line of Python that converts it."""
    return InputError(
        f"{path}: {cause}, and loading that could run code. If you trust the file, convert it: "
        f"json.dump({loading}, open('partition.json', 'w'), default=lambda rows: rows.tolist())"
    )
