"""Documents to pack: text files, or the rows of a dataset's column."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from auxfed_client.data.examples import Data
from auxfed_client.data.files import Files, is_hidden, opened
from auxfed_client.data.layout import only_split
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.data.text.blocks import Source, pack
from auxfed_common.errors import InputError, reading
from auxfed_common.settings.problem import DataSettings
from auxfed_common.settings.reading import TextOptions

log = logging.getLogger("auxfed")

_NOTICE = re.compile(r"(README|LICEN[CS]E|COPYING)(\..*)?", re.IGNORECASE)
"""Beside the clients' files, these are about the corpus and no part of it."""
_PIECE, _ROWS = 2**16, 256
_LAST_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)
"""Ends before a lone space, where no usual tokenizer's token goes on."""


def from_files(settings: DataSettings, options: TextOptions) -> Data:
    """Reads a file, or a folder whose files or subfolders are the clients."""
    roots = [root for root in (settings.path, settings.test_path) if root]

    used = set[str]()

    def is_wanted(file: Path) -> bool:
        if not (inside := [file.relative_to(root) for root in roots if root in file.parents]):
            return True
        names = {*inside[0].parts, *(each.as_posix() for each in (inside[0], *inside[0].parents))}
        included, excluded = (
            {
                pattern
                for pattern in patterns
                for name in names - {"."}
                if fnmatch(name, pattern.rstrip("/"))
            }
            for patterns in (options.include, options.exclude)
        )
        used.update(included, excluded)
        is_notice = file.parent in roots and _NOTICE.fullmatch(file.name)
        return bool(included or not (options.include or is_notice)) and not excluded

    def files_of(path: Path) -> list[Path]:
        found = sorted(path.rglob("*")) if path.is_dir() else [path]
        shown = (f for f in found if not any(map(is_hidden, f.relative_to(path).parts)))
        return [file for file in shown if file.is_file() and is_wanted(file)]

    def is_whole(folder: Path) -> bool:
        """Returns whether all that is in a folder is one client's, in one split."""
        if folder in roots or (only_split(folder.name) and settings.layout != "clients"):
            return False
        inside = (entry.name.partition(".")[0] for entry in folder.iterdir())
        return settings.layout == "clients" or "train" not in map(only_split, inside)

    files = Files.of(settings, whole=is_whole, wanted=lambda path: bool(files_of(path)))
    tests = len(files.test) - files.validation
    splits = ["train"] * len(files.train) + ["test"] * tests + ["validation"] * files.validation
    texts: dict[tuple[str, int], list[Path]] = {}
    owners = files.owners or [-1] * len(splits)
    for path, split, owner in zip(files.train + files.test, splits, owners, strict=True):
        texts.setdefault((split, owner), []).extend(files_of(path))
    for pattern in sorted({*options.include, *options.exclude} - used):
        log.warning("No file in data.path matches the pattern %r.", pattern)
    if all(".jsonl" in file.suffixes for own in texts.values() for file in own):
        raise InputError("data.source: for JSON lines, use huggingface with data.args.tokenizer")
    sources = [Source(*key, partial(_files, own, options.encoding)) for key, own in texts.items()]
    return pack(sources, files.names, settings, options.tokenizer, options.length)


def _files(paths: Sequence[Path], encoding: str) -> Iterator[str | None]:
    for path in paths:
        with reading(path), opened(path, encoding) as file:
            try:
                yield from _document(iter(partial(file.read, _PIECE), ""))
            except UnicodeError as error:
                raise InputError(
                    f"{path}: it isn't text in {encoding} ({getattr(error, 'reason', error)}). Set "
                    "data.args.encoding, or leave the file out with data.args.exclude"
                ) from None


def _document(parts: Iterable[str]) -> Iterator[str | None]:
    """Yields a document's pieces and its end, unless it is empty."""
    rest, is_empty = "", True
    for part in parts:
        if "\0" in part:
            raise UnicodeError("it has a zero byte")
        text, is_empty = rest + part, False
        if len(text) < _PIECE:
            rest = text
            continue
        cut = gap.end() if (gap := _LAST_GAP.match(text)) else len(text)
        yield text[:cut]
        rest = text[cut:]
    if rest:
        yield rest
    if not is_empty:
        yield None


def from_rows(
    data: Data,
    parts: Mapping[str, Sequence[Any]],
    column: str,
    settings: DataSettings,
    tokenizer: str,
    length: int | None,
) -> Data:
    """Packs a column of Hugging Face's datasets. `data` says whose each of their rows is."""
    from datasets import concatenate_datasets

    sources = []
    for split, own in parts.items():
        rows = concatenate_datasets(
            [part.with_format(None).select_columns([column]) for part in own]
        )
        holders = Partition.of_sizes([len(rows)])
        first = -1
        if split == "train" and data.clients:
            holders, first = data.clients, 0
        elif split == "test" and data.test_owners is not None:
            holders = Partition.of_owners(data.test_owners + 1, len(data.names or ()) + 1)
        sources += [
            Source(split, first + n, partial(_rows, rows, column, holders, n))
            for n in range(len(holders))
        ]
    return pack(sources, data.names, settings, tokenizer, length)


def _rows(dataset: Any, column: str, holders: Partition, holder: int) -> Iterator[str | None]:
    """Yields each row as a document. A blank one is nothing."""
    places: Indices = holders.indices(holder)
    for some in np.split(places, range(_ROWS, len(places), _ROWS)):
        for text in dataset[some.tolist()][column]:
            if text and not text.isspace():
                yield from (text, None)
