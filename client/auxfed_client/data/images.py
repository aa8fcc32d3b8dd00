"""Folders of images: [train/ and test/] [client/] class/ image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from auxfed_client.data.examples import Data, Examples, Stored, digest
from auxfed_client.data.partition import Partition
from auxfed_common.errors import InputError, reading

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


@dataclass(frozen=True)
class _Files(Examples):
    """Image files, which are decoded as they are needed."""

    root: Path
    names: list[str]
    targets: Tensor
    mode: str
    size: tuple[int, int]
    """Width and height."""
    resize: bool

    def __len__(self) -> int:
        return len(self.names)

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        pixels = np.stack(
            [self._decode(self.root / self.names[index]) for index in indices.tolist()]
        )
        return torch.from_numpy(pixels), self.targets[indices]

    def fingerprint(self) -> str:
        sizes = [(self.root / name).stat().st_size for name in self.names]
        return digest(self.names, sizes, self.targets)

    def all_targets(self) -> Tensor:
        return self.targets

    def _decode(self, file: Path) -> np.typing.NDArray[np.uint8]:
        image = _open(file).convert(self.mode)
        if self.resize:
            image = ImageOps.fit(image, self.size)
        if image.size != self.size:
            raise InputError(
                f"{file}: it is {image.size}, and others are {self.size}. Set data.args.size"
            )
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def kept_if_it_fits(self, budget: float) -> Examples:
        shape = (len(self), len(self.mode), *reversed(self.size))
        if np.prod(shape) > budget:
            return self
        inputs = torch.empty(shape, dtype=torch.uint8)
        for out, (pixels, _) in zip(
            inputs.split(256), self.pieces(np.arange(len(self))), strict=True
        ):
            out.copy_(pixels)
        return Stored(inputs, self.targets)


def read_image_folder(
    path: Path,
    test_path: Path | None,
    budget: float,
    /,
    size: int | Sequence[int] | None = None,
    grey: bool = False,
) -> Data:
    """Reads a folder of images.

    `size` is a side, or a height and a width, to scale and crop the images to.
    """
    if (path / "train").is_dir():
        beside = (path / name for name in ("test", "val") if (path / name).is_dir())
        path, test_path = path / "train", test_path or next(beside, None)
    listings = {root: _list(root) for root in (path, test_path) if root}
    classes = sorted({parts[-2] for listing in listings.values() for parts in listing})
    numbers = {name: number for number, name in enumerate(classes)}
    with reading("data.args.size"):
        height, width = np.broadcast_to(size or 0, 2).astype(int).tolist()
    shape = (width, height) if size else _open(path.joinpath(*listings[path][0])).size
    train, *test = (
        _Files(
            root,
            ["/".join(parts) for parts in listing],
            torch.tensor([numbers[parts[-2]] for parts in listing]),
            "L" if grey else "RGB",
            shape,
            resize=bool(size),
        ).kept_if_it_fits(budget)
        for root, listing in listings.items()
    )
    clients = client_names = None
    if len(listings[path][0]) == 3:
        ids, owners = np.unique([parts[0] for parts in listings[path]], return_inverse=True)
        clients, client_names = Partition.of_owners(owners, len(ids)), ids.tolist()
    held_out = test[0] if test else None
    return Data(train, held_out, clients=clients, classes=classes, names=client_names)


def _list(root: Path) -> list[tuple[str, ...]]:
    """Lists the images' paths, without what editors and archivers hide beside them."""
    files = (f for depth in ("*/*", "*/*/*") for f in root.glob(depth))
    paths = (file.relative_to(root).parts for file in files if file.suffix.lower() in _SUFFIXES)
    found = sorted(path for path in paths if not any(p.startswith((".", "__MACOSX")) for p in path))
    if len({len(parts) for parts in found}) != 1:
        raise InputError(
            f"data.path: {root} must hold either class/image or client/class/image, throughout"
        )
    return found


def _open(file: Path) -> Image.Image:
    with (
        reading(file),
        Image.open(file, formats=["BMP", "GIF", "JPEG", "PPM", "PNG", "TIFF", "WEBP"]) as image,
    ):
        if image.mode.startswith(("I", "F")):
            raise ValueError("it has more than 8 bits a channel, which conversion would clip")
        return ImageOps.exif_transpose(image)
