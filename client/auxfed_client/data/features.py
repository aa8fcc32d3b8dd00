"""A table's columns as numbers for a model: as they are, one-hot, or as codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from auxfed_client.data.arrays import Array
from auxfed_client.data.categories import Categories
from auxfed_client.data.examples import Encoding
from auxfed_client.data.gathering import Reading
from auxfed_client.data.limits import check_size
from auxfed_client.data.rows import as_array, is_shaped
from auxfed_client.data.table import Table
from auxfed_common.errors import InputError, reading
from auxfed_common.settings.problem import DataSettings
from auxfed_common.settings.reading import TableOptions

_EXACT = 2**24
"""Larger whole numbers round in float32."""


def named(table: Table, key: str, names: Sequence[str]) -> list[str]:
    return [column for name in names for column in table.columns(f"data.args.{key}", name)]


@dataclass(frozen=True)
class Roles:
    """The columns that aren't quantities."""

    categorical: list[str]
    codes: list[str]
    categories: dict[str, list[str]]
    """Those that the user lists, by column."""

    @classmethod
    def of(cls, table: Table, options: TableOptions) -> "Roles":
        given = options.categories
        listed = {c: given[name] for name in given for c in named(table, "categories", [name])}
        categorical = named(table, "categorical", options.categorical)
        codes = named(table, "codes", options.codes)
        roles = cls([*categorical, *(c for c in listed if c not in codes)], codes, listed)
        for name in set(roles.categorical) & set(roles.codes):
            raise InputError(f"data.args.codes: column {name!r} is in data.args.categorical too")
        return roles

    def is_numeric(self, name: str) -> bool:
        return name not in self.categorical and name not in self.codes


def first_cell(table: Table, name: str) -> Any:
    cells = table.cells[name]
    return cells.iloc[int(cells.notna().argmax())]


def numbers(table: Table, name: str) -> Array:
    """Returns a row of numbers for each cell, with NaN where one is missing."""
    absent = table.absent(name)
    if is_shaped(first_cell(table, name)):
        present = _stacked(table.keeping(~absent), name)
        values = np.full((len(absent), *present.shape[1:]), np.nan)
        values[~absent] = present
        return np.where(np.isfinite(values), values, np.nan)
    values = np.where(absent, np.nan, table.parsed(name))
    if (wrong := np.isnan(values) & ~absent).any():
        table.refuse(
            name,
            wrong,
            "isn't a number. Correct it, list the column in data.args.categorical or "
            "data.args.ignore, or set data.args.decimal, missing_values or tokenizer",
        )
    return values[:, None]


def targets(table: Table, names: list[str], private: bool) -> Array:
    """Returns the labels. Several columns make one row of numbers for each example."""
    name, *others = names
    if others:
        for each in names:
            if (wrong := table.parsed(each).isna()).any():
                table.refuse(each, wrong, "isn't a number, as each of several labels must be")
        return np.stack([table.parsed(each) for each in names], 1)
    if not is_shaped(first_cell(table, name)):
        # The first file's spelling of a class decides its place among the others.
        return table.labels(name, across_files=not private)
    if table.cells[name].map(len).nunique() > 1:
        return np.asarray(table.cells[name])
    return _stacked(table, name)


def _stacked(table: Table, name: str) -> Array:
    """Returns a column of lists, as Parquet can hold, as one array."""
    with reading(f"{table.files[0]}: column {name!r}, whose lists must have one shape"):
        return np.stack([as_array(cell) for cell in table.cells[name]])


def encode(
    table: Table,
    chosen: list[str],
    quantities: dict[str, Array],
    roles: Roles,
    shape: Sequence[int] | None,
    settings: DataSettings,
    how: Reading,
) -> tuple[Array, Encoding]:
    """Joins the features. They are integers if all are codes, and a lone list keeps its shape."""
    stored = {n: how.encoding.categories(n) for n in chosen if not roles.is_numeric(n)}
    known = roles.categories | {name: words for name, words in stored.items() if words}
    numbering = Categories(table, known, how.private)
    categories = {n: numbering.numbered(n) for n in chosen if n in roles.categorical}
    _check_categories({n: len(each) for n, (_, each) in categories.items()}, table, settings)
    blocks, encoding = [], Encoding()
    names, codes, unscaled = encoding.features, encoding.codes, encoding.unscaled
    for name in chosen:
        if name in categories:
            places, words = categories[name]
            blocks.append((places[:, None] == np.arange(len(words))).astype("float64"))
            names += [f"{name}={word}" for word in words]
            continue
        if name in roles.codes:
            block, words = _codes(table, name, numbering)
            codes |= {name: words} if words else {}
            unscaled += range(len(names), len(names) + block[0].size)
        else:
            block = quantities[name]
        blocks.append(block)
        names += [name] * block[0].size
    if 0 < len(unscaled) < len(names):
        _check_mixed([b for b in blocks if b.dtype.kind == "i"], shape)
    x = blocks[0] if len(blocks) == 1 else np.hstack([b.reshape(len(b), -1) for b in blocks])
    with reading("data.args.shape"):
        x = x.reshape(len(x), *(shape or x.shape[1:]))
    return x, encoding


def _codes(table: Table, name: str, numbering: Categories) -> tuple[Array, list[str]]:
    if is_shaped(first_cell(table, name)):
        table.check_present(name, "A list can't be filled, so set data.args.missing to drop")
        if (lists := _stacked(table, name)).dtype.kind not in "iu":
            raise InputError(f"data.args.codes: column {name!r} has lists of {lists.dtype}")
        return lists.astype(np.int64), []
    return numbering.codes(name)


def _check_mixed(codes: list[Array], shape: Sequence[int] | None) -> None:
    if shape:
        raise InputError("data.args.shape: it can't go with codes among other features")
    if (largest := max(block.max() for block in codes)) > _EXACT:
        raise InputError(
            f"data.args.codes: among other features a code is a float, and {largest:,} would be "
            "rounded. Number the ids from 0"
        )


def _check_categories(counts: dict[str, int], table: Table, settings: DataSettings) -> None:
    """Refuses categorical columns whose one-hot features, taken together, are too large."""
    if not counts:
        return
    name = max(counts, key=counts.__getitem__)
    rows, total = len(table.cells), sum(counts.values())
    check_size(
        8 * rows * total,
        f"data.args.categorical: column {name!r} of {table.files[0]} has {counts[name]:,} "
        f"categories, so {rows:,} rows × {total:,} one-hot features",
        "List it in data.args.ignore or data.args.codes, or raise data.memory_gb",
        settings.memory_gb,
    )
