"""Data that arrives as NumPy arrays: the shared last step of the file readers, and `npz`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from auxfed_client.data.examples import Data, Stored
from auxfed_client.data.files import Files
from auxfed_common.errors import InputError, reading
from auxfed_common.settings.problem import DataSettings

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


def read_npz(files: Files, settings: DataSettings, /) -> Data:
    """Reads a file, or a folder of them."""
    path = files.train[0]
    if path == settings.path:
        return from_arrays(path, **_arrays(path, settings))
    parts: dict[str, list[tuple[Array, Array, int]]] = {"": [], "_test": [], "_validation": []}
    listed = files.train + files.test
    clients: dict[str, list[Array]] = {suffix: [] for suffix in parts}
    for file, owner in zip(listed, files.owners or [0] * len(listed), strict=True):
        arrays = _arrays(file, settings)
        if "client" in arrays and files.names and not settings.client:
            raise InputError(
                f"{file}: each file here is a client, and it lists others. For those, set "
                "data.client: client"
            )
        from_arrays(file, **arrays)  # so that an error names the file
        found = [(arrays[f"x{s}"], arrays[f"y{s}"], owner) for s in parts if f"x{s}" in arrays]
        forms = [_form(*each[:2]) for each in (*parts[""][:1], found[0])]
        if forms[0] != forms[-1]:
            raise InputError(f"{file}: it has {forms[-1]}, but {path.name} {forms[0]}")
        split = "_validation" if file in files.validation_files else "_test" * (file in files.test)
        parts[split] += found[:1]
        parts["_test"] += found[1:]
        clients[split] += [arrays["client"]] if "client" in arrays else []
    validation = parts.pop("_validation")
    parts["_test"] += validation
    joined: dict[str, Any] = {
        f"{name}{suffix}": np.concatenate([part[side] for part in each])
        for suffix, each in parts.items()
        for side, name in enumerate("xy" if each else "")
    }
    data = from_arrays(settings.path, **joined)
    if clients[""]:
        data = with_ids(settings.path, data, [ids for each in clients.values() for ids in each])
    elif files.names:
        owners = [np.full(len(y), owner) for each in parts.values() for _, y, owner in each]
        data = data.owned_by(np.concatenate(owners), files.names)
    return data.with_validation(sum(len(y) for _, y, _ in validation))


def with_ids(origin: object, data: Data, parts: list[Array]) -> Data:
    """Gives the training examples the clients of these ids, and the test examples if they go on."""
    ids, cut = np.concatenate(parts), len(data.train)
    if len(ids) < cut:
        raise InputError(f"{origin}: only some of the training examples have a client")
    ids = ids if len(ids) == cut + len(data.test or ()) else ids[:cut]
    names = np.unique(ids[:cut])
    owners = np.where(np.isin(ids, names), names.searchsorted(ids), -1)
    return data.owned_by(owners, names.astype(str).tolist())


def _form(x: Array, y: Array) -> str:
    """Describes what must agree between files. Joined with floats, bytes wouldn't be pixels."""
    inputs = "bytes" if x.dtype == np.uint8 else "numbers"
    targets = "text" if y.dtype.kind in "US" else "numbers"
    shapes = [list(array.shape[1:]) for array in (x, y)]
    return f"x as {inputs} of shape {shapes[0]} and y as {targets} of shape {shapes[1]}"


def _arrays(path: Path, settings: DataSettings) -> dict[str, Any]:
    """Returns a file's arrays by their usual names. `data.label` and `data.client` rename two."""
    label, client = one_label(settings) or "y", settings.client or "client"
    names = {"x": "x", "y": label, "x_test": "x_test", "y_test": f"{label}_test", "client": client}
    with reading(path), np.load(path, allow_pickle=False) as file:
        if not {"x", label} <= set(file):
            raise InputError(f"{path}: needs arrays named x and {label}, and has {', '.join(file)}")
        if settings.client and client not in file:
            raise InputError(f"data.client: {path} has no array {client!r}, only {', '.join(file)}")
        return {usual: file[name] for usual, name in names.items() if name in file}


def one_label(settings: DataSettings) -> str | None:
    """Returns `data.label`, for a source that can't join several columns."""
    if isinstance(settings.label, list):
        raise InputError(
            "data.label: only a table of single values can have several. Join them in one array, "
            "and name that"
        )
    return settings.label
