"""Partitions as tables, with a line for each example. Every column is used, checked or refused."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from auxfed_client.data.examples import Data
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.data.published.listing import (
    CLIENT_NAME,
    ROW_NAME,
    SPLIT_WORD,
    Entry,
    Listing,
    row_number,
    split_and_client,
    split_named,
    with_splits_from_names,
)
from auxfed_client.data.table import Table
from auxfed_common.errors import InputError

_LABEL = re.compile(r"(label|class|target|category)s?([-_ ]?(id|name))?|y")
_REMARK = re.compile(r"(note|comment|remark|description)s?")
_ID = re.compile(
    r"(.*[-_ ])?(ids?|name|path|file|filename)|(subject|patient|case|sample|image|p)(id)?"
)
_HELD_OUT = r"(?i)(?:^|[-_./ ])(?:test|val|valid|validation|holdout|held out)(?:[-_./ ]|$)"
_FEDSCALE_PATH = "sample_path"
"""FedScale's datasets read their examples in the order of the table that has this column."""
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def of_columns(path: Path, columns: Any, data: Data) -> Listing:
    """Reads a table that is given as records, or as columns by name."""
    frame = pd.DataFrame(columns, dtype=object)
    return of_table(path, Table.of({path: frame.set_axis(range(1, len(frame) + 1))}, 1), data)


def of_lines(path: Path, lines: dict[int, list[str]], data: Data) -> Listing:
    """Reads a table's cells by line number. The first line is the header."""
    frame = pd.DataFrame([*lines.values()], [*lines]).fillna("")
    return of_table(path, Table.of({path: frame[1:].set_axis([*frame.iloc[0]], axis=1)}, 1), data)


def of_table(path: Path, table: Table, data: Data) -> Listing:
    """Finds each line's client, split and row number, and groups the rows."""
    text = table.cells.astype(object).fillna("").astype(str)
    table = replace(table, cells=text.apply(lambda column: column.str.normalize("NFKC")))
    splits, split_columns, suffixes = _splits(table)
    others = [name for name in table.cells if name not in split_columns]
    if client := _client_column(others):
        others.remove(client)
    elif suffixes:
        client = suffixes[0]
        clients = table.cells[client].map(lambda cell: (split_and_client(cell) or ("", ""))[1])
        table = replace(table, cells=table.cells.assign(**{client: clients}))
    else:
        found = ", ".join(repr(name[:40]) for name in table.cells.columns[:10])
        raise InputError(f"{path}: none of its columns, {found}, is named client. Name one so")
    index = next((name for name in others if ROW_NAME.fullmatch(name)), None)
    others = [name for name in others if name != index]
    rows = _numbers(table, index) if index else np.arange(len(table.cells))
    for name in others:
        _check_column(path, table, name, client, rows, index is not None)
        if not split_columns:
            _check_no_split(table, name)
    if index is None and len(rows) != (total := data.source_rows or len(data.train)):
        raise InputError(
            f"{path}: it gives a client for {len(rows):,} examples, and the data has {total:,} for "
            "training. Give a line for each under a header named client, or add a column index. "
            "If it is one client's row numbers, give the folder that has each client's file"
        )
    for name in filter(_LABEL.fullmatch, others):
        _check_labels(path, table, name, rows, data)
    return with_splits_from_names(path, _grouped(table, client, splits, rows))


def _client_column(names: list[str]) -> str | None:
    """Returns the column of clients. `client` or `client_id` goes before a `site`."""
    candidates = [name for name in names if CLIENT_NAME.fullmatch(name)]
    return min(candidates, key=lambda name: not name.startswith("client"), default=None)


def _splits(table: Table) -> tuple[Any, list[str], list[str]]:
    """Returns each line's split, the columns that give it, and those written as `test_0`."""
    worded, flagged, suffixed = {}, {}, []
    for name in table.cells:
        cells = table.cells[name]
        if not (split_named(name) or cells.str.contains(SPLIT_WORD, case=False).any()):
            continue
        plain = {word: split_named(word) for word in cells.unique()}
        affixed = {word: (split_and_client(word) or (None,))[0] for word in plain}
        if split_named(name):
            flagged[name] = _flags(table, name)
        elif all(plain.values()):
            worded[name] = cells.map(plain).to_numpy(object)
        elif CLIENT_NAME.fullmatch(name) or _LABEL.fullmatch(name) or _ID.fullmatch(name):
            continue
        elif all(affixed.values()):
            worded[name] = cells.map(affixed).to_numpy(object)
            suffixed.append(name)
        elif any(plain.values()):
            table.refuse(name, cells.map(plain).isna(), "isn't train, validation or test")
    marked = [*map(split_named, flagged)]
    rest = next((split for split in ("train", "test") if split not in marked), "none")
    splits = np.full(len(table.cells), rest, object)
    for split, flags in zip(marked, flagged.values(), strict=True):
        splits[flags] = split
    splits = next(iter(worded.values()), splits)
    differences = {name: said != splits for name, said in worded.items()}
    differences |= {name: said != (splits == split_named(name)) for name, said in flagged.items()}
    for name, differs in differences.items():
        if differs.any():
            table.refuse(name, differs, "contradicts the split in another column. Remove one")
    return splits, [*differences], suffixed


