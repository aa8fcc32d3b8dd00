"""Opens a partition file, or a folder of them, and hands its content to the right reader."""

import csv
import json
import pickle
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from auxfed_client.data.examples import Data
from auxfed_client.data.files import contents, is_hidden
from auxfed_client.data.limits import check_size
from auxfed_client.data.published import pickles
from auxfed_client.data.published.listing import CLIENT_NAME, Listing, row_number
from auxfed_client.data.published.nested import of_nested
from auxfed_common.errors import InputError

_TITLES = 10
"""How many lines may come before a header."""
_GROWTH = 8
"""About how many times its size a file takes as Python's objects."""
_FEDML_CLIENT = re.compile(r"(\d+)\s*:\s*\[([\d\s,]*)\]")
"""FedML's net_dataidx_map.txt has `0: [1, 2]` between braces, as Python prints a dictionary."""


def read_listing(path: Path, data: Data) -> Listing:
    """Returns what the file says. Its ending gives the format, or else its text does."""
    if path.is_dir():
        return of_nested(path, _folder(path), data)
    check_size(_GROWTH * path.stat().st_size, f"partition.path: reading {path}", "Is it the data?")
    match path.suffix.lower():
        case ".pkl" | ".pickle":
            with path.open("rb") as file:
                return of_nested(path, pickles.load(path, file), data)
        case ".pt" | ".pth":
            return of_nested(path, _torch(path), data)
        case ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return of_nested(path, dict(arrays), data)
        case ".npy":
            return of_nested(path, _npy(path), data)
        case ".parquet":
            return _table(path, data)
    text = contents(path).decode("utf-8-sig")
    named_json = path.suffix.lower() == ".json" and ("[" in text or "{" in text)
    if not (named_json or text.lstrip().startswith(("[", "{"))):
        return _text(path, text, data)
    if re.fullmatch(r"\s*\{[\s,]*\}\s*", _FEDML_CLIENT.sub("", text)):
        lists = [(name, re.findall(r"\d+", rows)) for name, rows in _FEDML_CLIENT.findall(text)]
        return of_nested(path, _distinct(path, lists), data)
    content = json.loads(text, object_pairs_hook=lambda pairs: _distinct(path, pairs))
    return of_nested(path, content, data)


def _distinct(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(by_key := dict(pairs)) < len(pairs):
        name = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InputError(f"{path}: it has two clients named {name!r}")
    return by_key


def _table(path: Path, data: Data) -> Listing:
    from auxfed_client.data.published.tables import of_table  # pandas is slow to import
    from auxfed_client.data.table_files import read_file

    return of_table(path, read_file(path), data)


def _folder(path: Path) -> dict[str, Any]:
    """Reads NVIDIA FLARE's site-1.npy, site-2.npy and so on. Its summary.txt only counts labels."""
    files = [f for f in path.iterdir() if not is_hidden(f.name) and f.name != "summary.txt"]
    for other in sorted(file for file in files if file.suffix.lower() != ".npy"):
        raise InputError(
            f"{path}: a folder must hold a .npy file of row numbers for each client, and it has "
            f"{other.name}. If one file has the whole partition, name that file"
        )
    files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))
    return {file.stem: _npy(file) for file in files}


def _npy(path: Path) -> Any:
    """Reads an array. NumPy saves a dictionary, or lists of unequal length, as a pickle."""
    with path.open("rb") as file:
        formats = np.lib.format
        short = formats.read_magic(file) == (1, 0)
        header = formats.read_array_header_1_0 if short else formats.read_array_header_2_0
        shape, _, dtype = header(file)
        if dtype.hasobject:
            items = pickles.load(path, file)
            return items if shape else items[0]
    array = np.load(path, allow_pickle=False)
    return {name: array[name] for name in dtype.names} if dtype.names else array


def _torch(path: Path) -> Any:
    def plain(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: plain(value) for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [*map(plain, node)]
        return node.tolist() if isinstance(node, torch.Tensor) else node

    try:
        return plain(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError:
        loading = f"torch.load({path.name!r}, weights_only=False)"
        raise pickles.refusal(path, "it holds more than tensors and lists", loading) from None


def _text(path: Path, text: str, data: Data) -> Listing:
    """Reads a table under a header, a client on each line, or a line of rows for each client."""
    lines = text.splitlines(keepends=True)
    separator = max(";\t,|", key=text.count)
    headed = any(CLIENT_NAME.fullmatch(line.strip('" \r\n').lower()) for line in lines[:_TITLES])
    spaced = separator not in text and not headed  # under a header, a name may hold spaces
    split = map(str.split, lines) if spaced else csv.reader(lines, delimiter=separator)
    stripped = ([cell.strip() for cell in row] for row in split)
    numbered = {number: cells for number, cells in enumerate(stripped, 1) if any(cells)}
    rows = [[cell for cell in cells if cell] for cells in numbered.values()]
    for place, row in enumerate(rows[:_TITLES]):
        recurs = len(row) == 1 and rows.count(row) > 1  # a client may be called center
        if not recurs and any(CLIENT_NAME.fullmatch(cell.lower()) for cell in row):
            from auxfed_client.data.published.tables import of_lines

            return of_lines(path, dict([*numbered.items()][place:]), data)
    if (first := next((cells for cells in rows if len(cells) > 1), None)) is None:
        return of_nested(path, [cells[0] for cells in rows], data)
    if np.isnan([*map(row_number, first)]).all():
        return _table(path, data)
    _check_lists(path, rows, first)
    return of_nested(path, rows, data)


def _check_lists(path: Path, rows: list[list[str]], first: list[str]) -> None:
    """Refuses lines that hold more than row numbers. `first` is the first with several cells."""
    for cell in (cell for cell in first if np.isnan(row_number(cell))):
        raise InputError(
            f"{path}: {cell[:40]!r} is no row number, and no header names a column client. Give a "
            "line of row numbers for each client, or add that header"
        )
    header, *others = [[*map(row_number, cells)] for cells in rows]
    if len(header) > 2 and header == [*range(len(header))] and others:
        extra = max(map(len, others)) - len(header)  # pandas may write its index too
        held = [row for numbers in others for row in numbers[max(extra, 0) :]]
        shared, disjoint = {*header} & {*held}, len(others) > 1 and len({*held}) == len(held)
        if extra in (0, 1) and shared and (disjoint or len(shared) == len(header)):
            raise InputError(
                f"{path}: its first line, 0 to {len(header) - 1}, may number the columns as pandas "
                "does, or be a client that shares its rows. Remove it, or write the lists as JSON"
            )
    leading = [row_number(cells[0]) for cells in rows]
    repeats = {cells[0] for cells in rows} & {cell for cells in rows for cell in cells[1:]}
    counts = leading[0] in (0, 1) and (np.diff(leading) == 1).all()
    if counts and len(repeats) > 1 and any(len(cells) != 2 for cells in rows):
        raise InputError(
            f"{path}: each line may begin with its client's number, or with a row that it shares. "
            "Remove the clients' numbers, or write the lists as JSON"
        )
