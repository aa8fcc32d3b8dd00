"""Augmentation of training batches by torchvision's transforms, drawn anew for each example."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from auxfed_client.data import crops_and_flips
from auxfed_common.errors import InputError, suggestion

Augment = Callable[[Tensor], Tensor]


def build_augment(entries: Sequence[str | Mapping[str, Any]]) -> Augment | None:
    """Builds the function that applies these transforms, if there are any.

    Each entry is a transform's name, or a mapping from its name to its arguments.
    """
    if not entries:
        return None
    transforms = [
        crops_and_flips.batched(name, args, partial(_of_torchvision, name, args))
        or _of_torchvision(name, args)
        for entry in entries
        for name, args in ({entry: None} if isinstance(entry, str) else entry).items()
    ]
    return partial(reduce, lambda images, transform: transform(images), transforms)


def _of_torchvision(name: str, args: Any) -> Augment:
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
