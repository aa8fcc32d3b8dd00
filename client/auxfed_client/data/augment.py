"""Augmentation of training batches by torchvision's transforms, drawn anew for each example."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from auxfed_client.data import crops_and_flips
from auxfed_client.data.crops_and_flips import Drawn, Size
from auxfed_client.transfers import sent_to
from auxfed_common.errors import InputError, suggestion
from auxfed_common.settings.problem import MIXERS, DataSettings

_Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Augment:
    """A chain of transforms. Each has our own form, if any, and what makes torchvision's."""

    transforms: list[tuple[Drawn | None, Callable[[], _Transform]]]

    def __call__(self, images: Tensor) -> Tensor:
        """Transforms one client's batch, with draws from the global generators."""
        for own, plain in self.transforms:
            if own and (size := crops_and_flips.size_of(images)) and own.size_after(size):
                draws = own.draw(len(images), size, torch.default_generator)
                images = own.apply(images, sent_to(draws, images.device))
            else:
                images = plain()(images)
        return images

    def stages(self, images: object) -> list[tuple[Drawn, Size]] | None:
        """Returns each transform with its input's size, if all can be drawn ahead for these."""
        size, stages = crops_and_flips.size_of(images), []
        for own, _ in self.transforms:
            if not (own and size):
                return None
            stages.append((own, size))
            size = own.size_after(size)
        return stages if size else None


def build_augment(settings: DataSettings) -> Augment | None:
    """Builds the chain of the transforms that take single examples, if there are any."""
    transforms = [
        (crops_and_flips.known(name, args), cache(partial(_of_torchvision, name, args)))
        for name, args in settings.transforms
        if name not in MIXERS
    ]
    for own, plain in transforms:
        if own is None:
            plain()  # which checks the name and the arguments
    return Augment([*transforms]) if transforms else None


def _of_torchvision(name: str, args: Any) -> _Transform:
    """Returns a function that gives torchvision's transform one example at a time."""
    from torchvision.transforms import v2

    known = [name for name, value in vars(v2).items() if isinstance(value, type)]
    if name not in known:
        raise InputError(f"data.augment: {name!r} is unknown. {suggestion(name, known)}")
    try:
        transform = getattr(v2, name)(**(args or {}))
    except (TypeError, ValueError) as error:
        raise InputError(f"data.augment: {name}: {error}") from error

    def augment(images: Tensor) -> Tensor:
        try:
            return torch.stack([transform(image) for image in images])
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise InputError(f"data.augment: {name}: {error}") from error

    return augment
