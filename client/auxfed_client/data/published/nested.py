"""Partitions as nested lists and dictionaries, from JSON, pickles or arrays. No key is skipped."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from auxfed_client.data.examples import Data
from auxfed_client.data.published.listing import (
    CLIENT_NAME,
    ROW_NAME,
    Entry,
    Listing,
    holder,
    row_numbers,
    split_named,
    with_splits_from_names,
)
from auxfed_common.errors import InputError

_WRAPPERS = (
    *("data_index", "data_indices", "net_dataidx_map", "client_dict", "partition_id_to_indices"),
    *("clients", "partition", "partitions"),
)
"""Keys under which a file keeps its clients."""
_REMARKS = ("data_path", "dataset", "description", "seed", "alpha", "beta", "num_clients")
"""Keys whose single value says how a partition was made."""
_PFLLIB = "Size of samples for labels in clients"
_LISTS = (list, tuple, set, frozenset, np.ndarray)


def of_nested(path: Path, content: Any, data: Data) -> Listing:
    """Returns the lists of rows in a file's content."""
    return [*_Walk(path, data).clients(content, "train")]


def is_plain_name(name: str) -> bool:
    """Returns whether a key could mean nothing but a client."""
    return not (CLIENT_NAME.fullmatch(name.lower()) or name in _WRAPPERS or split_named(name))


def _is_flat(node: Any) -> bool:
    if isinstance(node, np.ndarray):
        return node.ndim == 1
    return isinstance(node, _LISTS) and not any(isinstance(i, (*_LISTS, Mapping)) for i in node)


def _client_key(node: Any) -> Any:
    """Returns the key that holds the client, if a dictionary is a record or a table's columns."""
    names = {str(key).lower(): key for key in node} if isinstance(node, Mapping) else {}
    has_rows = any(map(ROW_NAME.fullmatch, names))
    keys = (n for n in filter(CLIENT_NAME.fullmatch, names) if has_rows or n.startswith("client"))
    return next((names[key] for key in keys), None)


@dataclass(frozen=True)
class _Walk:
    path: Path
    data: Data

    def clients(self, node: Any, split: str) -> Iterator[Entry]:
        """Reads a part of the file that is about several clients."""
        if isinstance(node, Mapping):
            yield from self._table(node, split) if _client_key(node) else self._keys(node, split)
        elif not isinstance(node, _LISTS):
            raise InputError(f"{self.path}: expected lists of row numbers, not {node!r:.40}")
        elif _is_flat(node):
            if len(node):
                yield from self._table({"client": list(node)}, split)
        elif all(map(_client_key, node)):
            yield from self._records(list(node), split)
        else:
            entries = [e for n, each in enumerate(node) for e in self._own(each, str(n), split)]
            self._check_not_pairs(entries)
            yield from entries

    def _keys(self, node: Mapping[Any, Any], split: str) -> Iterator[Entry]:
        if _PFLLIB in node:
            raise InputError(
                f"{self.path}: PFLlib's config.json counts labels, and lists no rows. Its train/ "
                "and test/ hold the examples themselves: give those as a dataset for each client"
            )
        named: Listing = []
        for key, value in ((str(key), value) for key, value in node.items()):
            nested = isinstance(value, (*_LISTS, Mapping))
            if (key in _REMARKS and not nested) or (key == "separation" and "data_indices" in node):
                continue
            if own_split := split_named(key):
                if split not in ("train", own_split):
                    raise InputError(f"{self.path}: it has {key!r} within the {split} rows")
                if _is_flat(value) or _is_range(value):
                    yield from self._own(value, None, own_split)
                else:
                    yield from self.clients(value, own_split)
            elif key in _WRAPPERS and nested:
                yield from self._separated([*self.clients(value, split)], node.get("separation"))
            else:
                named += self._own(value, key, split)
        yield from with_splits_from_names(self.path, named)

    def _separated(self, listing: Listing, separation: Any) -> Listing:
        """Checks FL-bench's list of the clients that may train."""
        allowed = {str(client) for client in separation["train"]} if separation else None
        for entry in listing:
            trains = entry.split == "train" and len(entry.rows)
            if trains and allowed is not None and entry.client not in allowed:
                raise InputError(
                    f"{self.path}: its separation holds client {entry.client} out, and that client "
                    "has training rows. List them under val or test"
                )
        return listing

    def _records(self, records: list[Mapping[Any, Any]], split: str) -> Iterator[Entry]:
        """Reads a record for each example, or one for each client, whose name is then literal."""
        if _is_flat([value for record in records for value in record.values()]) and not any(
            "start" in record for record in records
        ):
            yield from self._table(records, split)
            return
        for record in records:
            rest = dict(record)
            name = str(rest.pop(_client_key(record)))
            yield from self._own(rest, name, split)

    def _table(self, columns: Any, split: str) -> Listing:
        from auxfed_client.data.published.tables import of_columns  # pandas is slow to import

        listing = of_columns(self.path, columns, self.data)
        if split == "train":
            return listing
        return [Entry(entry.client, split, entry.rows) for entry in listing]

    def _own(self, node: Any, client: str | None, split: str) -> Iterator[Entry]:
        """Reads a part of the file that is about one client, or about none."""
        owner = holder(client, split)
        if _is_flat(node):
            rows = sorted(node) if isinstance(node, set | frozenset) else node
            yield Entry(client, split, row_numbers(self.path, owner, rows))
        elif _is_range(node):
            start, end = row_numbers(self.path, owner, [node["start"], node["end"]])
            if not 0 <= start <= end <= (total := self.data.source_rows or len(self.data.train)):
                raise InputError(
                    f"{self.path}: {owner} has the rows from {start:,} up to {end:,}, and the data "
                    f"has {total:,} for training"
                )
            yield Entry(client, split, np.arange(start, end))
        elif isinstance(node, Mapping):
            for key, value in node.items():
                own_split = split if ROW_NAME.fullmatch(str(key).lower()) else split_named(str(key))
                if own_split is None or split not in ("train", own_split):
                    raise InputError(
                        f"{self.path}: {owner} has the key {key!r}. It may have a list of row "
                        "numbers, start and end, or those under train, validation and test"
                    )
                yield from self._own(value, client, own_split)
        else:
            raise InputError(
                f"{self.path}: {owner} must have a list of row numbers, not {node!r:.40}. If it is "
                "no client, remove it"
            )

    def _check_not_pairs(self, entries: Listing) -> None:
        """Refuses lists of two that could as well be a row and its client."""
        if len(entries) > 2 and all(len(entry.rows) == 2 for entry in entries):
            columns = np.stack([entry.rows for entry in entries]).T
            if sum(len(np.unique(column)) == len(entries) for column in columns) == 1:
                raise InputError(
                    f"{self.path}: each pair of numbers may be a client's rows, or a row and its "
                    "client. Name the clients, or give a table whose header has index and client"
                )


def _is_range(node: Any) -> bool:
    """Returns whether it is NVIDIA FLARE's range of rows, which leaves out its end."""
    return isinstance(node, Mapping) and set(node) == {"start", "end"}
