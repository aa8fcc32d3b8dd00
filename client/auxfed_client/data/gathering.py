"""Reading one PyTorch dataset through, into a collection of examples."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from auxfed_client.data import on_demand
from auxfed_client.data.arrays import Array
from auxfed_client.data.collated import Collate, Collated
from auxfed_client.data.columns import Joiner, Sequences, selected
from auxfed_client.data.examples import IGNORED, Encoding, Examples, Form, Stored, digest
from auxfed_client.data.items import read_example, target_key
from auxfed_client.data.snapshots import snapshot
from auxfed_client.randomness import global_state, seed_globals
from auxfed_client.trees import Tree, leaves, map_tensors, outline, with_leaves
from auxfed_common.errors import InputError, user_errors


@dataclass(frozen=True)
class Reading:
    """How to read the user's datasets."""

    budget: float
    """How many bytes of inputs may stay in memory."""
    label: str | None = None
    collate: Collate | None = None
    ignored: int = IGNORED
    """What integer targets are padded with."""
    stack_targets: bool = False
    """Whether a target that is a tuple becomes one tensor."""
    natural: bool = False
    """Whether a list of (X, y) arrays has a client in each pair."""
    private: bool = False
    """Whether no training example may decide how another is read."""
    encoding: Encoding = field(default_factory=Encoding)
    """The columns and categories of a run that goes on."""
    lazy: bool | None = False
    """Whether a dataset is read only as needed. None leaves that to the dataset."""


@dataclass(frozen=True, eq=False)
class _Items(Examples):
    """A dataset's examples, in columns. Without `inputs`, each is read when a batch needs it."""

    inputs: Tree
    targets: Tree
    length: int
    join: Joiner
    kind: Form
    _fingerprint: str
    read: Callable[[int], tuple[Tree, Tree]] | None

    @property
    def form(self) -> Form:
        return self.kind

    @property
    def is_stored(self) -> bool:
        return not self.kind.random

    def __len__(self) -> int:
        return self.length

    def take(self, indices: Tensor) -> tuple[Tree, Tree]:
        columns = self.inputs, self.targets
        if self.read:
            read = [self.read(index) for index in indices.tolist()]
            columns, indices = (self.join(read, 0), self.join(read, 1)), torch.arange(len(indices))
        return selected(columns[0], indices), selected(columns[1], indices)

    def fingerprint(self) -> str:
        return self._fingerprint

    def all_targets(self) -> Tensor:
        assert isinstance(self.targets, Tensor)
        return self.targets

    def target_values(self) -> Tensor | None:
        if isinstance(self.targets, Sequences):
            return self.targets.values.reshape(-1)
        return super().target_values()


def gather(dataset: Any, name: str, reading: Reading) -> Examples:
    """Reads a dataset once. It stays in memory if it fits the budget and has no augmentation."""
    if length_of(dataset, name) == 0:
        raise InputError(f"{name}: the dataset is empty")
    parts: list[Any] = dataset.datasets if type(dataset) is ConcatDataset else [dataset]
    with user_errors(f"while reading the {name} dataset"):
        if reading.collate:
            first, how = Subset(dataset, [0]), (reading.collate, reading.label)
            _check_repeatable(name, lambda: Collated.of(first, *how).fingerprint())
            return Collated.of(snapshot(dataset), *how)
        if all(type(part) is TensorDataset and len(part.tensors) == 2 for part in parts):
            columns = list(zip(*(part.tensors for part in parts if len(part)), strict=True))
            if all(len({tensor.shape[1:] for tensor in each}) == 1 for each in columns):
                return Stored(*(torch.cat(each).detach().cpu() for each in columns))
        key = target_key(dataset[0], reading.label)
        _check_repeatable(name, lambda: digest(*leaves(_read(dataset, key, False, 0))))
        read = partial(_read, dataset, key, reading.stack_targets)
        if reading.lazy or (reading.lazy is None and on_demand.suits(dataset, read(0))):
            read = partial(_read, snapshot(dataset), key, reading.stack_targets)
            return on_demand.OnDemand.of(read, len(dataset), key, reading.ignored, name)
        return _read_through(dataset, name, key, reading)


def _read(dataset: Any, key: str | None, stack_target: bool, index: int) -> tuple[Tree, Tree]:
    return read_example(dataset[index], key, f"data: example {index}", stack_target)


