"""Collections of examples, in memory or read on demand."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from auxfed_client.data.partition import Indices, Partition
from auxfed_client.trees import Tree

IGNORED = -100
"""PyTorch's label for a position in a sequence that has no target."""


def digest(*parts: Any) -> str:
    """Returns a fingerprint of tensors, arrays and printable values."""
    return digest_each(parts)


def digest_each(parts: Iterable[Any]) -> str:
    """Returns the `digest` of parts that needn't all be in memory at once."""
    hasher = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = torch.from_numpy(part.copy())
        if isinstance(part, Tensor):
            hasher.update(f"{part.dtype}{list(part.shape)}".encode())
            flat = part.detach().cpu().contiguous().view(-1)
            hasher.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
        else:
            hasher.update(repr(part).encode())
    return hasher.hexdigest()


@dataclass(frozen=True)
class Form:
    """How a collection's examples become a batch. The default is two stacked tensors."""

    random: bool = False
    """Whether reading an example draws random numbers, as a dataset's own augmentation does."""
    nested: bool = False
    """Whether the inputs are anything other than one tensor."""
    padded_inputs: bool = False
    padded_targets: bool = False
    collated: bool = False
    """Whether the user's function makes the batches, in an order and a shape of its own."""
    labelled: bool = True
    """Whether every example's target is one tensor of one shape, so that `all_targets` works."""
    stackable: bool = False
    """Whether a target is a tuple whose parts have one shape, and so could be one tensor."""
    target_key: str | None = None
    """The target's key, if an example is one mapping."""

    @property
    def stacked(self) -> bool:
        """Whether a batch's shape follows from its size, and each row is one example."""
        return not (self.padded_inputs or self.padded_targets or self.collated)

    @property
    def plain_inputs(self) -> bool:
        return not (self.nested or self.padded_inputs or self.collated)


class Examples(ABC):
    """Inputs and targets, as their source gave them."""

    @property
    def form(self) -> Form:
        return Form()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: Tensor) -> tuple[Tree, Tree]:
        """Returns copies of the inputs and targets at these indices, which are on `device`."""

    @abstractmethod
    def fingerprint(self) -> str: ...

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def is_stored(self) -> bool:
        """Whether the examples exist, in memory or not, rather than being drawn as they're read."""
        return False

    def to(self, device: torch.device, room: float) -> "Examples":
        """Returns the same examples, kept on the device if they can be, in `room` bytes."""
        return self

    def all_targets(self) -> Tensor:
        return torch.cat([targets for _, targets in self.pieces(np.arange(len(self)))])

    def targets_of(self, indices: Tensor) -> Tensor:
        return self.all_targets()[indices]

    def target_values(self) -> Tensor | None:
        """Returns every number in the targets, of any shapes, unless they aren't single tensors."""
        return self.all_targets().reshape(-1) if self.form.labelled else None

    def with_targets(self, targets: Tensor) -> "Examples":
        return _Selection(self, torch.arange(len(self)), targets)

    def select(self, indices: Indices) -> "Examples":
        return _Selection(self, torch.from_numpy(indices))

    def pieces(self, indices: Indices, size: int = 256) -> Iterator[tuple[Tree, Tree]]:
        for part in torch.from_numpy(indices).split(size):
            yield self.take(part)


@dataclass(frozen=True)
class Stored(Examples):
    """Examples in memory. All the workers on a node read the same copy."""

    inputs: Tensor
    targets: Tensor

    is_stored = True

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        return self.inputs.index_select(0, indices), self.targets.index_select(0, indices)

    def fingerprint(self) -> str:
        return digest(self.inputs, self.targets)

    @property
    def device(self) -> torch.device:
        return self.inputs.device

    def to(self, device: torch.device, room: float) -> Examples:
        if self.inputs.nbytes + self.targets.nbytes > room:
            return self
        return Stored(self.inputs.to(device), self.targets.to(device))

    def all_targets(self) -> Tensor:
        return self.targets

    def with_targets(self, targets: Tensor) -> Examples:
        return replace(self, targets=targets)

    def select(self, indices: Indices) -> Examples:
        return Stored(*self.take(torch.from_numpy(indices)))


class _Selection(Examples):
    """Some of another collection's examples, perhaps with other targets."""

    def __init__(self, source: Examples, indices: Tensor, targets: Tensor | None = None) -> None:
        self._source, self._indices, self._targets = source, indices, targets

    @property
    def form(self) -> Form:
        return self._source.form

    @property
    def is_stored(self) -> bool:
        return self._source.is_stored

    def __len__(self) -> int:
        return len(self._indices)

    def take(self, indices: Tensor) -> tuple[Tree, Tree]:
        inputs, targets = self._source.take(self._indices[indices])
        return inputs, targets if self._targets is None else self._targets[indices]

    def fingerprint(self) -> str:
        return digest(self._source.fingerprint(), self._indices, self._targets)

    def all_targets(self) -> Tensor:
        return self._source.targets_of(self._indices) if self._targets is None else self._targets

    def target_values(self) -> Tensor | None:
        return super().target_values() if self.form.labelled else self._source.target_values()

    def targets_of(self, indices: Tensor) -> Tensor:
        if self._targets is None:
            return self._source.targets_of(self._indices[indices])
        return self._targets[indices]


