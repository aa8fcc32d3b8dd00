"""Two formats of the literature: LIBSVM's sparse text and LEAF's JSON."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from auxfed_client.data.arrays import Array, from_arrays
from auxfed_client.data.examples import Data
from auxfed_client.data.limits import check_size, gigabytes
from auxfed_common.errors import InputError, reading
from auxfed_common.settings.problem import DataSettings


def read_libsvm(settings: DataSettings, budget: float, /) -> Data:
    """Reads a LIBSVM file. Its `qid`s, if it has them, are its clients."""
    from sklearn.datasets import load_svmlight_files

    path, advice = settings.path, "Number the features from 1 without gaps, or keep fewer"
    files = [str(file) for file in (path, settings.test_path) if file]
    with reading(path):
        try:
            x, y, owners, *test = load_svmlight_files(files, query_id=True)
        except OverflowError:
            raise InputError(
                f"{' or '.join(files)}: a feature index exceeds {2**31 - 1:,}. {advice}"
            ) from None
    advice += ", or raise data.memory_gb"
    for file, matrix in zip(files, [x, *test[:1]], strict=True):
        examples, features = matrix.shape
        size = 8 * examples * features
        what = f"{file}: {examples:,} examples with feature indices up to {features:,}"
        if matrix is x and size > budget:
            raise InputError(
                f"{what} would take {gigabytes(size)}, and the limit is {gigabytes(budget)} "
                f"(data.memory_gb). {advice}"
            )
        check_size(size, what, advice, settings.memory_gb)
    x_test, y_test = (test[0].toarray(), test[1]) if test else (None, None)
    return from_arrays(path, x.toarray(), y, x_test, y_test, owners if len(owners) else None)


def read_leaf(path: Path, test_path: Path | None, /, shape: Sequence[int] | None = None) -> Data:
    """Reads LEAF's JSON, whose users are the clients.

    `path` is a file, a folder of them, or a folder with train/ and test/.
    """
    if (path / "train").is_dir():
        path, test_path = (
            path / "train",
            test_path or (path / "test" if (path / "test").is_dir() else None),
        )
    x, y, users = _leaf_examples(path)
    x_test, y_test, test_users = _leaf_examples(test_path) if test_path else ([], [], [])
    with reading(f"{path}, whose examples must all be numbers or all text, of one length"):
        inputs = (
            _characters(x + x_test) if isinstance(x[0], str) else np.array(x + x_test, "float64")
        )
        inputs = inputs.reshape(len(inputs), *(shape or inputs.shape[1:]))
        targets = np.array(y + y_test)
    cut = len(x)
    test = (inputs[cut:], targets[cut:]) if test_path else (None, None)
    data = from_arrays(path, inputs[:cut], targets[:cut], test[0], test[1], np.array(users))
    if test_path and set(test_users) <= set(users):
        return replace(data, test_owners=np.unique(users).searchsorted(test_users))
    return data


def _leaf_examples(path: Path) -> tuple[list[Any], list[Any], list[str]]:
    x, y, users = [], [], []
    for file in sorted(path.glob("[!.]*.json")) if path.is_dir() else [path]:
        with reading(f"{file}, as LEAF's JSON"):
            for user, own in json.loads(file.read_bytes())["user_data"].items():
                if len(own["x"]) != len(own["y"]):
                    raise InputError(f"{file}: user {user!r} has unequal numbers of x and y")
                x += own["x"]
                y += own["y"]
                users += [user] * len(own["y"])
    if not x:
        raise InputError(f"{path}: it holds no examples in LEAF's JSON")
    return x, y, users


def _characters(texts: list[str]) -> Array:
    """Returns each character's place in the sorted alphabet of the data, for an embedding."""
    points = np.stack([np.frombuffer(text.encode("utf-32-le"), "<u4") for text in texts])
    return np.unique(points).searchsorted(points).astype(np.int32)
