"""Partition files as runs of format 1 read them, when every listed row was trained on.

Such a run stored no indices, so it needs this reading again. Its data's fingerprint shows whether
the file has changed since, so nothing is checked here.
"""

import csv
import json
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from auxfed_client.data import index_files
from auxfed_client.data.examples import Data
from auxfed_client.data.partition import Partition
from auxfed_common.errors import reading

_Lists = list[tuple[str, Any]]
"""Each client's name and rows."""


def assign(data: Data, path: Path) -> Data:
    """Takes the place of `index_files.assign`."""
    with reading(f"partition.path: {path}"):
        lists = _read(path)
        rows = [np.asarray(own).astype(np.float64).astype(np.int64) for _, own in lists]
        return index_files.with_clients(data, [name for name, _ in lists], rows)


def _read(path: Path) -> _Lists:
    if path.suffix.lower() == ".npz":
        with np.load(path, allow_pickle=False) as file:
            return [(name, file[name]) for name in file]
    if path.suffix.lower() == ".npy":
        return _of_list(path, np.load(path, allow_pickle=False).tolist())
    text = path.read_text(encoding="utf-8-sig")
    if not text.lstrip().startswith(("[", "{")):
        return _of_text(path, text)
    content = json.loads(text)
    return [*content.items()] if isinstance(content, dict) else _of_list(path, content)


def _of_list(path: Path, content: list[Any]) -> _Lists:
    if all(isinstance(item, list) for item in content):
        return [(str(number), rows) for number, rows in enumerate(content)]
    return _by_owner(path, ["" if item is None else str(item) for item in content], None)


def _of_text(path: Path, text: str) -> _Lists:
    lines = text.strip("\r\n").splitlines(keepends=True)
    separator = next((mark for mark in ";\t,|" if mark in text), None)
    spaced = not separator and lines[0].strip().lower() != "client"
    split = map(str.split, lines) if spaced else csv.reader(lines, delimiter=separator or ",")
    table = [cells for row in split if any(cells := [cell.strip() for cell in row])]
    for number, row in enumerate(table[:10]):
        if "client" in (header := [cell.lower() for cell in row]):
            body = zip_longest(*table[number + 1 :], fillvalue="")
            columns = dict(zip(header, body, strict=False))
            listed = (columns[n] for n in ("index", "idx", "row", "example") if n in columns)
            return _by_owner(path, [*columns["client"]], next(listed, None))
    lists = [[cell for cell in row if cell] for row in table]
    if all(len(row) == 1 for row in lists):
        return _by_owner(path, [row[0] for row in lists], None)
    return _of_list(path, lists)


def _by_owner(path: Path, owners: list[str], rows: Any) -> _Lists:
    import pandas as pd

    from auxfed_client.data.table import Table

    table = Table.of({path: pd.DataFrame({"client": owners}, range(1, len(owners) + 1))}, 1)
    held = ~replace(table, missing_values={"client": ["-1"]}).absent("client")
    numbers, names = table.keeping(held).ids("client")
    listed = (np.arange(len(owners)) if rows is None else np.asarray(rows))[held]
    clients = Partition.of_owners(numbers, len(names))
    return [(name, listed[clients.indices(number)]) for number, name in enumerate(names)]