@dataclass(frozen=True)
class Encoding:
    """What a reader made of a table's columns, or of text."""

    features: list[str] = field(default_factory=list)
    """Each input's column, with its category if it is one-hot."""
    codes: dict[str, list[str]] = field(default_factory=dict)
    """For the columns that the reader numbered, what each code stands for."""
    unscaled: list[int] = field(default_factory=list)
    """The features that are codes."""
    filled_cells: int = 0
    """Those of numbers are NaN until the training examples are known."""
    dropped_rows: int = 0

    def categories(self, column: str) -> list[str]:
        """Returns a column's categories, if it is one-hot or its codes were numbered."""
        named = (feature.partition(f"{column}=") for feature in self.features)
        return self.codes.get(column) or [word for other, its, word in named if its and not other]


@dataclass(frozen=True)
class Packed:
    """How text became blocks of tokens. Its reader has held out the test and validation sets."""

    tokenizer: str
    vocabulary: int
    length: int
    fingerprint: str
    """Of the tokenizer."""


@dataclass(frozen=True)
class Data:
    """What a source gives: its splits, and what it knows of their clients and classes."""

    train: Examples
    test: Examples | None = None
    validation: Examples | None = None
    server: Examples | None = None
    """Labelled examples that no client holds."""
    clients: Partition | None = None
    """The data's own clients, if it has any."""
    test_owners: Indices | None = None
    """The client of each test example, where the data says so, or −1 for one that has none."""
    validation_owners: Indices | None = None
    classes: list[Any] | None = None
    """What each class number stands for, once the targets are class numbers."""
    names: list[str] | None = None
    """What the data calls its clients."""
    tests_given: bool = False
    """Whether the user gave a test set for each client."""
    client_test: Examples | None = None
    """The clients' own test examples, where `test` has others."""
    client_test_owners: Indices | None = None
    rows: Indices | None = None
    """Each training example's place among the source's, once some have been taken out."""
    source_owners: Indices | None = None
    """Each training example's client in the source, where a file has given it another or none."""
    source_rows: int | None = None
    """How many training rows the source has, if the reader dropped any."""
    file_splits: tuple[tuple[str, str | None, Indices], ...] = ()
    """The rows that a partition's file held out, each list with its split and its client."""
    encoding: Encoding = field(default_factory=Encoding)
    by_position: bool = False
    """Whether a target has a class for each position of a sequence or an image."""
    client_cells: str | None = None
    """A fingerprint of the column `data.client` as it is written, however its ids are read."""
    has_columns: bool = False
    """Whether the examples were rows, from which `data.label` and `data.client` choose."""
    classes_are_given: bool = False
    """Whether `classes` follows from the settings, the model or a schema, and not from labels."""
    packed: Packed | None = None
    advice: str = ""
    """What to add to an error, where the data may have been meant another way."""

    def owned_by(self, owners: Indices, names: list[str]) -> "Data":
        """Gives the training and then the test examples their clients. −1 is for nobody's."""
        train, test = np.split(owners, [len(self.train)])
        tests = test if (test >= 0).any() else None
        clients = Partition.of_owners(train, len(names))
        return replace(self, clients=clients, names=names, test_owners=tests)

    def with_validation(self, count: int) -> "Data":
        """Makes the last so many test examples the validation set."""
        if not count or self.test is None or count == len(self.test):
            return self
        test, validation = np.split(np.arange(len(self.test)), [-count])
        owners = np.full(len(self.test), -1) if self.test_owners is None else self.test_owners
        return replace(
            self,
            test=self.test.select(test),
            test_owners=owners[test] if owners[test].max() >= 0 else None,
            validation=self.test.select(validation),
            validation_owners=owners[validation] if owners[validation].min() >= 0 else None,
        )

    def keeping(self, kept: Indices) -> "Data":
        """Returns the data with only these training examples, which are in order."""
        clients = self.clients and self.clients.among(kept, len(self.train))
        rows = kept if self.rows is None else self.rows[kept]
        owners = None if self.source_owners is None else self.source_owners[kept]
        train = self.train.select(kept)
        return replace(self, train=train, clients=clients, rows=rows, source_owners=owners)

    def splits(self) -> dict[str, Examples]:
        names = "train", "server", "validation", "test", "client_test"
        named = {name: getattr(self, name) for name in names}
        return {name: examples for name, examples in named.items() if examples is not None}

    def held_out(self) -> dict[str, tuple[Examples, Indices | None]]:
        """Returns the splits that measure a model, each with its examples' owners."""
        named = {
            "validation": (self.validation, self.validation_owners),
            "test": (self.test, self.test_owners),
        }
        return {name: (split, owners) for name, (split, owners) in named.items() if split}

    def own_held_out(self) -> dict[str, tuple[str, Indices]]:
        """Returns which splits have the clients' own test and validation examples, and whose."""
        test = "test" if self.client_test is None else "client_test"
        splits = {"test": test, "validation": "validation"}
        named = {kind: (split, getattr(self, f"{split}_owners")) for kind, split in splits.items()}
        return {kind: own for kind, own in named.items() if own[1] is not None}