def _flags(table: Table, name: str) -> Any:
    """Reads a column such as `is_test`, which marks the lines of one split."""
    marks = table.cells[name].str.lower().str.removesuffix(".0").map(_FLAGS)
    if marks.isna().any():
        table.refuse(name, marks.isna(), "isn't true or false")
    return marks.to_numpy(bool)


def _numbers(table: Table, name: str) -> Indices:
    numbers = np.array([row_number(cell) for cell in table.cells[name].tolist()])
    if np.isnan(numbers).any():
        table.refuse(name, np.isnan(numbers), "is no row number. Number the examples from 0")
    return numbers.astype(np.int64)


def _check_column(
    path: Path, table: Table, name: str, client: str, rows: Indices, indexed: bool
) -> None:
    """Refuses a column that might say which example a line is, or what becomes of it."""
    cells = table.cells[name].to_numpy()
    if _REMARK.fullmatch(name) or _LABEL.fullmatch(name) or (cells == "").all():
        return
    numbers = table.parsed(name).to_numpy()
    if numbers[0] in (0, 1) and (np.diff(numbers) == 1).all():
        return  # it counts the lines
    if CLIENT_NAME.fullmatch(name):
        if _determines(cells, table.cells[client]) and _determines(table.cells[client], cells):
            return
        raise InputError(f"{path}: {client!r} and {name!r} may each give the clients. Remove one")
    distinct = len(set(cells)) == len(set(rows.tolist())) and not (numbers % 1 > 0).any()
    if not (distinct or _ID.fullmatch(name)):
        raise InputError(
            f"{path}: column {name!r} is unknown, and may change what a line means. If it says "
            "what is held out, write train, validation or test in it. Otherwise remove it"
        )
    if indexed and not _determines(rows, cells):
        raise InputError(
            f"{path}: lines with the same row number differ in column {name!r}. Number the "
            "examples through all of the data's training examples, from 0"
        )
    if indexed or name == _FEDSCALE_PATH:
        return
    if not np.isnan(numbers).any():
        raise InputError(
            f"{path}: column {name!r} may number the rows, or hold ids. If its numbers are places "
            "among the data's training examples, from 0, name it index. If the lines are in the "
            "data's order, remove it"
        )
    raise InputError(
        f"{path}: column {name!r} names the examples by ids, such as {cells[0][:40]!r}, and the "
        "data's examples have only row numbers. Add a column index with each one's place among "
        f"the training examples, from 0. If the lines are in the data's order, remove {name!r}"
    )


def _check_no_split(table: Table, name: str) -> None:
    """Refuses ids or remarks that call some lines test examples, as `test/1.png` does."""
    cells = table.cells[name]
    held_out = cells.str.contains(_HELD_OUT)
    if held_out.any() and not held_out.all() and not _LABEL.fullmatch(name):
        advice = "Add a column split, with train, validation or test on each line"
        table.refuse(name, held_out, f"may mark an example that is held out. {advice}")


def _determines(keys: Any, values: Any) -> bool:
    """Returns whether equal keys always come with equal values."""
    pairs = pd.DataFrame({"key": np.asarray(keys), "value": np.asarray(values)}).drop_duplicates()
    return bool(pairs["key"].is_unique)


def _check_labels(path: Path, table: Table, name: str, rows: Indices, data: Data) -> None:
    """Refuses labels that show the table to be of other data, or of the data in another order."""
    if not data.train.form.labelled or (targets := data.train.all_targets())[0].numel() != 1:
        return
    places = pd.Index(np.arange(len(data.train)) if data.rows is None else data.rows)
    found = places.get_indexer(pd.Index(rows))
    given = table.cells[name].to_numpy()[found >= 0]
    actual = targets.double().flatten().numpy()[found[found >= 0]]
    if not (_determines(given, actual) or _determines(actual, given)):
        raise InputError(
            f"{path}: column {name!r} doesn't agree with the data's labels, so the data's examples "
            "are in another order. Give each one's place among them in a column index"
        )


def _grouped(table: Table, client: str, splits: Any, rows: Indices) -> Listing:
    """Groups rows by client, in the order of a data table's clients. A blank or −1 is nobody."""
    owned = ~replace(table, missing_values={client: ["-1"]}).absent(client)
    if not owned.any():
        table.refuse(client, ~owned, "is no client, and no other line has one")
    owners, names = table.keeping(owned).ids(client)
    listing = []
    for split in ("train", "validation", "test"):
        chosen = splits == split
        groups = Partition.of_owners(owners[chosen[owned]], len(names))
        listed = rows[chosen & owned]
        if split == "train" or chosen.any():
            listing += [Entry(n, split, listed[groups.indices(i)]) for i, n in enumerate(names)]
        if split != "train":
            listing.append(Entry(None, split, rows[chosen & ~owned]))
    return listing
