"""Decoding images, in cells or in files."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from auxfed_client.data.examples import Examples, Stored, digest
from auxfed_common.errors import InputError, reading

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ["BMP", "GIF", "JPEG", "PPM", "PNG", "TIFF", "WEBP"]


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_image(cell: Any) -> bool:
    """Returns whether a cell is an image, its file's bytes, or Hugging Face's record of those."""
    return isinstance(cell, Image.Image | bytes) or (isinstance(cell, Mapping) and "bytes" in cell)


def opened(source: Any, origin: object) -> Image.Image:
    """Returns the image in a file or a cell, turned upright."""
    with reading(origin):
        if isinstance(source, Mapping):
            source = source["bytes"] or Path(source["path"])
        if isinstance(source, Path | bytes):
            content = source.read_bytes() if isinstance(source, Path) else source
            source = Image.open(io.BytesIO(content), formats=_FORMATS)
        if not isinstance(source, Image.Image):
            raise ValueError("it holds no image")
        return ImageOps.exif_transpose(source)


@dataclass(frozen=True)
class Pixels:
    """A function from images to bytes, as channels × height × width."""

    grey: bool | None
    """None is for images that are all grey already."""
    size: tuple[int, int]
    """Width and height."""
    resize: bool

    @classmethod
    def like(cls, first: Any, size: int | Sequence[int] | None, grey: bool | None) -> "Pixels":
        """Takes what isn't given from the first image. `size` is a side, or (height, width)."""
        image = opened(first, first if isinstance(first, Path) else "the first image")
        with reading("data.args.size"):
            height, width = np.broadcast_to(size or 0, 2).astype(int).tolist()
        if grey is None and not _is_grey(image):
            grey = False
        return cls(grey, (width, height) if size else image.size, bool(size))

    def __call__(self, source: Any, origin: object) -> np.typing.NDArray[np.uint8]:
        image = opened(source, origin)
        if image.mode.startswith(("I", "F")):
            raise InputError(f"{origin}: it has more than 8 bits a channel, which would be clipped")
        if self.grey is None and not _is_grey(image):
            raise InputError(f"{origin}: it has colour, and the first is grey. Set data.args.grey")
        image = image.convert("RGB" if self.grey is False else "L")
        if self.resize:
            image = ImageOps.fit(image, self.size)
        if image.size != self.size:
            raise InputError(
                f"{origin}: it is {image.size}, and others are {self.size}. Set data.args.size"
            )
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def check_grey_is_given(grey: bool | None) -> None:
    """Refuses to take the number of channels from a training image, under privacy."""
    if grey is None:
        raise InputError(
            "data.args.grey: under privacy, the training images can't decide between one channel "
            "and three. Set it to true or false"
        )


def _is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA")


@dataclass(frozen=True)
class ImageFiles(Examples):
    """Image files, which are decoded as they are needed."""

    root: Path
    names: list[str]
    targets: Tensor
    pixels: Pixels

    is_stored = True

    def __len__(self) -> int:
        return len(self.names)

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        files = (self.root / self.names[index] for index in indices.tolist())
        return torch.from_numpy(np.stack([self.pixels(f, f) for f in files])), self.targets[indices]

    def fingerprint(self) -> str:
        with reading(self.root):
            sizes = [(self.root / name).stat().st_size for name in self.names]
        return digest(self.names, sizes, self.targets)

    def all_targets(self) -> Tensor:
        return self.targets

    def kept_if_it_fits(self, budget: float) -> Examples:
        shape = (len(self), 3 if self.pixels.grey is False else 1, *reversed(self.pixels.size))
        if not 0 < np.prod(shape) <= budget:
            return self
        inputs = torch.empty(shape, dtype=torch.uint8)
        for out, (pixels, _) in zip(
            inputs.split(256), self.pieces(np.arange(len(self))), strict=True
        ):
            out.copy_(pixels)
        return Stored(inputs, self.targets)
