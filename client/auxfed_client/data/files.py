"""Finding a source's files, and reading those that are compressed."""

import bz2
import gzip
import logging
import lzma
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from auxfed_client.data.layout import Entry, arrange, is_held_out, only_split, split_of
from auxfed_client.data.partition import Indices
from auxfed_common.errors import InputError
from auxfed_common.settings.problem import DataSettings

log = logging.getLogger("auxfed")

_UNPACK: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_HIDDEN = (".", "~$", "__MACOSX")
_WINDOWS = ("thumbs.db", "desktop.ini")
PIECE = re.compile(r"[^.]+=.*|_SUCCESS|(part[-.]\d+|.*-\d+-of-\d+|[0-9a-f]{32}-\d+).*")
"""The names that Spark, Dask, pyarrow and Hugging Face give the pieces of one table."""
_SHARD = re.compile(r"-\d+-of-\d+.*")
_MARKERS = ("_SUCCESS", "dataset_dict.json")
"""Files that Spark and Hugging Face write beside their data."""
_ENDINGS = {".t": ".test", ".te": ".test", ".tes": ".test", ".tr": ".train", ".tra": ".train"}
"""What LIBSVM's and UCI's collections call their splits."""
_DEEPEST = 4


def contents(path: Path) -> bytes:
    with opened(path) as file:
        return file.read()  # type: ignore[no-any-return]


def opened(path: Path, encoding: str | None = None) -> IO[Any]:
    """Opens a file, compressed or not, for its bytes or, with an encoding, for its text."""
    open_file = _UNPACK.get(path.suffix.lower(), open)
    return open_file(path, "rt" if encoding else "rb", encoding=encoding)  # type: ignore[no-any-return]


def is_hidden(name: str) -> bool:
    """Returns whether it is something that systems, editors and archivers leave beside files."""
    return name.startswith(_HIDDEN) or name.lower() in _WINDOWS


def visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name))


def stem(file: Path) -> str:
    return Path(file.stem).stem if file.suffix.lower() in _UNPACK else file.stem


def branches(folder: Path) -> list[Path]:
    """Returns what a folder holds of the data. Beside a train/, that is only the other splits."""
    entries = visible(folder)
    splits = {path: only_split(path.name) for path in entries if path.is_dir()}
    if not (train := [path for path, split in splits.items() if split == "train"]):
        return entries
    lacking = {"test", "validation"} - {*splits.values()}
    splits |= {path: split for path in splits if (split := split_of(path.name)) in lacking}
    for other in (path for path, split in splits.items() if not split):
        log.warning("%s isn't read, as it is beside train/ and is no split of its own.", other)
    suffixes = {path.suffix for path in visible(train[0]) if path.is_file()}
    return [
        path
        for path in entries
        if splits.get(path) or (only_split(stem(path)) in lacking and path.suffix in suffixes)
    ]


def is_in_pieces(folder: Path, layout: str | None) -> bool:
    """Returns whether a folder is one Parquet table, none of whose pieces is held out."""
    if not any(PIECE.fullmatch(path.name) for path in folder.iterdir()):
        return False
    return layout == "clients" or not any(is_held_out(path.name) for path in folder.rglob("*"))


