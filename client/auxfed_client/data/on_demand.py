"""A large dataset whose examples are read only when a batch needs them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from auxfed_client.data.columns import Joiner, selected
from auxfed_client.data.examples import Examples, Form, digest
from auxfed_client.randomness import seed_globals
from auxfed_client.trees import Tree, leaves, map_tensors, outline, with_leaves
from auxfed_common.errors import InputError

_LARGE, _SAMPLE = 10_000, 64

Read = Callable[[int], tuple[Tree, Tree]]


def suits(dataset: Any, first: tuple[Tree, Tree]) -> bool:
    """Returns whether it is many sequences of tokens that aren't in memory already."""
    return len(dataset) >= _LARGE and _is_language(first) and not _is_in_memory(dataset)


def _is_language(example: tuple[Tree, Tree]) -> bool:
    """Returns whether it has only tokens, with any targets as long as the inputs."""
    tensors = [leaf for leaf in leaves(example) if leaf is not None]
    return all(map(_is_tokens, tensors)) and len({*map(len, tensors)}) == 1


def _is_tokens(tensor: Tensor) -> bool:
    return tensor.ndim == 1 and not tensor.is_floating_point()


def _sample(length: int) -> list[int]:
    return [*map(int, np.linspace(0, length - 1, _SAMPLE))]


def _differ(tensors: tuple[Tensor, ...]) -> bool:
    return len({tensor.shape for tensor in tensors}) > 1


def _is_in_memory(dataset: Any) -> bool:
    if type(dataset) is ConcatDataset:
        return all(map(_is_in_memory, dataset.datasets))
    if type(dataset) is Subset:
        return _is_in_memory(dataset.dataset)
    return isinstance(dataset, list | tuple | TensorDataset)


@dataclass(frozen=True, eq=False)
class OnDemand(Examples):
    """Examples of which only a sample has been seen. Tokens may always need padding."""

    read: Read
    length: int
    join: Joiner
    key: str | None
    name: str

    @classmethod
    def of(cls, read: Read, length: int, key: str | None, ignored: int, name: str) -> "OnDemand":
        seed_globals(0)
        first = map_tensors(Tensor.clone, read(0))
        sample = zip(*(leaves(read(at)) for at in _sample(length)), strict=False)
        padded = [
            leaf is not None and _is_tokens(leaf) and (_is_language(first) or _differ(others))
            for leaf, others in zip(leaves(first), sample, strict=False)
        ]
        return cls(read, length, Joiner(first, padded, ignored), key, name)

    @property
    def form(self) -> Form:
        inputs, targets = with_leaves(self.join.first, self.join.padded)
        return Form(
            random=True,
            nested=not isinstance(self.join.first[0], Tensor),
            padded_inputs=any(leaves(inputs)),
            padded_targets=any(leaves(targets)),
            labelled=False,
            target_key=self.key,
        )

    def __len__(self) -> int:
        return self.length

    def take(self, indices: Tensor) -> tuple[Tree, Tree]:
        examples, every = [*map(self._checked, indices.tolist())], torch.arange(len(indices))
        return selected(self.join(examples, 0), every), selected(self.join(examples, 1), every)

    def fingerprint(self) -> str:
        seed_globals(0)
        sample = map(self._checked, _sample(self.length))
        return digest(self.length, *(leaf for example in sample for leaf in leaves(example)))

    def has_one_shape(self) -> bool:
        """Returns whether the examples of the sample have."""
        seed_globals(0)
        return len({outline(self.read(at)) for at in _sample(self.length)}) == 1

    def _checked(self, index: int) -> tuple[Tree, Tree]:
        example, first = self.read(index), self.join.first
        if self._shapes(example) != self._shapes(first):
            raise InputError(
                f"{self.name}: example {index} is {outline(example)}, but the first is "
                f"{outline(first)}. Pad or resize them, or set data.lazy: false"
            )
        # A dataset may hand out the same memory for every example.
        return map_tensors(Tensor.clone, example)  # type: ignore[no-any-return]

    def _shapes(self, example: tuple[Tree, Tree]) -> object:
        each = zip(leaves(example), self.join.padded, strict=False)
        shapes = [None if t is None else t.ndim if padded else t.shape for t, padded in each]
        return map_tensors(lambda _: None, example), shapes
