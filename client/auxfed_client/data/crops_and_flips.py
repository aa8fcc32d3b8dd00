"""Random crops and flips of a whole batch at once, or of several clients' batches.

They make the draws that torchvision would make for one example after another, and so give its
images. Any other argument or input than those known here is left to torchvision.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Size = tuple[int, ...]
"""An image's height and width."""

_FLIPS = {"RandomHorizontalFlip": -1, "RandomVerticalFlip": -2}
_PADDINGS = {"constant": "constant", "edge": "replicate", "reflect": "reflect"}


class Drawn(ABC):
    """A transform whose draws are made on the host, apart from the images."""

    @abstractmethod
    def size_after(self, size: Size) -> Size | None:
        """Returns None if it can't take images of this size."""

    @abstractmethod
    def draw(self, count: int, size: Size, rng: torch.Generator) -> Tensor:
        """Returns a row for each image."""

    @abstractmethod
    def apply(self, images: Tensor, draws: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class _Flip(Drawn):
    axis: int
    p: float

    def size_after(self, size: Size) -> Size:
        return size

    def draw(self, count: int, size: Size, rng: torch.Generator) -> Tensor:
        return torch.rand(count, generator=rng) < self.p

    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        return torch.where(draws[:, None, None, None], images.flip(self.axis), images)


@dataclass(frozen=True)
class _Crop(Drawn):
    size: Size
    padding: int
    mode: str
    fill: float | None

    def size_after(self, size: Size) -> Size | None:
        reflects_too_far = self.mode == "reflect" and self.padding >= min(size)
        return None if min(self._choices(size)) < 1 or reflects_too_far else self.size

    def draw(self, count: int, size: Size, rng: torch.Generator) -> Tensor:
        rows, columns = choices = self._choices(size)
        # torch takes each draw modulo its range, so one call with a multiple of both gives all.
        shape = count, sum(n > 1 for n in choices)
        draws = iter(torch.randint(rows * columns, shape, generator=rng).T)
        fixed = torch.zeros(count, dtype=torch.int64)
        return torch.stack([next(draws) % n if n > 1 else fixed for n in choices], 1)

    def apply(self, images: Tensor, draws: Tensor) -> Tensor:
        if self.padding:
            images = functional.pad(images, [self.padding] * 4, self.mode, self.fill)
        everyone, (top, left) = torch.arange(len(images), device=images.device), draws.T
        return images.unfold(2, self.size[0], 1).unfold(3, self.size[1], 1)[everyone, :, top, left]

    def _choices(self, size: Size) -> list[int]:
        return [n + 2 * self.padding - own + 1 for n, own in zip(size, self.size, strict=True)]


def known(name: str, args: Any) -> Drawn | None:
    """Returns the transform of this name, if it is known here."""
    args = {} if args is None else args
    if not isinstance(args, dict):
        return None
    if name in _FLIPS and args.keys() <= {"p"} and _is_number(p := args.get("p", 0.5)):
        return _Flip(_FLIPS[name], p) if 0 <= p <= 1 else None
    return _crop_of(**args) if name == "RandomCrop" and _are_crop_keys(args) else None


def size_of(images: object) -> Size | None:
    """Returns None unless it is a batch of images in floating point."""
    if isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point():
        return tuple(images.shape[2:])
    return None


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _are_crop_keys(args: dict[Any, Any]) -> bool:
    return {"size"} <= args.keys() <= {"size", "padding", "fill", "padding_mode"}


def _crop_of(
    size: Any, padding: Any = None, fill: Any = 0, padding_mode: Any = "constant"
) -> Drawn | None:
    size, padding = (*size,) if isinstance(size, list | tuple) else (size, size), padding or 0
    whole = all(type(n) is int for n in (*size, padding)) and len(size) == 2
    if not (whole and min(size) > 0 <= padding and _is_number(fill)):
        return None
    mode = _PADDINGS.get(str(padding_mode))
    return _Crop(size, padding, mode, fill if mode == "constant" else None) if mode else None
