"""Partitions as papers publish them: each client's training rows, or a client for each row."""

import csv
import json
from collections import Counter
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from auxfed_client.data.examples import Data
from auxfed_client.data.names import described
from auxfed_client.data.partition import Indices, Partition
from auxfed_common.errors import InputError, reading

Listing = list[tuple[str, Any]]
"""Each client's name and rows."""

_ROW_COLUMNS = ("index", "idx", "row", "example")
_TITLES = 10
"""How many lines may come before a header."""


def assign(data: Data, path: Path) -> Data:
    """Gives the training examples the clients in a file. It may leave some to nobody."""
    total = data.source_rows or len(data.train)
    with reading(f"partition.path: {path}"):
        listing = _read(path, total)
        names = [name for name, _ in listing]
        rows = [_whole(path, *client) for client in listing]
    if not sum(map(len, rows)):
        raise InputError(f"{path}: it lists no rows")
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise InputError(f"{path}: it has two clients named {name!r}")
    clients = Partition.of_sizes([*map(len, rows)], np.concatenate(rows))
    _check(path, clients, names, total)
    if data.rows is not None:
        clients = clients.among(data.rows, total)
    owners = data.clients.owners() if data.clients else np.zeros(len(data.train), np.int64)
    if not (data.clients and clients.agrees_with(owners)):
        data = replace(data, test_owners=None, tests_given=False)
    return replace(data, clients=clients, names=names, source_owners=owners)


def as_json(data: Data, clients: Partition) -> str:
    """Returns the file that gives these clients again, with a line for each."""
    lines = []
    for client in range(len(clients)):
        own = clients.indices(client)
        rows = json.dumps((own if data.rows is None else data.rows[own]).tolist())
        lines.append(f"{json.dumps(data.names[client])}: {rows}" if data.names else rows)
    opening, closing = "{}" if data.names else "[]"
    return f"{opening}\n" + ",\n".join(lines) + f"\n{closing}\n"


def _read(path: Path, total: int) -> Listing:
    match path.suffix.lower():
        case ".pkl" | ".pickle" | ".pt" | ".pth":
            raise InputError(f"{path}: a pickle can run code. If you trust it, save it as JSON")
        case ".npz":
            with np.load(path, allow_pickle=False) as file:
                return [(name, file[name]) for name in file]
        case ".npy":
            return _of_list(path, np.load(path, allow_pickle=False).tolist(), total)
    text = path.read_text(encoding="utf-8-sig")
    if text.lstrip().startswith(("[", "{")):
        content = json.loads(text, object_pairs_hook=tuple)
        return [*content] if isinstance(content, tuple) else _of_list(path, content, total)
    return _of_text(path, text, total)


def _of_list(path: Path, content: list[Any], total: int) -> Listing:
    if all(isinstance(item, list) for item in content):
        return [(str(number), rows) for number, rows in enumerate(content)]
    for item in (item for item in content if isinstance(item, list | tuple)):
        raise InputError(f"{path}: expected a list for each client, and found {str(item)[:40]}")
    return _by_owner(path, ["" if item is None else str(item) for item in content], None, total)


def _of_text(path: Path, text: str, total: int) -> Listing:
    """Reads a table with a column named client, a client on each line, or its rows on each."""
    lines = text.strip("\r\n").splitlines(keepends=True) or [""]
    separator = next((mark for mark in ";\t,|" if mark in text), None)
    spaced = not separator and lines[0].strip().lower() != "client"  # a name may hold spaces
    split = map(str.split, lines) if spaced else csv.reader(lines, delimiter=separator or ",")
    table = [cells for row in split if any(cells := [cell.strip() for cell in row])]
    for number, row in enumerate(table[:_TITLES]):
        if "client" in (header := [cell.lower() for cell in row]):
            columns = dict(zip(header, zip_longest(*table[number:], fillvalue=""), strict=False))
            return _by_owner(path, [*columns["client"][1:]], _row_column(path, columns), total)
    lists = [[cell for cell in row if cell] for row in table]
    if all(len(row) == 1 for row in lists):
        return _by_owner(path, [row[0] for row in lists], None, total)
    return [(str(number), rows) for number, rows in enumerate(lists)]


def _row_column(path: Path, columns: dict[str, tuple[str, ...]]) -> tuple[str, ...] | None:
    """Returns a table's row numbers, or None if its own order gives them."""
    for name in (name for name in _ROW_COLUMNS if name in columns):
        return columns[name][1:]
    for name, (_, *cells) in columns.items():
        numbers = [*map(int, cells)] if name != "client" and all(map(str.isdecimal, cells)) else []
        if len(set(numbers)) == len(numbers) and numbers != sorted(numbers):
            raise InputError(
                f"{path}: column {name!r} may number the rows, in another order than the file's. "
                "Name it index, or remove it"
            )
    return None


def _by_owner(path: Path, owners: list[Any], rows: Any, total: int) -> Listing:
    """Groups rows by their clients, in the order that a table's would have. −1 is nobody."""
    import pandas as pd

    from auxfed_client.data.table import Table

    if rows is None and len(owners) != total:
        raise InputError(
            f"{path}: it gives a client for {len(owners):,} examples, and the data has {total:,} "
            "for training. A header must be named client"
        )
    table = Table.of({path: pd.DataFrame({"client": owners}, range(1, len(owners) + 1))}, 1)
    held = ~replace(table, missing_values={"client": ["-1"]}).absent("client")
    numbers, names = table.keeping(held).ids("client")
    listed = (np.arange(total) if rows is None else np.asarray(rows))[held]
    clients = Partition.of_owners(numbers, len(names))
    return [(name, listed[clients.indices(number)]) for number, name in enumerate(names)]


def _whole(path: Path, name: str, rows: Any) -> Indices:
    if not isinstance(rows, list | np.ndarray) or np.ndim(rows) != 1:
        raise InputError(f"{path}: client {name!r} must have a list of row numbers")
    values = np.asarray(rows)
    if values.dtype.kind in "iu":
        return values.astype(np.int64)
    for row in rows:
        if not str(row).removeprefix("-").removesuffix(".0").isdecimal():
            raise InputError(
                f"{path}: client {name!r} has {str(row)[:40]!r}, which is no row number"
            )
    return values.astype(np.float64).astype(np.int64)


def _check(path: Path, clients: Partition, names: list[str], total: int) -> None:
    """Names a row that is out of range, or that is listed twice."""
    rows, holders = (
        clients.at(np.arange(clients.starts[-1])),
        np.repeat(np.arange(len(names)), clients.sizes),
    )
    if len(outside := np.flatnonzero((rows < 0) | (rows >= total))):
        hint = " They may be numbered from 1." if (rows.min(), rows.max()) == (1, total) else ""
        client, row = described(holders[outside[0]], names), rows[outside[0]]
        raise InputError(
            f"{path}: client {client} has row {row}, and the training rows are 0 to {total - 1}; "
            f"{len(outside):,} in all are out of range.{hint}"
        )
    if len(twice := np.flatnonzero(np.bincount(rows) > 1)):
        first, second = (described(holder, names) for holder in holders[rows == twice[0]][:2])
        where = (
            f"twice for client {first}" if first == second else f"for clients {first} and {second}"
        )
        raise InputError(f"{path}: row {twice[0]} is listed {where}; {len(twice):,} in all overlap")