def _check_repeatable(name: str, read: Callable[[], str]) -> None:
    readings = set()
    for _ in range(2):
        seed_globals(0)
        readings.add(read())
    if len(readings) > 1:
        raise InputError(
            f"{name}: the dataset gives different examples under the same seed, so a run couldn't "
            "be repeated. In it and in any collate function, draw from the global generators of "
            "torch, NumPy or random, not your own"
        )


def _read_through(dataset: Any, name: str, key: str | None, reading: Reading) -> Examples:
    seed_globals(0)
    undrawn = global_state()
    read = partial(_read, dataset, key, reading.stack_targets)
    first = read(0)
    size = sum(tensor.nbytes for tensor in leaves(first[0]))
    fits = size * len(dataset) <= reading.budget and global_state() == undrawn
    shapes, lengths = _without_lengths(first), _lengths(first)
    kept, padded, fingerprint = [], [False] * len(lengths), ""
    marks = np.zeros(len(dataset), np.uint32)
    for index in range(len(dataset)):
        example = read(index)
        if _without_lengths(example) != shapes:
            raise InputError(
                f"{name}: example {index} is {outline(example)}, "
                f"but the first is {outline(first)}. "
                "Only their first axes may differ. Pad or resize them, or set data.collate"
            )
        padded = [p or a != b for p, a, b in zip(padded, lengths, _lengths(example), strict=True)]
        fingerprint = digest(fingerprint, *leaves(example[0]))
        if not fits:
            marks[index] = _mark(example)
        # A dataset may hand out the same memory for every example.
        kept.append(map_tensors(Tensor.clone, example if fits else (None, example[1])))
    random = global_state() != undrawn
    join = Joiner(first, padded, reading.ignored)
    inputs, targets = join(kept, 0) if fits and not random else None, join(kept, 1)
    if isinstance(inputs, Tensor) and isinstance(targets, Tensor) and key is None:
        return Stored(inputs, targets)
    varies = [any(leaves(side)) for side in with_leaves(first, padded)]
    nested, labelled = not isinstance(first[0], Tensor), isinstance(targets, Tensor)
    _check_masks(name, targets)
    form = Form(random, nested, varies[0], varies[1], labelled=labelled, target_key=key)
    if isinstance(targets, tuple) and all(isinstance(part, Tensor) for part in targets):
        form = replace(form, stackable=len({part.shape for part in targets}) == 1)
    parts = [(c.values, c.starts) if isinstance(c, Sequences) else c for c in leaves(targets)]
    fingerprint = digest(fingerprint, *leaves(parts))
    if inputs is not None:
        return _Items(inputs, targets, len(dataset), join, form, fingerprint, None)
    read = partial(_read, snapshot(dataset), key, reading.stack_targets)
    read = read if random else partial(_read_unchanged, read, marks, name)
    return _Items(None, targets, len(dataset), join, form, fingerprint, read)


def _mark(example: tuple[Tree, Tree]) -> int:
    return int(digest(*leaves(example))[:8], 16)


def _read_unchanged(
    read: Callable[[int], tuple[Tree, Tree]], marks: Array, name: str, index: int
) -> tuple[Tree, Tree]:
    """Reads an example, and refuses one that differs from what memory would have kept."""
    if _mark(example := read(index)) != marks[index]:
        raise InputError(
            f"{name}: example {index} has changed since the run began, so the run couldn't be "
            "repeated. Leave the dataset, its files and what it refers to as they are"
        )
    return example


def _check_masks(name: str, targets: Tree) -> None:
    """Refuses integer targets that may be a mask, which padding with labels to skip would ruin."""
    padded = [part.values for part in leaves(targets) if isinstance(part, Sequences)]
    integers = [values for values in padded if values.dtype == torch.int64]
    masked = len(padded) < 2 or any(values.dtype == torch.bool for values in padded)
    if not masked and any(values.min() >= 0 and values.max() == 1 for values in integers):
        raise InputError(
            f"{name}: one of the targets' sequences holds only 0 and 1, and could be labels or a "
            "mask. Give a mask the type bool, or pad the batches yourself with data.collate"
        )


def _without_lengths(example: Tree) -> Tree:
    return map_tensors(lambda tensor: (tensor.ndim, tensor.shape[1:]), example)


def _lengths(example: Tree) -> list[Any]:
    return [None if tensor is None else tensor.shape[:1] for tensor in leaves(example)]


def length_of(dataset: Any, name: str) -> int:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise InputError(
            f"{name}: expected a dataset with __len__ and __getitem__, "
            f"not a {type(dataset).__name__}"
        )
    return len(dataset)
