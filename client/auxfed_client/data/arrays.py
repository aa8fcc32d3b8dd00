"""Data that arrives as NumPy arrays: the shared last step of the file readers, and `npz`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from auxfed_client.data.examples import Data, Stored
from auxfed_client.data.files import Files
from auxfed_client.data.layout import split_of, without_split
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
        raise InputError(
            f"{origin}: x has rows of shape {x.shape[1:]}, but x_test {x_test.shape[1:]}"
        )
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


class _Part(NamedTuple):
    """One split of one npz file."""

    x: Array
    y: Array
    ids: Array | None
    owner: int


Finder = Callable[[list[str], str, str], str | None]


def held_out_name(names: list[str], array: str, split: str) -> str | None:
    """Finds an array's held-out part, as `x_val` or `test_X` is x's."""
    found = [
        n
        for n in names
        if split_of(n) == split and without_split(n, split).lower() == array.lower()
    ]
    return min(found, key=lambda name: name != f"{array}_{split}", default=None)


def read_npz(files: Files, settings: DataSettings, find: Finder = held_out_name, /) -> Data:
    """Reads a file, or a folder of them."""
    parts: dict[str, list[_Part]] = {"train": [], "test": [], "validation": []}
    listed = files.train + files.test
    for file, owner in zip(listed, files.owners or [0] * len(listed), strict=True):
        own = _parts(file, settings, owner, find)
        main = own.pop("train")
        if main.ids is not None and files.names and not settings.client:
            raise InputError(
                f"{file}: each file here is a client, and it lists others. For those, set "
                "data.client: client"
            )
        forms = [_form(part.x, part.y) for part in (*parts["train"][:1], main)]
        if forms[0] != forms[-1]:
            raise InputError(f"{file}: it has {forms[-1]}, but {listed[0].name} {forms[0]}")
        split = "validation" if file in files.validation_files else "test"
        parts[split if file in files.test else "train"].append(main)
        for split, part in own.items():
            parts[split].append(part)
    train, held_out = parts["train"], parts["test"] + parts["validation"]
    sides = [side for side in (train, held_out) if side]
    arrays = [_joined([part[n] for part in side]) for side in sides for n in (0, 1)]
    data = from_arrays(settings.path, *arrays)
    if ids := [part.ids for part in train if part.ids is not None]:
        ids += [part.ids for part in held_out if part.ids is not None]
        data = with_ids(settings.path, data, ids)
    elif files.names:
        owners = [np.full(len(part.y), part.owner) for part in train + held_out]
        data = data.owned_by(np.concatenate(owners), files.names)
    return data.with_validation(sum(len(part.y) for part in parts["validation"]))


def _joined(arrays: list[Any]) -> Any:
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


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


def _parts(path: Path, settings: DataSettings, owner: int, find: Finder) -> dict[str, _Part]:
    """Returns a file's arrays by split. `data.label` and `data.client` rename two of them."""
    label, client = one_label(settings) or "y", settings.client or "client"
    with reading(path), np.load(path, allow_pickle=False) as file:
        if not {"x", label} <= set(file):
            raise InputError(f"{path}: needs arrays named x and {label}, and has {', '.join(file)}")
        if settings.client and client not in file:
            raise InputError(f"data.client: {path} has no array {client!r}, only {', '.join(file)}")
        parts = {"train": _Part(file["x"], file[label], file.get(client), owner)}
        for split in ("test", "validation"):
            x, y, ids = (find([*file], array, split) for array in ("x", label, client))
            if x and y:
                parts[split] = _Part(file[x], file[y], file[ids] if ids else None, owner)
            elif x or y:
                raise InputError(f"{path}: x_{split} and {label}_{split} must come together")
    train, *held_out = parts.values()
    from_arrays(path, train.x, train.y, client=train.ids)  # so that an error names the file
    for part in held_out:
        from_arrays(path, train.x[:1], train.y[:1], part.x, part.y)
    return parts


def one_label(settings: DataSettings) -> str | None:
    """Returns `data.label`, for a source that can't join several columns."""
    if isinstance(settings.label, list):
        raise InputError(
            "data.label: only a table of single values can have several. Join them in one array, "
            "and name that"
        )
    return settings.label
