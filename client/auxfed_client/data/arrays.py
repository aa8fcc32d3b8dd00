"""Data that arrives as NumPy arrays: the shared last step of the file readers, and `npz`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from auxfed_client.data.examples import Data, Stored
from auxfed_client.data.files import Files
from auxfed_common.errors import InputError, reading

Array = NDArray[Any]


def from_arrays(
    origin: object,
    x: Array,
    y: Array,
    x_test: Array | None = None,
    y_test: Array | None = None,
    client: Array | None = None,
    *,
    has_gaps: bool = False,
) -> Data:
    """Checks the arrays, and numbers text labels and client ids in sorted order.

    With `has_gaps`, a NaN among the inputs is a missing value, to be filled later.
    """
    if (x_test is None) != (y_test is None):
        raise InputError(f"{origin}: x_test and y_test must come together")
    named = {"x": x, "y": y, "x_test": x_test, "y_test": y_test}
    for name, array in named.items():
        if array is not None and not (has_gaps and name.startswith("x")):
            _check_finite(origin, name, array)
    classes = None
    if y.dtype.kind in "USO":
        names = np.unique(np.concatenate([y] if y_test is None else [y, y_test]).astype(str))
        classes, y = names.tolist(), names.searchsorted(y.astype(str))
        y_test = None if y_test is None else names.searchsorted(y_test.astype(str))
    train = _stored(origin, x, y, "")
    test = None if x_test is None or y_test is None else _stored(origin, x_test, y_test, "_test")
    if test and (x_test is not None and x_test.shape[1:] != x.shape[1:]):
        raise InputError(f"{origin}: x has shape {x.shape}, but x_test has {x_test.shape}")
    data = Data(train, test, classes=classes)
    if client is None:
        return data
    if client.shape != (len(y),):
        raise InputError(f"{origin}: client needs one id for each of the {len(y):,} examples")
    ids, owners = np.unique(client, return_inverse=True)
    return data.owned_by(owners, ids.astype(str).tolist())


def _check_finite(origin: object, name: str, array: Array) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        place = np.argwhere(~np.isfinite(array))[0].tolist()
        raise InputError(f"{origin}: {name}{place} is {array[tuple(place)]}")


def _stored(origin: object, x: Array, y: Array, suffix: str) -> Stored:
    if x.ndim == 0 or y.ndim == 0 or len(x) != len(y) or len(x) == 0:
        raise InputError(
            f"{origin}: x{suffix} and y{suffix} need one row for each example, and have shapes "
            f"{x.shape} and {y.shape}"
        )
    if x.ndim == 1:
        x = x[:, None]
    if x.dtype == np.uint8 and x.ndim == 3:  # grey images
        x = x[:, None]
    elif x.dtype == np.uint8 and x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:
        x = x.transpose(0, 3, 1, 2)
    return Stored(_tensor(origin, f"x{suffix}", x), _tensor(origin, f"y{suffix}", y))


def _tensor(origin: object, name: str, array: Array) -> torch.Tensor:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{origin}: {name} must hold numbers, not {array.dtype}")
    unsupported = array.dtype.kind == "u" and array.dtype.itemsize > 1
    dtype = np.int64 if unsupported else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def read_npz(path: Path, /) -> Data:
    """Reads a file, or a folder with one for each client."""
    if not path.is_dir():
        return from_arrays(path, **_arrays(path))
    files = Files.at(path, None)
    assert files.names is not None and files.owners is not None
    parts: dict[str, list[tuple[Array, Array, int]]] = {"": [], "_test": []}
    for file, owner in zip(files.train + files.test, files.owners, strict=True):
        arrays = _arrays(file)
        if "client" in arrays:
            raise InputError(f"{file}: in a folder each file is a client, so it can't list others")
        from_arrays(file, **arrays)  # so that an error names the file
        found = [(arrays[f"x{s}"], arrays[f"y{s}"], owner) for s in parts if f"x{s}" in arrays]
        forms = [_form(*each[:2]) for each in (*parts[""][:1], found[0])]
        if forms[0] != forms[-1]:
            raise InputError(f"{file}: it has {forms[-1]}, but {files.train[0].name} {forms[0]}")
        parts["_test" if file in files.test else ""] += found[:1]
        parts["_test"] += found[1:]
    joined: dict[str, Any] = {
        f"{name}{suffix}": np.concatenate([part[side] for part in each])
        for suffix, each in parts.items()
        for side, name in enumerate("xy" if each else "")
    }
    owners = [np.full(len(y), owner) for each in parts.values() for _, y, owner in each]
    return from_arrays(path, **joined).owned_by(np.concatenate(owners), files.names)


def _form(x: Array, y: Array) -> str:
    """Describes what must agree between files. Joined with floats, bytes wouldn't be pixels."""
    inputs = "bytes" if x.dtype == np.uint8 else "numbers"
    targets = "text" if y.dtype.kind in "US" else "numbers"
    shapes = [list(array.shape[1:]) for array in (x, y)]
    return f"x as {inputs} of shape {shapes[0]} and y as {targets} of shape {shapes[1]}"


def _arrays(path: Path) -> dict[str, Any]:
    names = ("x", "y", "x_test", "y_test", "client")
    with reading(path), np.load(path, allow_pickle=False) as file:
        if not {"x", "y"} <= set(file):
            raise InputError(f"{path}: needs arrays named x and y, and has {', '.join(file)}")
        return {name: file[name] for name in names if name in file}
