"""From indices of examples to batches of tensors on the device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from auxfed_client.data.augment import Augment
from auxfed_client.data.batches import Batch, ListedStep, Step
from auxfed_client.data.crops_and_flips import Drawn, Size
from auxfed_client.data.examples import Examples, Stored
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.data.scaling import Scaling
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.kernels.vectors import PixelReader
from auxfed_client.randomness import derive, seed_globals
from auxfed_client.transfers import sent_to, to_device
from auxfed_client.trees import Tree, map_tensors


class Feed:
    """A reader of one split of the data, which gives batches on the device.

    Examples in memory are copied to the device if they take at most `room` bytes.
    """

    def __init__(
        self,
        examples: Examples,
        scaling: Scaling,
        augment: Augment | None,
        device: torch.device,
        kernels: VectorUnit | None = None,
        room: float = 0,
    ) -> None:
        self.examples, self.device = examples.to(device, room), device
        self._scaling, self._augment = scaling.to(device), augment
        self._pixels: PixelReader | None = None
        if kernels and isinstance(examples, Stored) and scaling.takes_pixels(examples.inputs):
            self._pixels = PixelReader(examples.inputs, scaling.moments, kernels)
        self._stages: list[tuple[Drawn, Size]] | None = None
        """The augmentation, if a GPU can take it for all the clients of a step at once."""
        if augment and device.type != "cpu" and examples.form.stacked and not examples.form.random:
            first = examples.take(torch.zeros(1, dtype=torch.int64))[0]
            self._stages = augment.stages(scaling.cast_(first))

    def plain(self, indices: Tensor) -> tuple[Tree, Tree]:
        """Returns the inputs and targets without the configured augmentation."""
        return self._read(sent_to(indices, self.examples.device), None)

    def steps(
        self, batches: BatchIndices, by_example: NDArray[np.float64] | None = None
    ) -> Iterator[Step]:
        """Yields each step.

        The indices go to the device once, so that no step waits for the host.
        """
        real = np.arange(batches.indices.shape[2]) < batches.sizes[..., None]
        shares = real / batches.sizes.clip(min=1)[..., None]
        if by_example is not None:
            shares = shares * by_example[batches.indices]
        weights = sent_to(torch.from_numpy(shares).to(self._scaling.dtype), self.device)
        indices = sent_to(torch.from_numpy(batches.indices), self.examples.device)
        form = self.examples.form
        for number, sizes in enumerate(batches.sizes.tolist()):
            sizes = sizes[: len(sizes) - sizes.count(0)]
            step = _Unread(
                self,
                indices[number],
                weights[number],
                sizes,
                batches.seeds,
                [batches.first + number] * len(sizes),
            )
            if self._stages or (form.stacked and not (self._augment or form.random)):
                yield step
            else:
                yield ListedStep([self._draw(step, c) for c in range(len(sizes))], form.stacked)

    def together(self, step: "_Unread", clients: slice, indices: Tensor) -> tuple[Tree, Tree]:
        """Returns these clients' examples at [C, width] indices, end to end, as `_draw` would."""
        if not (stages := self._stages):
            return self.plain(indices.reshape(-1))
        each: list[list[Tensor]] = []
        for client in range(clients.start, clients.stop):
            rng = torch.Generator().manual_seed(step.reading_seed(client))
            places = torch.arange(indices.shape[1])
            places[step.sizes[client] :] = 0  # padding repeats the first example
            each.append([own.draw(step.sizes[client], size, rng)[places] for own, size in stages])

        def augment(images: Tensor) -> Tensor:
            for (own, _), *draws in zip(stages, *each, strict=True):
                images = own.apply(images, sent_to(torch.cat(draws), self.device))
            return images

        return self._read(indices.reshape(-1), augment)

    def _draw(self, step: "_Unread", client: int) -> Batch:
        """Draws one client's batch from its own seed, whichever others share its step."""
        seed_globals(step.reading_seed(client), self.device)
        own = client, slice(step.sizes[client])
        parts = self._read(step.indices[own], self._augment)
        return Batch(*parts, step.weights[own], step.seed(client))

    def _read(
        self, indices: Tensor, augment: Callable[[Tensor], Tensor] | None
    ) -> tuple[Tree, Tree]:
        if self._pixels and not augment:
            targets = self.examples.targets_of(indices)
            return self._pixels(indices), self._scaling.cast_targets(targets)
        inputs, targets = to_device(self.examples.take(indices), self.device)
        inputs = self._scaling.cast_(inputs)
        inputs = self._scaling.standardise_(augment(inputs) if augment else inputs)
        return map_tensors(_dense, (inputs, self._scaling.cast_targets(targets)))  # type: ignore[no-any-return]


def _dense(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.layout == torch.strided else tensor


@dataclass
class _Unread(Step):
    """A step that reads its examples when they are asked for, and then for many clients at once."""

    feed: Feed
    indices: Tensor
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

    def reading_seed(self, client: int) -> int:
        return derive(self.seeds[client], self.numbers[client], 0)

    def batch(self, client: int) -> Batch:
        own, size = slice(client, client + 1), self.sizes[client]
        parts = self.feed.together(self, own, self.indices[own, :size])
        return Batch(*parts, self.weights[client, :size], self.seed(client))

    def joined(self, steps: Sequence[Self]) -> Step:
        clients = range(len(self.sizes))
        indices = torch.stack([step.indices for step in steps], 1)[: len(clients)].flatten(0, 1)
        weights = torch.stack([step.weights for step in steps], 1)[: len(clients)].flatten(0, 1)
        each = [(s.sizes[c], s.seeds[c], s.numbers[c]) for c in clients for s in steps]
        return _Unread(self.feed, indices, weights, *zip(*each, strict=True))  # type: ignore[arg-type]

    def stacked(self, clients: slice, width: int) -> list[Tensor]:
        if (key := (clients.start, clients.stop, width)) not in self._read:
            indices, weights = self.indices[clients, :width], self.weights[clients, :width]
            if missing := width - indices.shape[1]:
                indices = torch.cat([indices, indices[:, :1].expand(-1, missing)], 1)
                weights = torch.nn.functional.pad(weights, (0, missing))
            *tensors, _ = Batch(*self.feed.together(self, clients, indices), weights).tensors()
            self._read[key] = [*(t.view(*indices.shape, *t.shape[1:]) for t in tensors), weights]
        return self._read[key]
