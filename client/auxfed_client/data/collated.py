"""Examples of any kind, which the user's own function makes into batches."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from auxfed_client.data.examples import Examples, Form, digest
from auxfed_client.data.items import read_batch, target_key
from auxfed_client.randomness import seed_globals
from auxfed_client.trees import Tree
from auxfed_common.errors import InputError, user_errors

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Collated(Examples):
    """Items that the user's collate function makes into batches."""

    items: Any
    collate: Collate
    key: str | None
    _fingerprint: str = ""
    targets: Tensor | None = None
    """What each example has in a batch of its own."""
    values: Tensor | None = None
    """The distinct numbers in the targets, if they are tensors."""

    @classmethod
    def of(cls, items: Any, collate: Collate, label: str | None) -> "Collated":
        """Reads every item once, for the fingerprint and the labels."""
        seed_globals(0)
        with user_errors("by the collate function"):
            examples, fingerprint = cls(items, collate, target_key(collate([items[0]]), label)), ""
            targets: list[Any] = []
            for index in range(len(items)):
                batch = examples.take(torch.tensor([index]))
                fingerprint = digest(fingerprint, _pickled(batch))
                targets.append(batch[1] if isinstance(batch[1], Tensor) else None)
        shapes = {None if target is None else target.shape for target in targets}
        labelled = len(shapes) == 1 and targets[0] is not None and targets[0].shape[:1] == (1,)
        values = None if None in shapes else torch.cat([t.flatten() for t in targets]).unique()
        stacked = torch.cat(targets) if labelled else None
        return replace(examples, _fingerprint=fingerprint, targets=stacked, values=values)

    @classmethod
    def around(cls, source: Examples, collate: Collate) -> "Collated":
        """Gives the function the (input, target) pairs of a built-in source."""
        with user_errors("by the collate function"):
            key = target_key(collate([_Pairs(source)[0]]), None)
        return cls(_Pairs(source), collate, key, source.fingerprint(), source.all_targets())

    @property
    def form(self) -> Form:
        labelled = self.targets is not None
        return Form(random=True, collated=True, labelled=labelled, target_key=self.key)

    def __len__(self) -> int:
        return len(self.items)

    def take(self, indices: Tensor) -> tuple[Tree, Tree]:
        return read_batch(self.collate([self.items[index] for index in indices.tolist()]), self.key)

    def fingerprint(self) -> str:
        return self._fingerprint

    def all_targets(self) -> Tensor:
        assert self.targets is not None
        return self.targets

    def target_values(self) -> Tensor | None:
        return super().target_values() if self.values is None else self.values

    def with_targets(self, targets: Tensor) -> Examples:
        raise InputError(
            "data.collate: the labels in its batches must be int64 classes, numbered from 0, and "
            f"they are {self.all_targets().dtype} {self.all_targets().unique()[:12].tolist()}"
        )


@dataclass(frozen=True)
class _Pairs:
    """A collection of examples as a dataset of (input, target) pairs."""

    source: Examples

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.source.take(torch.tensor([index]))
        return inputs[0], targets[0]


class _ByValue(pickle.Pickler):
    """A pickler that takes tensors by value.

    Their own pickles hold an address, which varies by run.
    """

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        if value.layout == torch.strided:
            return str, (digest(value),)
        sparse = value.to_sparse_coo().coalesce()
        return str, (digest(sparse.indices(), sparse.values()),)


def _pickled(batch: Tree) -> bytes:
    with io.BytesIO() as file:
        _ByValue(file, protocol=4).dump(batch)
        return file.getvalue()
