"""One client's batch, and the batches that several clients take in the same step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NoReturn, Self

import torch
from torch import Tensor

from auxfed_client.trees import Tree, leaves, map_tensors, outline
from auxfed_common.errors import InputError


@dataclass(frozen=True)
class Batch:
    """One client's inputs and targets for one step."""

    inputs: Tree
    targets: Tree
    weights: Tensor
    """Each example's weight in the loss."""
    seed: int = 0
    """For the random numbers of the model and the loss."""

    def __len__(self) -> int:
        return self.weights.shape[0]

    def tensors(self) -> list[Tensor]:
        return [
            t for t in leaves((self.inputs, self.targets, self.weights)) if isinstance(t, Tensor)
        ]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        inputs, targets, weights = map_tensors(change, (self.inputs, self.targets, self.weights))
        return Batch(inputs, targets, weights, self.seed)

    def part(self, examples: slice) -> "Batch":
        return self.map(lambda tensor: tensor[examples])

    def padded(self, width: int) -> "Batch":
        """Repeats the first example, at a weight of 0."""
        if width == len(self):
            return self
        batch = self.map(lambda t: torch.cat([t, t[:1].expand(width - len(t), *t.shape[1:])]))
        batch.weights[len(self) :] = 0
        return batch


class Step(ABC):
    """A batch for each of the first `len(sizes)` clients of a group."""

    sizes: Sequence[int]
    shapes: Sequence[Hashable]
    """Equal for batches of the same shape. It is the size wherever that says all."""

    @abstractmethod
    def seed(self, client: int) -> int: ...

    @abstractmethod
    def batch(self, client: int) -> Batch: ...

    @abstractmethod
    def stacked(self, clients: slice, width: int) -> list[Tensor]:
        """Returns the tensors of these clients' batches, padded to `width`, each as [C, ...]."""

    def passes(self) -> Sequence["Step"]:
        """Returns the parts that go through the model one after another."""
        return [self]

    def joined(self, steps: Sequence[Self]) -> "Step":
        """Returns one step with the batches of these, all of each client's together."""
        batches = [step.batch(client) for client in range(len(self.sizes)) for step in steps]
        return ListedStep(batches, isinstance(self.shapes[0], int))


class ListedStep(Step):
    """A step whose batches have already been read."""

    def __init__(self, batches: Sequence[Batch], stacked: bool) -> None:
        self._batches, self.sizes = batches, [len(batch) for batch in batches]
        self.shapes = self.sizes
        if not stacked:
            self.shapes = [outline((b.inputs, b.targets, b.weights)) for b in batches]

    def seed(self, client: int) -> int:
        return self._batches[client].seed

    def batch(self, client: int) -> Batch:
        return self._batches[client]

    def stacked(self, clients: slice, width: int) -> list[Tensor]:
        each = (batch.padded(width).tensors() for batch in self._batches[clients])
        return [torch.stack(parts) for parts in zip(*each, strict=True)]


class SplitStep(Step):
    """A step whose gradient is a sum over micro-batches, each of which is a pass of its own."""

    def __init__(self, sizes: Sequence[int], parts: Sequence[Step], shares: Tensor) -> None:
        self.sizes, self.shapes, self._parts, self._shares = sizes, sizes, parts, shares

    def passes(self) -> Sequence[Step]:
        return self._parts

    def parts(self) -> list[tuple[Step, Tensor]]:
        """Returns each micro-batch, with its share in the step of each client that has one."""
        each = zip(self._parts, self._shares, strict=True)
        return [(part, shares[: len(part.sizes)]) for part, shares in each]

    def _refuse(self, *_: object) -> NoReturn:
        raise InputError(
            "local.accumulate: the algorithm reads a step's whole batch, which is never formed. "
            "Use a larger local.batch_size instead"
        )

    seed = batch = stacked = _refuse  # type: ignore[assignment]
