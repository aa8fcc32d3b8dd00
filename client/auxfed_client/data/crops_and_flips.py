"""Random crops and flips of a whole batch at once.

They make the draws that torchvision would make for one example after another, and so give its
images. Any other argument or input than those known here is left to torchvision.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Transform = Callable[[Tensor], Tensor]

_FLIPS = {"RandomHorizontalFlip": -1, "RandomVerticalFlip": -2}
_PADDINGS = {"constant": "constant", "edge": "replicate", "reflect": "reflect"}


def batched(name: str, args: Any, fallback: Callable[[], Transform]) -> Transform | None:
    """Returns the transform of this name, if it is known here. `fallback` makes torchvision's."""
    args = {} if args is None else args
    if not isinstance(args, dict):
        return None
    own: Callable[[Tensor], Tensor | None] | None
    if name in _FLIPS and args.keys() <= {"p"} and _is_number(p := args.get("p", 0.5)):
        own = partial(_flip, _FLIPS[name], p) if 0 <= p <= 1 else None
    else:
        own = _crop_of(**args) if name == "RandomCrop" and _are_crop_keys(args) else None
    if own is None:
        return None
    fallback = cache(fallback)

    def transform(images: Tensor) -> Tensor:
        fits = isinstance(images, Tensor) and images.ndim == 4 and images.is_floating_point()
        found = own(images) if fits else None
        return fallback()(images) if found is None else found

    return transform


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _are_crop_keys(args: dict[Any, Any]) -> bool:
    return {"size"} <= args.keys() <= {"size", "padding", "fill", "padding_mode"}


def _crop_of(
    size: Any, padding: Any = None, fill: Any = 0, padding_mode: Any = "constant"
) -> Callable[[Tensor], Tensor | None] | None:
    size, padding = [*size] if isinstance(size, list | tuple) else [size] * 2, padding or 0
    whole = all(type(n) is int for n in (*size, padding)) and len(size) == 2
    if not (whole and min(size) > 0 <= padding and _is_number(fill)):
        return None
    mode = _PADDINGS.get(str(padding_mode))
    return (
        partial(_crop, size, padding, fill if mode == "constant" else None, mode) if mode else None
    )


def _flip(axis: int, p: float, images: Tensor) -> Tensor:
    flipped = (torch.rand(len(images)) < p).to(images.device)
    return torch.where(flipped[:, None, None, None], images.flip(axis), images)


def _crop(size: list[int], padding: int, fill: Any, mode: str, images: Tensor) -> Tensor | None:
    rows, columns = (
        n + 2 * padding - own + 1 for n, own in zip(images.shape[2:], size, strict=True)
    )
    if min(rows, columns) < 1 or (mode == "reflect" and padding >= min(images.shape[2:])):
        return None
    if padding:
        images = functional.pad(images, [padding] * 4, mode, fill)
    # torch takes each draw modulo its range, so one call with a multiple of both gives them all.
    drawn = [n for n in (rows, columns) if n > 1]
    draws = iter(torch.randint(rows * columns, (len(images), len(drawn))).to(images.device).T)
    everyone = torch.arange(len(images), device=images.device)
    top, left = (next(draws) % n if n > 1 else everyone * 0 for n in (rows, columns))
    return images.unfold(2, size[0], 1).unfold(3, size[1], 1)[everyone, :, top, left]
