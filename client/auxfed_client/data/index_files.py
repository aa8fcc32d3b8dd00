"""Gives the data the clients and the held-out sets that a partition file lists, or writes one."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from auxfed_client.data.examples import Data, Stored
from auxfed_client.data.limits import check_listable
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.data.published.formats import read_listing
from auxfed_client.data.published.listing import Listing, holder, split_and_client
from auxfed_client.data.published.nested import is_plain_name
from auxfed_common.errors import InputError, reading


def assign(data: Data, path: Path) -> Data:
    """Gives the training examples the clients in a file, and takes out those that it holds out.

    The file may give a row to several clients, or to none.
    """
    total = data.source_rows or len(data.train)
    check_listable("partition.path", total, "Use fewer examples")
    with reading(f"partition.path: {path}"):
        listing = read_listing(path, data)
    names = [*dict.fromkeys(entry.client for entry in listing if entry.client is not None)]
    listing = [entry for entry in listing if len(entry.rows)]
    _check_entries(path, listing)
    if joined := _joined(data, listing):
        data, total = joined, len(joined.train)
    tests = [entry for entry in listing if entry.split == "test"]
    held_out = tuple((e.split, e.client, e.rows) for e in listing if e.split != "train")
    data = replace(data, file_splits=held_out)
    if of_test_set := _numbers_test_set(data, listing):
        listing = [entry for entry in listing if entry.split != "test"]
    _check_range(path, data, listing, total)
    _check_overlaps(path, listing, total)
    rows = {entry.client: entry.rows for entry in listing if entry.split == "train"}
    data = with_clients(data, names, [rows.get(name, np.zeros(0, np.int64)) for name in names])
    if of_test_set:
        data = _with_test_owners(data, *_rows_and_owners(tests, names))
    return _without_held_out(path, data, listing, names)


def with_clients(data: Data, names: list[str], rows: list[Indices]) -> Data:
    """Gives each of these clients its rows of the source."""
    clients = Partition.of_sizes([*map(len, rows)], np.concatenate(rows))
    if data.rows is not None:
        clients = clients.among(data.rows, data.source_rows or len(data.train))
    owners = data.clients.owners() if data.clients else np.zeros(len(data.train), np.int64)
    if not (data.clients and clients.agrees_with(owners)):
        data = replace(data, test_owners=None, validation_owners=None, tests_given=False)
    return replace(data, clients=clients, names=names, source_owners=owners)


def as_json(data: Data, clients: Partition) -> str:
    """Returns the file that gives these clients again, and any rows that their file held out."""
    if not data.file_splits:
        return _clients_json(data, clients)
    held_out: dict[str, list[object]] = {}
    for split, client, rows in data.file_splits:
        if client is None:
            held_out.setdefault(f"global_{split}", []).extend(rows.tolist())
        else:
            held_out.setdefault(split, []).append({"client": client, "rows": rows.tolist()})
    lines = "".join(f',\n"{key}": {json.dumps(rows)}' for key, rows in held_out.items())
    return f'{{"train": {_clients_json(data, clients).rstrip()}{lines}}}\n'


def _clients_json(data: Data, clients: Partition) -> str:
    """Returns the clients' training rows, with a line for each."""
    places = (clients.indices(client) for client in range(len(clients)))
    lines = [json.dumps((own if data.rows is None else data.rows[own]).tolist()) for own in places]
    if not data.names:
        return "[\n" + ",\n".join(lines) + "\n]\n"
    pairs = zip(map(json.dumps, data.names), lines, strict=True)
    if all(is_plain_name(name) and not split_and_client(name) for name in data.names):
        return "{\n" + ",\n".join(f"{name}: {rows}" for name, rows in pairs) + "\n}\n"
    return "[\n" + ",\n".join(f'{{"client": {n}, "rows": {rows}}}' for n, rows in pairs) + "\n]\n"


def _rows_of(listing: Listing, split: str | None = None) -> Indices:
    chosen = [entry.rows for entry in listing if split in (None, entry.split)]
    return np.concatenate([np.zeros(0, np.int64), *chosen])


def _rows_and_owners(entries: Listing, names: list[str]) -> tuple[Indices, Indices]:
    """Returns the entries' rows end to end, and each one's client or −1."""
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)}
    owners = np.array([numbers.get(entry.client, -1) for entry in entries], np.int64)
    return _rows_of(entries), np.repeat(owners, [len(entry.rows) for entry in entries])


def _check_entries(path: Path, listing: Listing) -> None:
    if not any(entry.split == "train" for entry in listing):
        raise InputError(f"{path}: it lists no rows for training")
    counts = Counter((entry.client, entry.split) for entry in listing)
    if (None, "train") in counts:
        raise InputError(
            f"{path}: it lists rows under train, and no client for them. Put a list for each "
            "client there"
        )
    for entry in listing:
        if entry.client is not None and counts[entry.client, entry.split] > 1:
            raise InputError(f"{path}: it has two clients named {entry.client!r}")
        ordered = np.sort(entry.rows)
        for row in ordered[1:][ordered[1:] == ordered[:-1]][:1]:
            owner = holder(entry.client, entry.split)
            raise InputError(f"{path}: row {row} is listed twice for {owner}")


