"""CSV and Parquet files: a row for each example, a label column, and perhaps a client column."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from auxfed_client.data.arrays import Array, from_arrays
from auxfed_client.data.csv_text import read_cells
from auxfed_client.data.examples import Data
from auxfed_client.data.limits import check_size
from auxfed_common.errors import InputError, reading, suggestion
from auxfed_common.settings.problem import DataSettings

log = logging.getLogger("auxfed")

_LABEL_NAMES = ("label", "target", "class", "y")
_ID_NAME = re.compile(r"(?i)|unnamed: \d+|#|no\.?|index|idx|row|(.*[ _-])?id")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")


def read_csv(
    settings: DataSettings,
    /,
    features: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    shape: Sequence[int] | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header: bool = True,
    encoding: str = "utf-8-sig",
) -> Data:
    table = Table.read(_files(settings), lambda path: read_cells(path, separator, header, encoding))
    table.decimal = decimal or table.decimal_mark()
    return _examples(table, settings, features, ignore, categorical, shape)


def read_parquet(
    settings: DataSettings,
    /,
    features: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    shape: Sequence[int] | None = None,
) -> Data:
    table = Table.read(_files(settings), _parquet_cells)
    return _examples(table, settings, features, ignore, categorical, shape)


def _files(settings: DataSettings) -> list[Path]:
    return [path for path in (settings.path, settings.test_path) if path]


def _parquet_cells(path: Path) -> pd.DataFrame:
    with reading(path):
        cells = pd.read_parquet(path)
    return cells.set_axis(range(1, len(cells) + 1)).rename(columns=str)


@dataclass
class Table:
    """The training file's rows and then the test file's, indexed by (file, row number)."""

    cells: pd.DataFrame
    training_rows: int
    decimal: str = "."

    @classmethod
    def of_file(cls, path: Path) -> "Table":
        """Reads a file that has no options: Parquet if it is named so, or else CSV in UTF-8."""
        if path.suffix.lower() == ".parquet":
            return cls.read([path], _parquet_cells)
        table = cls.read([path], lambda path: read_cells(path, None, True, None))
        table.decimal = table.decimal_mark()
        return table

    @classmethod
    def read(cls, paths: Sequence[Path], read: Callable[[Path], pd.DataFrame]) -> "Table":
        parts = [read(path).rename(columns=lambda name: name.strip().lower()) for path in paths]
        for path, part in zip(paths, parts, strict=True):
            if part.columns.has_duplicates:
                twice = part.columns[part.columns.duplicated()][0]
                raise InputError(f"{path}: two columns are named {twice!r}. Has it a header?")
            if part.empty:
                raise InputError(f"{path}: it has no rows")
            if differing := set(part.columns) ^ set(parts[0].columns):
                raise InputError(f"{path}: only one of the files has a column {min(differing)!r}")
        return cls(pd.concat(parts, keys=list(map(str, paths))), len(parts[0]))

    def column(self, key: str, name: Any) -> str:
        if (found := str(name).strip().lower()) not in self.cells:
            hint = suggestion(str(name), self.cells.columns)
            raise InputError(f"{key}: {self.cells.index[0][0]} has no column {name!r}. {hint}")
        return found

    def refuse(self, name: str, wrong: Any, problem: str) -> NoReturn:
        position = int(np.argmax(wrong))
        (file, row), value = self.cells.index[position], self.cells[name].iloc[position]
        raise InputError(f"{file}: row {row}, column {name!r}: {str(value)!r} {problem}")

    def decimal_mark(self) -> str:
        """Returns a point, or a comma if a number such as 1,5 can be read no other way."""
        sample = self.cells.head(1000).stack()
        commas = sample.str.fullmatch(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))([eE][-+]?\d+)?")
        return "," if commas.any() else "."

    def parsed(self, name: str) -> "pd.Series[float]":
        """Returns the column's numbers, with NaN for any cell that isn't one."""
        cells = self.cells[name]
        if pd.api.types.is_numeric_dtype(cells):
            return cells.astype("float64")
        text = cells.astype(str).str.lower().str.replace("−", "-")
        if self.decimal == ",":  # 1.234 may then be over a thousand, so it is no number
            text = text.str.replace(".", "?").str.replace(",", ".")
        text = text.replace({"true": "1", "false": "0"})
        return text.where(text.str.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")).astype(
            "float64"
        )

    def numbers(self, name: str) -> Array:
        self._check_present(name)
        if isinstance(self.cells[name].iloc[0], np.ndarray):  # Parquet can hold lists
            with reading(f"column {name!r}"):
                return np.stack(self.cells[name].tolist()).astype("float64")
        values = self.parsed(name).to_numpy()
        if not (finite := np.isfinite(values)).all():
            self.refuse(
                name,
                ~finite,
                "isn't a number. Correct it, list the column in data.args.categorical or "
                "data.args.ignore, or set data.args.decimal",
            )
        return np.asarray(values)[:, None]

    def labels(self, name: str) -> Array:
        """Returns the column as numbers if every cell is one, and otherwise as text."""
        self._check_present(name)
        values, text = self.parsed(name), self.cells[name].astype(str)
        if values.notna().all():
            whole = text.str.fullmatch(r"-?\d{1,18}").all()  # long ids would round as floats
            return np.asarray(text.astype("int64") if whole else values)
        if values.notna().mean() > 0.5:
            self.refuse(name, values.isna(), "isn't a number, as most of the column is")
        text = text.str.normalize("NFKC")  # é can be stored in two ways that look alike
        spelling = text.groupby(text.str.lower().str.rstrip(".")).transform("first")
        if (varies := (text != spelling) & (text.str.len() > 1)).any():
            self.refuse(name, varies, f"is also written {spelling[varies].iloc[0]!r}. Use one")
        return np.asarray(text, dtype=str)

    def _check_present(self, name: str) -> None:
        cells = self.cells[name]
        missing = cells.isna()
        if pd.api.types.is_string_dtype(cells):
            missing |= cells.str.lower().isin(_MISSING) & (cells != "NA")  # NA names places too
        if missing.any():
            self.refuse(name, missing, "is a missing value. Fill it in, or remove the row")


def _examples(
    table: Table,
    settings: DataSettings,
    features: Sequence[str] | None,
    ignore: Sequence[str],
    categorical: Sequence[str],
    shape: Sequence[int] | None,
) -> Data:
    def columns(key: str, names: Sequence[str]) -> list[str]:
        return [
            table.column(f"data.args.{key}", n)
            for n in ([names] if isinstance(names, str) else names)
        ]

    label = table.column("data.label", settings.label or _usual_label(table))
    client = settings.client and table.column("data.client", settings.client)
    others, texts = {label, client, *columns("ignore", ignore)}, columns("categorical", categorical)
    chosen = columns("features", features or [])
    chosen = chosen or [n for n in table.cells.columns if n not in others and not _is_id(table, n)]
    if not chosen:
        raise InputError(f"{settings.path}: no column is left to be a feature")
    categories = {name: table.labels(name) for name in chosen if name in texts}
    _check_categories(categories, settings)
    x = np.hstack([_one_hot(categories[n]) if n in texts else table.numbers(n) for n in chosen])
    if shape:
        with reading("data.args.shape"):
            x = x.reshape(len(x), *shape)
    y, cut = table.labels(label), table.training_rows
    test = (x[cut:], y[cut:]) if settings.test_path else (None, None)
    owners = table.labels(client)[:cut] if client else None
    return from_arrays(settings.path, x[:cut], y[:cut], test[0], test[1], owners)


def _usual_label(table: Table) -> str:
    found = [name for name in _LABEL_NAMES if name in table.cells]
    if len(found) != 1:
        raise InputError(
            f"data.label: name the column to predict. {suggestion('', table.cells.columns)} "
            "If the file has no header, set data.args.header: false"
        )
    return found[0]


def _is_id(table: Table, name: str) -> bool:
    """Returns whether the column is an id, and warns if it is.

    As a feature, a row number gives away the label of a sorted file.
    """
    is_id = (
        bool(_ID_NAME.fullmatch(name)) and table.cells[name].iloc[: table.training_rows].is_unique
    )
    if is_id:
        log.warning("Column %r is left out as an id. To use it, list data.args.features.", name)
    return is_id


def _check_categories(columns: dict[str, Array], settings: DataSettings) -> None:
    """Refuses categorical columns whose one-hot features, taken together, are too large."""
    if not columns:
        return
    counts = {name: len(np.unique(values)) for name, values in columns.items()}
    name = max(counts, key=counts.__getitem__)
    rows, total = len(columns[name]), sum(counts.values())
    check_size(
        8 * rows * total,
        f"data.args.categorical: column {name!r} of {settings.path} has {counts[name]:,} "
        f"categories, so {rows:,} rows × {total:,} one-hot features",
        "List it in data.args.ignore, merge its rare categories, or raise data.memory_gb",
        settings.memory_gb,
    )


def _one_hot(values: Array) -> Array:
    return np.asarray(values[:, None] == np.unique(values), dtype="float64")
