"""Numbering the values of a table's categorical columns, and of its columns of codes."""

import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from auxfed_client.data.arrays import Array
from auxfed_client.data.partition import Indices
from auxfed_client.data.table import Table
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")

_MISSING, _OTHER = "(missing)", "(other)"


@dataclass(frozen=True)
class Categories:
    """A table's categories: those that are `known` already, or else those that it has.

    If it is `private`, they never come from the training rows.
    """

    table: Table
    known: Mapping[str, Sequence[str]]
    private: bool

    def numbered(self, name: str) -> tuple[Indices, list[str]]:
        """Returns each cell's category, and their names. Missing values are the last."""
        if self.private:
            return self._numbered_in_private(name)
        places, found = _found(self.table, name)
        if name not in self.known:
            return places, found
        words = [*dict.fromkeys([*self.known[name], *({_MISSING} & {*found})])]
        places = _places(found, words)[places]
        if (places < 0).any():
            self.table.refuse(name, places < 0, "isn't one of the column's data.args.categories")
        return places, words

    def codes(self, name: str) -> tuple[Array, list[str]]:
        """Keeps whole numbers as they are, and numbers anything else, whose names it returns."""
        if self.private and name not in self.known and _whole(self._public(name)) is not None:
            places, words = _found(self.table, name)
            if _MISSING in words or _whole(words) is None:
                raise self._needs_categories(name)
        else:
            places, words = self.numbered(name)
        if name in self.known or (values := _whole(words)) is None:
            return places[:, None], words
        return np.array([*values, max(values, default=-1) + 1])[places, None], []

    def _numbered_in_private(self, name: str) -> tuple[Indices, list[str]]:
        """Matches each cell by itself, so that no row decides another's category."""
        words = self.known.get(name) or [word for word in self._public(name) if word != _MISSING]
        if not words:
            raise self._needs_categories(name)
        words = [*dict.fromkeys([*words, _OTHER])]
        cells, distinct = pd.factorize(self.table.cells[name], use_na_sentinel=False)
        places = _places([*map(str, distinct)], words)[cells]
        if unknown := int(((places < 0) & ~self.table.absent(name)).sum()):
            log.warning("Column %r: %s values are none of its categories.", name, f"{unknown:,}")
        return np.where(places < 0, words.index(_OTHER), places), words

    def _public(self, name: str) -> list[str]:
        """Returns the categories in the source's own test rows."""
        tested = np.arange(len(self.table.cells)) >= self.table.training_rows
        return _found(self.table.keeping(tested), name)[1] if tested.any() else []

    @staticmethod
    def _needs_categories(name: str) -> InputError:
        return InputError(
            f"data.args.categories: under privacy, the categories of column {name!r} can't come "
            f"from the training rows. List them, as in {{{name}: [a, b]}}, or give a test set that "
            "has them, in data.test_path"
        )


def _found(table: Table, name: str) -> tuple[Indices, list[str]]:
    absent = table.absent(name)
    if absent.all():
        return np.zeros(len(absent), np.int64), [_MISSING]
    found, words = table.keeping(~absent).ids(name, across_files=True)
    places = np.full(len(absent), len(words))
    places[~absent] = found
    return places, [*words, _MISSING] if absent.any() else words


def _whole(words: list[str]) -> list[int] | None:
    """Returns the words as numbers, if all that are present are whole numbers from 0."""
    present = [word for word in words if word != _MISSING]
    plain = all(word.isdecimal() and len(word) < 19 and word == str(int(word)) for word in present)
    return [*map(int, present)] if plain else None


def _places(found: Sequence[str], words: Sequence[str]) -> Indices:
    """Returns each one's place among the words, as it is spelt or else nearly so, or −1."""
    exact = {word: place for place, word in enumerate(words)}
    loose = {_loosely(word): place for word, place in exact.items()}
    return np.array([exact.get(each, loose.get(_loosely(each), -1)) for each in found], np.int64)


def _loosely(word: str) -> str:
    word = unicodedata.normalize("NFKC", word).lower().rstrip(".")
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", word)