def _joined(data: Data, listing: Listing) -> Data | None:
    """Appends the test examples to the others, if the file divides them all anew as FL-bench does.

    Such a file has test rows of its own, and its numbers run on into the source's test set.
    """
    train, test, rows = data.train, data.test, _rows_of(listing)
    if not (isinstance(train, Stored) and isinstance(test, Stored)) or data.source_rows:
        return None
    total = len(train)
    runs_on = total < rows.max() < total + len(test) or (rows.min(), rows.max()) == (0, total)
    if not (runs_on and len(_rows_of(listing, "test"))) or data.encoding.dropped_rows:
        return None
    both = Stored(torch.cat([train.inputs, test.inputs]), torch.cat([train.targets, test.targets]))
    return replace(data, train=both, test=None, clients=None)


def _numbers_test_set(data: Data, listing: Listing) -> bool:
    """Returns whether the file's test rows can only be those of the source's own test set."""
    tests = np.unique(_rows_of(listing, "test"))
    if data.test is None or not np.array_equal(tests, np.arange(len(data.test))):
        return False
    return bool(np.isin(tests, _rows_of(listing, "train")).any())


def _check_range(path: Path, data: Data, listing: Listing, total: int) -> None:
    rows = _rows_of(listing)
    if not (outside := int(((rows < 0) | (rows >= total)).sum())):
        return
    entry = next(e for e in listing if e.rows.min() < 0 or e.rows.max() >= total)
    owner = holder(entry.client, entry.split)
    hint = ""
    if (rows.min(), rows.max()) == (1, total):
        hint = " They may be numbered from 1."
    elif data.test is not None and rows.min() >= 0 and rows.max() < total + len(data.test):
        hint = (
            " If they run on through the test examples, give both sets as the training data, one "
            "after the other, and no test set."
        )
    raise InputError(
        f"{path}: {owner} has row {entry.rows[(entry.rows < 0) | (entry.rows >= total)][0]}, and "
        f"the training rows are 0 to {total - 1}; {outside:,} in all are out of range.{hint}"
    )


def _check_overlaps(path: Path, listing: Listing, total: int) -> None:
    """Refuses a row that is in two splits, and clients that each count their own rows from 0."""
    listed = {split: np.zeros(total, bool) for split in ("train", "validation", "test")}
    for split, marks in listed.items():
        marks[_rows_of(listing, split)] = True
    for first, second in (("train", "test"), ("train", "validation"), ("validation", "test")):
        if len(both := np.flatnonzero(listed[first] & listed[second])):
            raise InputError(
                f"{path}: row {both[0]} is listed under both {first} and {second}; {len(both):,} "
                "in all are. Every split's rows must be numbered among the data's training examples"
            )
    sizes, ends = Counter[str | None](), Counter[str | None]()
    for entry in listing:
        sizes[entry.client] += len(entry.rows)
        ends[entry.client] = max(ends[entry.client], int(entry.rows.max()) + 1)
    if len(sizes) > 1 and sizes == ends and sizes.total() == total:
        raise InputError(
            f"{path}: each client's rows count from 0, so they seem to be places among its own "
            "examples. Number them through all of the data's training examples"
        )


def _with_test_owners(data: Data, rows: Indices, owners: Indices) -> Data:
    """Gives the examples at these places in the test set to their clients."""
    assert data.test is not None
    if (owners < 0).all():
        return data
    if len(rows) == len(data.test) and owners.min() >= 0:
        return replace(data, test_owners=owners[rows.argsort()], tests_given=True)
    return replace(
        data,
        test_owners=None,
        client_test=data.test.select(rows[owners >= 0]),
        client_test_owners=owners[owners >= 0],
        tests_given=True,
    )


def _without_held_out(path: Path, data: Data, listing: Listing, names: list[str]) -> Data:
    """Moves the file's test and validation rows from the training examples to their splits."""
    if all(entry.split == "train" for entry in listing):
        return data
    places = np.full(data.source_rows or len(data.train), -1)
    places[slice(None) if data.rows is None else data.rows] = np.arange(len(data.train))
    kept = np.ones(len(data.train), bool)
    for split, take in {"test": _with_tests, "validation": _with_validation}.items():
        rows, owners = _rows_and_owners([e for e in listing if e.split == split], names)
        if (present := places[rows] >= 0).any():  # the reader may have dropped some
            data = take(path, data, places[rows[present]], owners[present])
            kept[places[rows[present]]] = False
    return data.keeping(np.flatnonzero(kept))


def _with_tests(path: Path, data: Data, places: Indices, owners: Indices) -> Data:
    if data.test is None:
        distinct, order = np.unique(places, return_inverse=True)
        return _with_test_owners(replace(data, test=data.train.select(distinct)), order, owners)
    if owners.min() < 0:
        raise InputError(
            f"{path}: it lists test rows that are no client's, and the data has a test set "
            "already. List them under validation, or leave them out"
        )
    tests = data.train.select(places)
    return replace(data, client_test=tests, client_test_owners=owners, tests_given=True)


def _with_validation(path: Path, data: Data, places: Indices, owners: Indices) -> Data:
    if data.validation is not None:
        raise InputError(f"{path}: it lists validation rows, and the data has some already")
    distinct, first = np.unique(places, return_index=True)
    if owners.max() >= 0 and (owners.min() < 0 or len(distinct) < len(places)):
        raise InputError(
            f"{path}: a validation row is shared, or has no client while others do. Give each to "
            "one client, or list them all under validation with none"
        )
    return replace(
        data,
        validation=data.train.select(distinct),
        validation_owners=owners[first] if owners.max() >= 0 else None,
    )
