"""Finding a source's files, and reading those that are compressed."""

import bz2
import gzip
import lzma
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from auxfed_client.data.partition import Indices
from auxfed_common.errors import InputError

_UNPACK = {".gz": gzip.decompress, ".bz2": bz2.decompress, ".xz": lzma.decompress}
TEST_NAMES = ("test", "validation", "valid", "val")
"""What the split that measures a model may be called, with the likeliest first."""
_HIDDEN = (".", "~$", "__MACOSX")
_WINDOWS = ("thumbs.db", "desktop.ini")


def contents(path: Path) -> bytes:
    return _UNPACK.get(path.suffix.lower(), bytes)(path.read_bytes())


def is_hidden(name: str) -> bool:
    """Returns whether it is something that systems, editors and archivers leave beside files."""
    return name.startswith(_HIDDEN) or name.lower() in _WINDOWS


def split_folders(path: Path, test_path: Path | None, *tests: str) -> tuple[Path, Path | None]:
    """Returns a folder's train/ and the first of its `tests`, if it is laid out so."""
    if not (path / "train").is_dir():
        return path, test_path
    beside = (path / name for name in tests if (path / name).is_dir())
    return path / "train", test_path or next(beside, None)


@dataclass(frozen=True)
class Files:
    """A source's training and test files. Those of a folder are one client each."""

    train: list[Path]
    test: list[Path]
    names: list[str] | None = None
    owners: list[int] | None = None
    """Of all the files, with −1 for a test file that is no client's."""

    @classmethod
    def at(cls, path: Path, test_path: Path | None) -> "Files":
        path, test_path = split_folders(path, test_path, *TEST_NAMES)
        train, test = _listed(path), _listed(test_path) if test_path else []
        if not path.is_dir():
            return cls(train, test)
        alike = len({*map(_stem, train)}) < len(train)
        called = {file: file.name if alike else _stem(file) for file in train + test}
        train.sort(key=called.__getitem__)
        numbers = {called[file]: number for number, file in enumerate(train)}
        return cls(train, test, [*numbers], [numbers.get(called[f], -1) for f in train + test])

    def row_owners(self, lengths: list[int]) -> Indices:
        assert self.owners is not None
        return np.repeat(self.owners, lengths)


def _stem(file: Path) -> str:
    return Path(file.stem).stem if file.suffix.lower() in _UNPACK else file.stem


def _listed(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.iterdir() if not is_hidden(file.name))
    for folder in filter(Path.is_dir, files):
        raise InputError(
            f"{path}: each file in it is to be a client, and {folder.name} is a folder"
        )
    if not files:
        raise InputError(f"{path}: the folder is empty")
    return files