@dataclass(frozen=True)
class Files:
    """A source's training files, and then those that are held out."""

    train: list[Path]
    test: list[Path]
    names: list[str] | None = None
    """The clients, if the files' names tell them."""
    owners: list[int] | None = None
    """Of all the files, with −1 for a held-out file that is no client's."""
    validation: int = 0
    """How many of `test`, at its end, are for validation."""

    @classmethod
    def of(
        cls,
        settings: DataSettings,
        *,
        owned: bool = True,
        suffix: str = "",
        whole: Callable[[Path], bool] = lambda _: False,
        wanted: Callable[[Path], bool] = lambda _: True,
    ) -> "Files":
        """Finds the files that end in `suffix`, and what their names say.

        Unless they are `owned`, the data names its clients itself. A `whole` folder is one file.
        One that isn't `wanted` is passed over.
        """
        path, test_path = settings.path, settings.test_path
        assert path is not None
        if settings.layout == "classes":
            raise InputError("data.layout: classes is for data.source: image_folder")
        entries = partial(_entries, suffix=suffix, whole=whole, wanted=wanted)
        if not path.is_dir() or whole(path):
            return cls([path], [*entries(test_path)] if test_path else [])
        found, tests = entries(path), entries(test_path) if test_path else {}
        found = {file: entry for file, entry in found.items() if file not in tests} or found
        listed = [*tests.values()] if test_path else None
        if test_path in tests and listed and listed[0] not in found.values():
            listed = [("",)]  # a lone file needn't be named for a client
        if settings.layout is None:
            _check_depths(path, found)
        owned = owned and not settings.client
        places = arrange(path, [*found.values()], listed, settings.layout, owned)
        placed = [(p, file) for p, file in zip(places, [*found, *tests], strict=True) if p]
        train, test, validation = (
            [(p.client, file) for p, file in placed if p.split == split]
            for split in ("train", "test", "validation")
        )
        files = [file for _, file in sorted(train)], [file for _, file in test + validation]
        numbers = {name: n for n, name in enumerate(sorted({name for name, _ in train}))}
        count = len(validation) if test else 0  # without a test set, validation stands for it
        if "" in numbers:
            return cls(*files, validation=count)
        owners = [numbers.get(name, -1) for name, _ in sorted(train) + test + validation]
        return cls(*files, [*numbers], owners, count)

    @property
    def validation_files(self) -> list[Path]:
        return self.test[len(self.test) - self.validation :]

    def row_owners(self, lengths: list[int]) -> Indices:
        assert self.owners is not None
        return np.repeat(self.owners, lengths)

    def validation_rows(self, lengths: list[int]) -> int:
        return sum(lengths[len(lengths) - self.validation :])


def _entries(
    path: Path, suffix: str, whole: Callable[[Path], bool], wanted: Callable[[Path], bool]
) -> dict[Path, Entry]:
    """Returns the files at a path, each with the names on the way to it."""
    if not path.is_dir() or whole(path):
        return {path: (_name(path),)}
    top = branches(path)
    if suffix and any(file.suffix == suffix for file in top):
        top = [each for each in top if each.is_file() or only_split(each.name)]
    files = [file for each in top for file in _walk(each, whole, _DEEPEST)]
    files = [file for file in files if file.name.endswith(suffix) and file.name not in _MARKERS]
    if not files:
        raise InputError(f"{path}: the folder {f'has no {suffix} file' if suffix else 'is empty'}")
    if not (files := [*filter(wanted, files)]):
        raise InputError(f"{path}: data.args.include and data.args.exclude leave none of its files")
    stems = Counter((file.parent, _name(file)) for file in files if not _SHARD.search(file.name))
    name = (lambda file: file.name) if max(stems.values(), default=1) > 1 else _name
    return {file: (*file.relative_to(path).parts[:-1], name(file)) for file in files}


def _walk(path: Path, whole: Callable[[Path], bool], depth: int) -> Iterator[Path]:
    if not path.is_dir() or whole(path):
        yield path
    elif not depth:
        raise InputError(f"{path}: data isn't looked for in folders as deep as this")
    else:
        for inner in visible(path):
            yield from _walk(inner, whole, depth - 1)


def _name(file: Path) -> str:
    """Returns a file's name without its ending, unless that is its split, as in `adult.test`."""
    unpacked = Path(file.stem) if file.suffix.lower() in _UNPACK else file
    ending = _ENDINGS.get(unpacked.suffix, unpacked.suffix)
    name = unpacked.stem + (ending if only_split(ending[1:]) else "")
    return _SHARD.sub("", name) if split_of(name) else name


def _check_depths(path: Path, found: dict[Path, Entry]) -> None:
    """Refuses a folder among the clients' files, which may be a client or something set aside."""
    training = {f: entry for f, entry in found.items() if not any(map(is_held_out, entry))}
    nested = [f for f, entry in training.items() if not all(map(only_split, entry[:-1]))]
    if 0 < len(nested) < len(training):
        raise InputError(
            f"{path}: its files are clients, and {nested[0].parent.name} is a folder. Move it "
            "out or, if it is a client too, set data.layout: clients"
        )
