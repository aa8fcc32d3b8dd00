"""A table's cells, from one file or several, and what a column holds: numbers, labels or ids."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from auxfed_client.data.arrays import Array
from auxfed_client.data.partition import Indices
from auxfed_common.errors import InputError, suggestion

log = logging.getLogger("auxfed")

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
_INFINITE = [sign + word for sign in ("", "+", "-") for word in ("inf", "infinity", "∞")]
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
_THOUSANDS = r"[-+−]?[1-9]\d{0,2}(\.\d{3})+"
_SHOWN = 60


@dataclass(frozen=True)
class Table:
    """The training files' rows and then the test files', indexed by (file, row number)."""

    cells: pd.DataFrame
    training_rows: int
    separators: Mapping[str, str] = field(default_factory=dict)
    """Of the files that are text."""
    commas: frozenset[str] = frozenset()
    """The files whose decimal mark is a comma."""
    marks_given: bool = False
    """Whether the user named the decimal mark, so that the other mark groups thousands."""
    missing_values: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The user's own marks, by column."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The columns' names as the first file writes them. Elsewhere they are in lower case."""
    validation: frozenset[str] = frozenset()
    """The files, among the last, that are for validation."""
    repeated: Mapping[str, list[str]] = field(default_factory=dict)
    """The columns that share a name, by that name."""
    unlisted: frozenset[str] = frozenset()
    """The columns that pandas stored as an index, which are features only if they are named."""
    owners: Indices | None = None
    """Each row's client, where the files are the clients."""
    names: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, parts: Mapping[Any, pd.DataFrame], training: int) -> "Table":
        """Joins tables by their origins. The first so many are for training."""
        repeated: dict[str, list[str]] = {}
        renamed = []
        for origin, part in parts.items():
            if not len(part):
                raise InputError(f"{origin}: it has no rows")
            names, copies = _distinct(origin, [str(name).strip().lower() for name in part])
            renamed.append(part.set_axis(names, axis=1))
            repeated |= copies
            if differing := set(names) ^ set(renamed[0].columns):
                first = Path(str(next(iter(parts)))).name
                raise InputError(
                    f"{origin}: only one of it and {first} has a column {min(differing)!r}"
                )
        cells = pd.concat(renamed, keys=[*map(str, parts)])
        written = (str(name).strip() for name in next(iter(parts.values())))
        spellings = dict(zip(renamed[0].columns, written, strict=True))
        rows = sum(map(len, renamed[:training]))
        return cls(cells, rows, repeated=repeated, spellings=spellings)

    @property
    def files(self) -> pd.Index:
        """Each row's file."""
        return self.cells.index.get_level_values(0)

    def owned_by(self, owners: Indices, names: list[str]) -> "Table":
        return replace(self, owners=owners, names=names)

    def keeping(self, kept: Array) -> "Table":
        owners = None if self.owners is None else self.owners[kept]
        training = int(kept[: self.training_rows].sum())
        return replace(self, cells=self.cells[kept], training_rows=training, owners=owners)

    def columns(self, key: str, name: Any) -> list[str]:
        """Returns the columns that a setting names, in any case."""
        if (found := str(name).strip().lower()) not in self.cells:
            hint = suggestion(str(name), self.cells.columns)
            raise InputError(f"{key}: {self.files[0]} has no column {name!r}. {hint}")
        return self.repeated.get(found, [found])

    def column(self, key: str, name: Any) -> str:
        found, *others = self.columns(key, name)
        if others:
            raise InputError(f"{key}: {self.files[0]} has two columns named {found!r}")
        return found

    def refuse(self, name: str, wrong: Any, problem: str) -> NoReturn:
        position = int(np.argmax(wrong))
        (file, row), text = self.cells.index[position], str(self.cells[name].iloc[position])
        text = text if len(text) <= _SHOWN else f"{text[:_SHOWN]}…"
        raise InputError(f"{file}: row {row}, column {name!r}: {text!r} {problem}")

    def absent(self, name: str) -> Array:
        """Returns which cells are missing values. Among words, NA and inf may be names."""
        cells, own = self.cells[name], self.missing_values.get(name, ())
        missing = cells.isna()
        if pd.api.types.is_float_dtype(cells):
            missing |= cells.abs() == np.inf
        elif pd.api.types.infer_dtype(cells) in ("string", "categorical"):
            text = cells.astype(str).str.lower()
            missing |= text.isin([*_MISSING, *map(str.lower, own)]) & (cells != "NA")
            if (doubtful := self.doubtful(cells, text)).any():
                others = self.parsed(name)[~missing & ~doubtful]
                missing |= doubtful & ("NA" in own or not others.isna().mean() >= 0.5)
        if numbers := [*pd.to_numeric(pd.Series(own), errors="coerce").dropna()]:
            missing |= self.parsed(name).isin(numbers)
        return np.asarray(missing, bool)

    def doubtful(self, cells: "pd.Series[Any]", lower_case: "pd.Series[str]") -> "pd.Series[bool]":
        """Returns the cells that are missing values among numbers, and names among words."""
        return (cells == "NA") | lower_case.isin(_INFINITE)

    def check_present(self, name: str, advice: str) -> None:
        if (missing := self.absent(name)).any():
            self.refuse(name, missing, f"is a missing value. {advice}")

    def parsed(self, name: str) -> "pd.Series[float]":
        """Returns the column's finite numbers, with NaN for any cell that isn't one."""
        values = self._parsed(self.cells[name])
        return values.where(np.isfinite(values))

    def _parsed(self, cells: "pd.Series[Any]") -> "pd.Series[float]":
        if pd.api.types.is_numeric_dtype(cells):
            return cells.astype("float64")
        text = cells.astype(str)
        if not self.commas:
            with suppress(ValueError):  # pyarrow reads the usual column ten times as fast
                return text.astype("string[pyarrow]").astype("float64[pyarrow]").astype("float64")
        text = text.str.lower().str.replace("−", "-")
        if self.commas:
            swapped = text.str.replace(".", "_").str.replace(",", ".").str.replace("_", ",")
            text = swapped.where(self.files.isin(self.commas) & ~text.str.contains("_"), text)
        if self.marks_given:
            grouped = text.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
            text = text.mask(grouped, text.str.replace(",", ""))
        text = text.replace({"true": "1", "false": "0"})
        return text.where(text.str.fullmatch(_NUMBER)).astype("float64")

    def check_points(self, names: Sequence[str], advice: str) -> None:
        """Refuses 1.250 where nothing in its file shows whether it is over a thousand.

        With semicolons, any such number is in doubt. With tabs or spaces it is only beside whole
        numbers, since a program would have written 850.000, or else 1.25.
        """
        files = {f: s for f, s in self.separators.items() if s != "," and f not in self.commas}
        if self.marks_given or not files:
            return

        def in_its_file(found: Any) -> Any:
            return found.groupby(level=0).transform("any")

        cells = self.cells.loc[self.files.isin(files), [*dict.fromkeys(names)]]
        grouped = cells.apply(lambda column: column.str.fullmatch(_THOUSANDS))
        if not grouped.any(axis=None):
            return
        pointed = cells.apply(lambda column: column.str.fullmatch(r"[-+−]?\d*\.\d+([eE].*)?"))
        shown = in_its_file(pointed & ~grouped)
        semicolons = cells.index.get_level_values(0).map(files) == ";"
        for name, text in cells.items():
            mixed = text.str.endswith("0") & in_its_file(text.str.fullmatch(r"[-+−]?\d+"))
            wrong = grouped[name] & ((mixed & ~shown[name]) | (semicolons & ~shown.any(axis=1)))
            if wrong.any():
                problem = f"may have a decimal point, or thousands. {advice}"
                replace(self, cells=cells).refuse(name, wrong, problem)

    def labels(self, name: str, across_files: bool = True) -> Array:
        """Returns the column as numbers if every cell is one, and otherwise as text."""
        values, text = self.parsed(name), self.cells[name].astype(str)
        if values.notna().all():
            whole = text.str.fullmatch(r"-?\d{1,18}").all()  # long ids would round as floats
            return np.asarray(text.astype("int64") if whole else values)
        if values.notna().mean() > 0.5:
            self.refuse(name, values.isna(), "isn't a number, as most of the column is")
        return np.asarray(self._spelt_alike(name, text, across_files), dtype=str)

    def ids(self, name: str, across_files: bool = False) -> tuple[Indices, list[str]]:
        """Numbers the distinct cells: by value if all are numbers, and otherwise alphabetically."""
        text, values = self.cells[name].astype(str), self.parsed(name)
        text = text.mask(text.str.lower().isin(("true", "false")), text.str.capitalize())
        # 3 and 3.0 are one id, as different programs write it, unless a file has both.
        short = text.str.replace(r"^(-?\d+)[.,]00?$", r"\1", regex=True)
        if text.groupby([short.to_numpy(), self.files]).nunique().max() == 1:
            text = short
        if values.isna().any():
            text, values = self._spelt_alike(name, text, across_files), values * np.nan
        elif text.str.fullmatch(r"-?\d{1,18}").all():
            values = text.astype("int64")
        pairs = pd.DataFrame({"value": values.to_numpy(), "text": text.to_numpy()})
        pairs = pairs.drop_duplicates("text").sort_values(["value", "text"])
        if len(equal := pairs[pairs["value"].notna() & pairs.duplicated("value", keep=False)]):
            log.warning("Column %r has %r and %r, which are kept apart.", name, *equal["text"][:2])
        return np.asarray(pd.Index(pairs["text"]).get_indexer(text), np.int64), [*pairs["text"]]

    def _spelt_alike(self, name: str, text: "pd.Series[str]", across_files: bool) -> Any:
        """Refuses a word that is written in two ways, unless each file keeps to its own."""
        text = text.str.normalize("NFKC")  # é can be stored in two ways that look alike
        word = text.str.lower().str.rstrip(".").where(text.str.len() > 1, text).to_numpy()
        first = text.groupby(word).transform("first")
        own = text.groupby([word, self.files]).transform("first") if across_files else first
        if (varies := text != own).any():
            self.refuse(name, varies, f"is also written {own[varies].iloc[0]!r}. Use one")
        if (varies := text != first).any():
            was, now = text[varies].iloc[0], first[varies].iloc[0]
            log.warning(
                "%s: column %r has %r, which is read as %r.", self.files[varies][0], name, was, now
            )
        return first


def _distinct(origin: object, names: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Gives a name that comes again its position. Returns the names, and those that were one."""
    copies: dict[str, list[str]] = {}
    distinct = []
    for position, name in enumerate(names, 1):
        distinct.append(f"{name} (column {position})" if name in copies else name)
        copies.setdefault(name, []).append(distinct[-1])
    repeated = {name: each for name, each in copies.items() if len(each) > 1}
    for name in (name for name in repeated if not np.isnan(pd.to_numeric(name or "x", "coerce"))):
        raise InputError(f"{origin}: two columns are named {name!r}. Has it a header?")
    return distinct, repeated
