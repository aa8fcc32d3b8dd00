"""The user's own datasets: one to partition, or one for each client.

`simulate`'s `train` may be:

- A PyTorch dataset or a list of examples, which `partition` divides.
- A list of datasets, with one for each client.
- A mapping of datasets or of (X, y) arrays, with one for each client under its name. A name such as
  `north_test` needs `data.layout: clients`.
- A list of (X, y) arrays, with one for each client under `partition.kind: natural`. Otherwise it is
  a list of examples.

`test` is one dataset, or has one for each client in the same way, and a client's may be None. Data
that is given like this isn't standardised unless `data.normalize` is set.

A run uses a dataset as it was at the start, whether or not it fits in `data.memory_gb`, so a
callback can't change it. A dataset that is read as it is needed is refused if its files, or other
things that it refers to, change during the run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, TensorDataset

from auxfed_client.data import huggingface, layout
from auxfed_client.data.arrays import one_label
from auxfed_client.data.examples import Data
from auxfed_client.data.gathering import Reading, gather, length_of
from auxfed_client.data.items import is_example
from auxfed_client.data.partition import Partition
from auxfed_common.errors import InputError, advised
from auxfed_common.settings.problem import DataSettings

_PAIRS = "If each (X, y) in train is a client, set partition.kind: natural."


def from_datasets(train: Any, test: Any, settings: DataSettings, reading: Reading) -> Data:
    """Reads the user's datasets.

    `train` is one dataset to partition, or a list or mapping with one for each client. `test` is
    one dataset, or has one for each of those clients.
    """
    train, test = huggingface.unpacked(train, test)
    parts = [*train.values()] if isinstance(train, Mapping) else train
    pairs = isinstance(parts, Sequence) and len(parts) > 0 and all(map(_is_arrays, parts))
    if pairs and (reading.natural or isinstance(train, Mapping)):
        train, test, pairs = _as_datasets(train), _as_datasets(test), False
    advice = _PAIRS if pairs else ""
    with advised(advice):
        return replace(_read(train, test, settings, reading), advice=advice)


def _read(train: Any, test: Any, settings: DataSettings, reading: Reading) -> Data:
    keys = clients = owners = None
    if isinstance(train, Mapping):
        if len({*map(str, train)}) < len(train):
            raise InputError("train: two clients have one name, as a number and as text")
        keys = sorted(train, key=str) if any(isinstance(k, str) for k in train) else sorted(train)
        _check_none_held_out(keys, settings)
        train = [train[key] for key in keys]
    if _has_clients(train):
        clients = Partition.of_sizes([length_of(part, "train") for part in train])
    names = [*map(str, keys)] if keys and clients else None
    tests = [] if test is None else [test]
    if _has_clients([*test.values()] if isinstance(test, Mapping) else test):
        tests = _for_each_client(test, keys, clients)
        owners = Partition.of_sizes([length_of(part, "test") for part in tests]).owners()
        tests = [part for part in tests if len(part)] or tests
    if all(map(huggingface.is_dataset, parts := train if clients else [train])):
        data = huggingface.from_parts(parts, tests, clients, owners, names, settings, reading)
        return replace(data, tests_given=owners is not None)
    reading = replace(reading, label=one_label(settings))
    examples = gather(ConcatDataset(train) if clients else train, "train", reading)
    held = (
        None
        if test is None
        else gather(test if owners is None else ConcatDataset(tests), "test", reading)
    )
    given = owners is not None
    return Data(examples, held, clients=clients, names=names, test_owners=owners, tests_given=given)


def _check_none_held_out(keys: list[Any], settings: DataSettings) -> None:
    """Refuses a mapping that may hold a test set under a name such as `test` or `north_test`."""
    names = [key for key in keys if isinstance(key, str)]
    paired = [name for name, place in layout.paired(names).items() if place.split != "train"]
    for key in (*filter(layout.is_held_out, names), *paired):
        if settings.layout != "clients":
            raise InputError(
                f"train: {key!r} may be held out, or a client of that name. Give held-out examples "
                "as test, under their clients' names if they have any. To train on it, set "
                "data.layout: clients"
            )


def _is_arrays(item: Any) -> bool:
    """Returns whether it could be (X, y), with a row of each for every example."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    arrays = all(getattr(part, "ndim", 0) and hasattr(part, "__array__") for part in item)
    return arrays and len(item[0]) == len(item[1])


def _as_datasets(given: Any) -> Any:
    """Makes each (X, y) a dataset. Other things stay as they are."""
    if _is_arrays(given):
        if any(not torch.is_tensor(p) and np.asarray(p).dtype.kind not in "biuf" for p in given):
            raise InputError("train, test: each X and y must hold numbers. Number any text labels")
        return TensorDataset(
            *(p if torch.is_tensor(p) else torch.tensor(np.asarray(p)) for p in given)
        )
    if isinstance(given, Mapping):
        return {name: _as_datasets(part) for name, part in given.items()}
    if isinstance(given, list | tuple) and all(p is None or _is_arrays(p) for p in given):
        return [*map(_as_datasets, given)]
    return given


def _has_clients(given: Any) -> bool:
    if not isinstance(given, Sequence):
        return False
    first = next((part for part in given if part is not None), None)
    return first is not None and not is_example(first)


def _for_each_client(test: Any, keys: list[Any] | None, clients: Partition | None) -> list[Any]:
    """Returns each client's test set, which is empty if it has none."""
    if clients is None or isinstance(test, Mapping) != (keys is not None):
        raise InputError(
            "test: to give each client a test set, make train and test both lists of datasets, or "
            "both mappings from the clients' names"
        )
    if keys is not None:
        for key in test.keys() - set(keys):
            raise InputError(f"test: train has no client {key!r}")
        test = [test.get(key) for key in keys]
    if len(test) != len(clients):
        raise InputError(f"test: it has {len(test):,} datasets, for {len(clients):,} clients")
    return [[] if part is None else part for part in test]
