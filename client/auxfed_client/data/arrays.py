"""Data that arrives as NumPy arrays: the shared last step of the file readers, and `npz`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from auxfed_client.data.examples import Data, Stored
from auxfed_client.data.partition import Partition
from auxfed_common.errors import InputError, reading

Array = NDArray[Any]


def from_arrays(
    origin: object,
    x: Array,
    y: Array,
    x_test: Array | None = None,
    y_test: Array | None = None,
    client: Array | None = None,
) -> Data:
    """Checks the arrays, and numbers text labels and client ids in sorted order."""
    if (x_test is None) != (y_test is None):
        raise InputError(f"{origin}: x_test and y_test must come together")
    classes = None
    if y.dtype.kind in "USO":
        names = np.unique(np.concatenate([y] if y_test is None else [y, y_test]).astype(str))
        classes, y = names.tolist(), names.searchsorted(y.astype(str))
        y_test = None if y_test is None else names.searchsorted(y_test.astype(str))
    train = _stored(origin, x, y, "")
    test = None if x_test is None or y_test is None else _stored(origin, x_test, y_test, "_test")
    if test and (x_test is not None and x_test.shape[1:] != x.shape[1:]):
        raise InputError(f"{origin}: x has shape {x.shape}, but x_test has {x_test.shape}")
    clients = ids = None
    if client is not None:
        if client.shape != (len(y),):
            raise InputError(f"{origin}: client needs one id for each of the {len(y):,} examples")
        ids, owners = np.unique(client, return_inverse=True)
        clients = Partition.of_owners(owners, len(ids))
    client_names = None if ids is None else ids.astype(str).tolist()
    return Data(train, test, clients=clients, classes=classes, names=client_names)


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
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        place = np.argwhere(~np.isfinite(array))[0].tolist()
        raise InputError(f"{origin}: {name}{place} is {array[tuple(place)]}")
    unsupported = array.dtype.kind == "u" and array.dtype.itemsize > 1
    dtype = np.int64 if unsupported else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def read_npz(path: Path) -> Data:
    names = ("x", "y", "x_test", "y_test", "client")
    with reading(path), np.load(path, allow_pickle=False) as file:
        if not {"x", "y"} <= set(file):
            raise InputError(f"{path}: needs arrays named x and y, and has {', '.join(file)}")
        arrays = {name: file[name] for name in names if name in file}
    return from_arrays(path, **arrays)
