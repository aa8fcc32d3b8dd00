"""From rows to batches of tensors on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from auxfed_client.data.augment import Augment
from auxfed_client.data.batches import Batch, ListedStep, Step
from auxfed_client.data.examples import Examples, Stored
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.data.scaling import Scaling
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.kernels.vectors import PixelReader
from auxfed_client.randomness import derive, seed_globals
from auxfed_client.trees import Tree, map_tensors, to_device


class Feed:
    """Reads one split of the data."""

    def __init__(
        self,
        examples: Examples,
        scaling: Scaling,
        augment: Augment | None,
        device: torch.device,
        kernels: VectorUnit | None = None,
    ) -> None:
        self.examples, self.device = examples.to(device), device
        self._scaling, self._augment = scaling.to(device), augment
        self._pixels: PixelReader | None = None
        if kernels and isinstance(examples, Stored) and scaling.takes_pixels(examples.inputs):
            self._pixels = PixelReader(examples.inputs, scaling.moments, kernels)

    def plain(self, rows: Tensor) -> tuple[Tree, Tree]:
        """Inputs and targets without the configured augmentation."""
        return self._read(rows.to(self.examples.device), None)

    def steps(
        self, indices: BatchIndices, by_row: NDArray[np.float64] | None = None
    ) -> Iterator[Step]:
        """The plan goes to the device here, once, so that no step waits for the host."""
        real = np.arange(indices.rows.shape[2]) < indices.sizes[..., None]
        shares = real / indices.sizes.clip(min=1)[..., None]
        weights = torch.from_numpy(shares if by_row is None else shares * by_row[indices.rows])
        weights = weights.to(self.device, self._scaling.dtype)
        rows, form = torch.from_numpy(indices.rows).to(self.examples.device), self.examples.form
        for number, sizes in enumerate(indices.sizes.tolist()):
            sizes = sizes[: len(sizes) - sizes.count(0)]
            step = _Unread(
                self, rows[number], weights[number], sizes, indices.seeds, [number] * len(sizes)
            )
            if form.stacked and not (self._augment or form.random):
                yield step
            else:
                yield ListedStep([self._draw(step, c) for c in range(len(sizes))], form.stacked)

    def _draw(self, step: "_Unread", client: int) -> Batch:
        """Every client draws from its own seed, whichever others share its step."""
        seed_globals(derive(step.seeds[client], step.numbers[client], 0), self.device)
        own = client, slice(step.sizes[client])
        parts = self._read(step.rows[own], self._augment)
        return Batch(*parts, step.weights[own], step.seed(client))

    def _read(self, rows: Tensor, augment: Augment | None) -> tuple[Tree, Tree]:
        if self._pixels and not augment:
            return self._pixels(rows), self._scaling.cast_targets(self.examples.targets_of(rows))
        inputs, targets = to_device(self.examples.take(rows), self.device)
        inputs = self._scaling.cast_(inputs)
        inputs = self._scaling.standardise_(augment(inputs) if augment else inputs)
        return map_tensors(_dense, (inputs, self._scaling.cast_targets(targets)))  # type: ignore[no-any-return]


def _dense(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.layout == torch.strided else tensor


@dataclass
class _Unread(Step):
    """Reads the examples when they are asked for, and then for many clients at once."""

    feed: Feed
    rows: Tensor
    weights: Tensor
    sizes: Sequence[int]
    seeds: Sequence[int]
    numbers: Sequence[int]
    """Which of each client's steps it is."""
    _read: dict[tuple[int, int, int], list[Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.shapes = self.sizes

    def seed(self, client: int) -> int:
        return derive(self.seeds[client], self.numbers[client], 1)

    def batch(self, client: int) -> Batch:
        own = client, slice(self.sizes[client])
        return Batch(*self.feed.plain(self.rows[own]), self.weights[own], self.seed(client))

    def joined(self, steps: Sequence[Self]) -> Step:
        clients = range(len(self.sizes))
        rows = torch.stack([step.rows for step in steps], 1)[: len(clients)].flatten(0, 1)
        weights = torch.stack([step.weights for step in steps], 1)[: len(clients)].flatten(0, 1)
        each = [(s.sizes[c], s.seeds[c], s.numbers[c]) for c in clients for s in steps]
        return _Unread(self.feed, rows, weights, *zip(*each, strict=True))  # type: ignore[arg-type]

    def stacked(self, clients: slice, width: int) -> list[Tensor]:
        if (key := (clients.start, clients.stop, width)) not in self._read:
            rows, weights = self.rows[clients, :width], self.weights[clients, :width]
            if missing := width - rows.shape[1]:
                rows = torch.cat([rows, rows[:, :1].expand(-1, missing)], 1)
                weights = torch.nn.functional.pad(weights, (0, missing))
            *tensors, _ = Batch(*self.feed.plain(rows.reshape(-1)), weights).tensors()
            self._read[key] = [*(t.view(*rows.shape, *t.shape[1:]) for t in tensors), weights]
        return self._read[key]
