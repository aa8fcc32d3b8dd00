"""The user's own PyTorch datasets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, TensorDataset

from auxfed_client.data.examples import Data, Examples, Stored, digest
from auxfed_client.errors import InputError, blame
from auxfed_client.partition import Partition
from auxfed_client.randomness import global_state, seed_globals


class _OnDemand(Examples):
    """Reads each example when a batch needs it."""

    def __init__(self, dataset: Any, targets: Tensor, fingerprint: str, random: bool) -> None:
        self._dataset, self._targets, self._fingerprint = dataset, targets, fingerprint
        self.random = random

    def __len__(self) -> int:
        return len(self._targets)

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        inputs, targets = zip(*(_read(self._dataset, row) for row in rows.tolist()), strict=True)
        return torch.stack(inputs), torch.stack(targets)

    def fingerprint(self) -> str:
        return self._fingerprint

    def all_targets(self) -> Tensor:
        return self._targets


def from_datasets(train: Any, test: Any, budget: float) -> Data:
    """`train` is one dataset to partition, or a list or mapping with one for each client."""
    if isinstance(train, Mapping):
        train = [train[key] for key in sorted(train)]
    clients = None
    if isinstance(train, Sequence) and not all(_is_pair(item) for item in train[:1]):
        clients = Partition.of_sizes([_length(part, "train") for part in train])
        train = ConcatDataset(train)
    data = Data(gather(train, "train", budget), clients=clients)
    return data if test is None else replace(data, test=gather(test, "test", budget))


def gather(dataset: Any, name: str, budget: float) -> Examples:
    """Reads a dataset once. It stays in memory if it fits `budget` and has no augmentation."""
    if _length(dataset, name) == 0:
        raise InputError(f"{name}: the dataset is empty")
    parts: list[Any] = dataset.datasets if type(dataset) is ConcatDataset else [dataset]
    with blame(f"while reading the {name} dataset"):
        if all(type(part) is TensorDataset and len(part.tensors) == 2 for part in parts):
            columns = zip(*(part.tensors for part in parts if len(part)), strict=True)
            return Stored(*(torch.cat(column).detach().cpu() for column in columns))
        _check_repeatable(dataset, name)
        return _read_through(dataset, name, budget)


def _check_repeatable(dataset: Any, name: str) -> None:
    readings = []
    for _ in range(2):
        seed_globals(0)
        readings.append(digest(*_read(dataset, 0)))
    if readings[0] != readings[1]:
        raise InputError(
            f"{name}: the dataset gives different examples under the same seed, so a run couldn't "
            "be repeated. Draw from the global generators of torch, NumPy or random, not your own"
        )


def _read_through(dataset: Any, name: str, budget: float) -> Examples:
    seed_globals(0)
    undrawn = global_state()
    first = _read(dataset, 0)
    fits = first[0].nbytes * len(dataset) <= budget and global_state() == undrawn
    inputs = first[0].new_empty(len(dataset) if fits else 0, *first[0].shape)
    targets = first[1].new_empty(len(dataset), *first[1].shape)
    fingerprint = ""
    for row in range(len(dataset)):
        x, y = _read(dataset, row)
        if (x.shape, y.shape) != (first[0].shape, first[1].shape):
            raise InputError(
                f"{name}: example {row} has shapes {list(x.shape)} and {list(y.shape)}, but the "
                f"first has {list(first[0].shape)} and {list(first[1].shape)}. Pad or resize them"
            )
        if y.dtype != targets.dtype:
            targets = targets.to(torch.promote_types(y.dtype, targets.dtype))
        targets[row] = y
        fingerprint = digest(fingerprint, x)
        if fits:
            inputs[row] = x
    random = global_state() != undrawn
    if fits and not random:
        return Stored(inputs, targets)
    return _OnDemand(dataset, targets, digest(fingerprint, targets), random)


def _length(dataset: Any, name: str) -> int:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise InputError(
            f"{name}: expected a dataset with __len__ and __getitem__, "
            f"not a {type(dataset).__name__}"
        )
    return len(dataset)


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], _ARRAYS)


_ARRAYS = (Tensor, np.ndarray)


def _read(dataset: Any, row: int) -> tuple[Tensor, Tensor]:
    item = dataset[row]
    if not _is_pair(item) or isinstance(item[1], str | Mapping):
        parts = item if isinstance(item, tuple | list) else [item]
        raise InputError(
            "data: an example must be (one input tensor, a numeric target), and example "
            f"{row} is ({', '.join(type(part).__name__ for part in parts)}). "
            "Convert images with ToTensor, and stack several inputs into one tensor"
        )
    x, y = (part if isinstance(part, Tensor) else torch.from_numpy(np.array(part)) for part in item)
    return x.detach().cpu(), y.detach().cpu()
