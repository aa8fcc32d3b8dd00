"""Examples as their clients see them: rotated, noised, relabelled or changed by a user's function.

An example's shift follows from the seed, its place in its split and its client, and never from the
batch that it is read in. So it can be applied once, or each time that the example is read.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from auxfed_client import counted_draws
from auxfed_client.data.examples import Examples, Form, Stored, digest
from auxfed_client.data.partition import Indices
from auxfed_client.data.scaling import Scaling
from auxfed_client.randomness import Purpose, derive, generator, preserved_globals, seed_globals
from auxfed_client.trees import Tree, leaves, map_tensors, outline, with_leaves
from auxfed_common.errors import InputError, user_errors
from auxfed_common.settings.scenario import ShiftSettings, dealt
from auxfed_common.usercode import Reference

FUNCTION = "partition.shift.function"
_NUMBERS_AT_ONCE = 2**18


@dataclass(frozen=True, eq=False)
class Shifted(Examples):
    """A split whose examples are shifted as they are read."""

    source: Examples
    split: str
    owners_of: Callable[[Indices], Indices]
    """Gives some examples' clients. An example whose client is −1 stays as it is."""
    shift: ShiftSettings
    scaling: Scaling
    codes: Sequence[int]
    """The features that are codes, and so get no noise."""
    classes: Indices
    """The class numbers that occur, in order. A model may have outputs for others."""
    seed: int

    @property
    def form(self) -> Form:
        return self.source.form

    def __len__(self) -> int:
        return len(self.source)

    def fingerprint(self) -> str:
        return digest(self.source.fingerprint(), self.shift, self.seed)

    def take(self, indices: Tensor) -> tuple[Tree, Tree]:
        inputs, targets = self.source.take(indices)
        clients, shift = self.owners_of(indices.numpy()), self.shift
        if any(shift.rotate):
            _rotate(inputs, targets, _of_each(shift.rotate, clients))
        if any(shift.input_noise) or any(shift.function):
            inputs = self.scaling.cast_(inputs)
        if any(shift.input_noise):
            self._add_noise(inputs, indices, _of_each(shift.input_noise, clients))
        targets = self._relabelled(targets, indices, clients)
        if any(shift.function):
            targets = self.scaling.cast_targets(targets)
            self._apply_functions((inputs, targets), indices.tolist(), clients.tolist())
        return inputs, targets

    def all_targets(self) -> Tensor:
        return self.targets_of(torch.arange(len(self)))

    def targets_of(self, indices: Tensor) -> Tensor:
        if not len(indices):
            return self.source.targets_of(indices)
        if any(self.shift.function) or (any(self.shift.rotate) and not len(self.classes)):
            return torch.cat([targets for _, targets in self.pieces(indices.numpy())])
        clients = self.owners_of(indices.numpy())
        return self._relabelled(self.source.targets_of(indices), indices, clients)  # type: ignore[no-any-return]

    def target_values(self) -> Tensor | None:
        return super().target_values() if self.form.labelled else self.source.target_values()

    def in_memory(self, room: float) -> tuple[Examples, int]:
        """Shifts stored examples now, if they fit in `room` bytes. Also returns what they take."""
        if not isinstance(source := self.source, Stored):
            return self, 0
        if {*self.shift.keys_in_use} <= {"label_noise", "permute_labels"}:
            return source.with_targets(targets := self.all_targets()), targets.nbytes
        first = self.take(torch.zeros(1, dtype=torch.int64))
        if (size := len(self) * sum(part.nbytes for part in first)) > room:
            return self, 0
        inputs, targets = (part.new_empty(len(self), *part.shape[1:]) for part in first)
        for places in torch.arange(len(self)).split(max(1, _NUMBERS_AT_ONCE // first[0].numel())):
            inputs[places], targets[places] = self.take(places)
        return Stored(inputs, targets), size

    def _keys(self, indices: Tensor, *name: int | str) -> Tensor:
        """Returns the keys of each example's stream of this name."""
        common = derive(self.seed, Purpose.SHIFT, self.split, *name)
        return torch.stack([torch.full_like(indices, common), indices], 1)

    def _add_noise(self, inputs: Tree, indices: Tensor, deviations: Tensor) -> None:
        parts = [p for p in leaves(inputs) if isinstance(p, Tensor) and p.is_floating_point()]
        if not parts:
            raise InputError("partition.shift.input_noise: the inputs are all indices")
        rows = deviations.nonzero()[:, 0]
        for number, part in enumerate(parts):
            noise = counted_draws.normal(self._keys(indices[rows], number), 0, part[0].numel())
            noise = noise.mul_(deviations[rows, None]).view(len(rows), *part.shape[1:])
            if self.codes:
                noise[..., [*self.codes]] = 0
            part[rows] += (noise if self.scaling.std is None else noise * self.scaling.std).to(part)

    def _relabelled(self, labels: Tree, indices: Tensor, clients: Indices) -> Tree:
        if not any([*self.shift.label_noise, *self.shift.permute_labels]):
            return labels
        classes, count = torch.tensor(self.classes), len(self.classes)
        ranks = torch.searchsorted(classes, labels)
        if any(self.shift.label_noise):
            words = counted_draws.words(self._keys(indices, "labels"), 0, 2)
            chance, choice = (words & (2**53 - 1)).T
            is_wrong = chance.double() < _of_each(self.shift.label_noise, clients) * 2**53
            ranks = (ranks + is_wrong * (1 + choice % (count - 1))) % count
        distinct, places = np.unique(clients, return_inverse=True)
        permutations = np.array([*map(self._permutation, distinct.tolist())])
        return torch.from_numpy(permutations[places, ranks.numpy()])

    def _permutation(self, client: int) -> Indices:
        """Returns the new number of each class, on one client."""
        given = dealt(self.shift.permute_labels or [0], client) if client >= 0 else 0
        if isinstance(given, list):
            return np.array(given)
        if not given:
            return self.classes
        rng = generator(self.seed, Purpose.SHIFT, given, *([client] if given == "each" else []))
        permutation = rng.permutation(self.classes)
        while given != "each" and np.array_equal(permutation, self.classes):
            permutation = rng.permutation(self.classes)
        return permutation

    def _apply_functions(self, batch: Tree, indices: list[int], clients: list[int]) -> None:
        functions = {name: Reference(FUNCTION, name).load() for name in self.shift.function if name}
        with preserved_globals(), torch.no_grad():
            for row, (index, client) in enumerate(zip(indices, clients, strict=True)):
                if client < 0 or not (name := dealt(self.shift.function, client)):
                    continue
                example = self._unpadded(map_tensors(itemgetter(row), batch), index)
                seed_globals(derive(self.seed, Purpose.SHIFT, self.split, "function", index))
                with user_errors(f"by {name}, on an example of client {client}"):
                    returned = functions[name](*map_tensors(Tensor.clone, example), client)
                if not all(_overwrite(example, returned)):
                    raise InputError(
                        f"{FUNCTION}: {name} must return (input, target) as {outline(example)}, "
                        f"and returned {outline(returned):.200}"
                    )
                if len(self.classes) and (label := int(example[1])) not in self.classes:
                    raise InputError(
                        f"{FUNCTION}: {name} returned the label {label}, which no example has"
                    )

    def _unpadded(self, example: Tree, index: int) -> Tree:
        """Returns views of a batch's row, as long as the example is when it is read alone."""
        if self.form.stacked:
            return example
        alone = leaves(self.source.take(torch.tensor([index])))
        views = (
            part[*map(slice, own.shape[1:])] if isinstance(part, Tensor) else part
            for part, own in zip(leaves(example), alone, strict=True)
        )
        return with_leaves(example, views)


def _overwrite(place: Tree, part: Any) -> Iterator[bool]:
    """Copies what a user's function has returned into an example. Yields whether each part fits."""
    if isinstance(place, Mapping):
        yield isinstance(part, Mapping) and part.keys() == place.keys()
        for key in place:
            yield from _overwrite(place[key], part[key])
    elif isinstance(place, tuple | list):
        yield isinstance(part, tuple | list) and len(part) == len(place)
        for pair in zip(place, part, strict=True):
            yield from _overwrite(*pair)
    elif isinstance(place, Tensor):
        yield isinstance(part, Tensor | np.ndarray | np.number | int | float)
        part = torch.as_tensor(part)
        yield part.shape == place.shape and torch.can_cast(part.dtype, place.dtype)
        place.copy_(part)


def _of_each(values: Sequence[float], clients: Indices) -> Tensor:
    """Returns the value of each example's client, or 0 if it has none."""
    return torch.from_numpy(np.where(clients < 0, 0.0, np.take(values, clients % len(values))))


def _rotate(inputs: Tree, targets: Tree, angles: Tensor) -> None:
    """Turns each example's images, and its masks of the same size, in place."""
    from torchvision.transforms.v2.functional import InterpolationMode, rotate

    def with_axes(tree: Tree, least: int) -> list[Tensor]:
        return [part for part in leaves(tree) if isinstance(part, Tensor) and part.ndim >= least]

    if not (images := with_axes(inputs, 3 if isinstance(inputs, Tensor) else 4)):
        raise InputError(
            "partition.shift.rotate: it needs images, and an example's input is "
            f"{outline(map_tensors(lambda part: part[0], inputs))}"
        )
    if images[0].ndim == 4 and images[0].shape[3] in (1, 3) and images[0].shape[1] not in (1, 3):
        raise InputError(
            "partition.shift.rotate: it needs images of channels × height × width, and these seem "
            f"to have their channels last: {list(images[0].shape[1:])}"
        )
    masks = [part for part in with_axes(targets, 3) if part.shape[-2:] == images[0].shape[-2:]]
    for angle in filter(None, angles.unique().tolist()):
        rows = angles == angle
        for parts, mode in (
            (images, InterpolationMode.BILINEAR),
            (masks, InterpolationMode.NEAREST),
        ):
            for part in parts:
                planes = part[rows].reshape(-1, 1, *part.shape[-2:])
                part[rows] = rotate(planes, angle, mode).view(-1, *part.shape[1:])
