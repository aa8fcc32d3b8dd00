"""What a partition file says in any format: lists of rows, each with a client and a split."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from auxfed_client.data.partition import Indices
from auxfed_common.errors import InputError

CLIENT_NAME = re.compile(
    r"(client|partition|site|center|centre|institution|hospital|silo|party|user|node|worker)"
    r"[-_ ]?(ids?|name|idx|index)?|cid"
)
"""What a column or a key may be called that holds clients' ids."""
ROW_NAME = re.compile(
    r"((row|example|sample|data)[-_ ]?)?(index|indices|idxs?)|rows?([-_ ]?(id|number))?|example"
)
"""What a column or a key may be called that holds row numbers."""

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "holdout", "heldout"), "test"),
}
SPLIT_WORD = "|".join(_SPLITS)
_FILLER = r"[-_. ]?(index|indices|idxs?|ids|rows|data|set)"
_WHOLE_SPLIT = re.compile(rf"(?:(?:global|server|is)[-_. ]?)?({SPLIT_WORD})(?:{_FILLER})*", re.I)
_AFFIXED = (
    re.compile(rf"(?P<split>{SPLIT_WORD})[-_. /](?P<client>.+)", re.I),
    re.compile(rf"(?P<client>.+)[-_. /](?P<split>{SPLIT_WORD})", re.I),
)
_ROW_NUMBER = re.compile(r"-?\d{1,15}([.,]00?)?|\d\.\d+e\+(0\d|1[0-4])")
"""1.000 may be a thousand, so it isn't one. NumPy's savetxt writes 1.0…0e+00."""


@dataclass(frozen=True)
class Entry:
    """The rows that one client has in one split. Held-out rows may have no client."""

    client: str | None
    split: str
    rows: Indices


Listing = list[Entry]


def holder(client: str | None, split: str) -> str:
    """Returns whose rows they are, for an error."""
    if client is None:
        return f"the {split} set"
    return f"client {client if client.isdecimal() else repr(client)}"


def split_named(word: str) -> str | None:
    """Returns train, validation or test, if that is all that a word such as `val_idx` says."""
    found = _WHOLE_SPLIT.fullmatch(word)
    return _SPLITS[found[1].lower()] if found else None


def split_and_client(name: str) -> tuple[str, str] | None:
    """Returns the two parts of a name such as `test_0` or `north-train`."""
    found = _AFFIXED[0].fullmatch(name) or _AFFIXED[1].fullmatch(name)
    return (_SPLITS[found["split"].lower()], found["client"]) if found else None


def with_splits_from_names(path: Path, listing: Listing) -> Listing:
    """Reads a client named `test` as a test set, and `north_test` beside `north` as north's."""
    parts = {e.client: split_and_client(e.client) for e in listing if e.client is not None}
    training = {part[1] for part in parts.values() if part and part[0] == "train"}
    held_out = {part[1] for part in parts.values() if part and part[0] != "train"}

    def reread(entry: Entry) -> Entry:
        if entry.client is None or entry.split != "train":
            return entry
        if split := split_named(entry.client):
            return replace(entry, client=None, split=split)
        if (part := parts[entry.client]) is None:
            return entry
        split, client = part
        if client in held_out and (client in parts or client in training):
            return replace(entry, client=client, split=split)
        if split != "train" and " " not in entry.client:  # Val d'Oise is a place
            raise InputError(
                f"{path}: {entry.client!r} may be a client, or the {split} rows of {client!r}, "
                "who has no training rows. Rename it"
            )
        return entry

    return [*map(reread, listing)]


def row_numbers(path: Path, owner: str, rows: Any) -> Indices:
    """Returns a list's values as integers. `owner` says whose they are, for an error."""
    if isinstance(rows, np.ndarray) and rows.dtype.kind in "iu":
        return rows.astype(np.int64)
    if all(type(row) is int for row in rows):
        return np.array(rows, np.int64)
    numbers = np.array([row_number(row) for row in rows], np.float64)
    for place in np.flatnonzero(np.isnan(numbers))[:1]:
        raise InputError(
            f"{path}: {owner} has {str(rows[place])[:40]!r}, which is no row number. Give each "
            "example as its place among the data's training examples, from 0, and not as an id"
        )
    return numbers.astype(np.int64)


def row_number(value: object) -> float:
    """Returns the whole number that a cell spells, or else NaN."""
    if not _ROW_NUMBER.fullmatch(text := str(value)):
        return np.nan
    number = float(text.replace(",", "."))
    return number if number.is_integer() else np.nan
