"""CSV and Parquet files, and folders of them, as one table."""

import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from auxfed_client.data.csv_text import read_cells
from auxfed_client.data.files import Files
from auxfed_client.data.table import Table
from auxfed_common.errors import InputError, reading
from auxfed_common.settings.problem import DataSettings
from auxfed_common.settings.reading import CsvOptions

_PIECE = re.compile(r"[^.]+=.*|_SUCCESS|(part[-.]\d+|.*-\d+-of-\d+|[0-9a-f]{32}-\d+).*")
_DECIMAL_COMMA = r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))([eE][-+]?\d+)?"
"""A number such as 1,5, which can be read no other way."""


def read_file(path: Path) -> Table:
    """Reads a file that has no options: Parquet if it is named so, or else CSV in UTF-8."""
    files = Files([path], [])
    return _parquet(files) if path.suffix.lower() == ".parquet" else _csv(files, None, False)


def read_csv(settings: DataSettings, options: CsvOptions) -> Table:
    assert settings.path is not None
    return _csv(Files.at(settings.path, settings.test_path), options, settings.uncorrected)


def read_parquet(settings: DataSettings) -> Table:
    """Reads the files. A folder that Spark, Dask or pyarrow wrote in pieces is one table."""
    path, test_path = settings.path, settings.test_path
    assert path is not None
    if settings.uncorrected or any(_PIECE.fullmatch(file.name) for file in path.glob("*")):
        return _parquet(Files([path], [test_path] if test_path else []), settings.uncorrected)
    return _parquet(Files.at(path, test_path))


def _joined(files: Files, parts: list[pd.DataFrame]) -> Table:
    tests = (f"{file}, as the test set" if file in files.train else file for file in files.test)
    origins = [*files.train, *tests]
    table = Table.of(dict(zip(origins, parts, strict=True)), len(files.train))
    if files.names is None:
        return table
    return table.owned_by(files.row_owners([*map(len, parts)]), files.names)


def _parquet(files: Files, uncorrected: bool = False) -> Table:
    from pyarrow import parquet

    parts = []
    for path in files.train + files.test:
        with reading(path):  # as floats, long ids beside a null would merge
            parts.append(parquet.read_pandas(path).to_pandas(integer_object_nulls=True))
    indexed = [
        n
        for n in parts[0].index.names
        if n and all(n in p.index.names and n not in p for p in parts)
    ]
    indexed = [] if uncorrected else indexed
    parts = [
        (p.reset_index(indexed) if indexed else p).set_axis(range(1, len(p) + 1)) for p in parts
    ]
    unlisted = frozenset(str(name).strip().lower() for name in indexed)
    return replace(_joined(files, parts), unlisted=unlisted)


def _csv(files: Files, given: CsvOptions | None, uncorrected: bool) -> Table:
    options, paths = given or CsvOptions(), files.train + files.test
    how = options.separator, given.encoding if given else None, not (options.header or uncorrected)
    parts, separators = zip(*(read_cells(path, *how) for path in paths), strict=True)
    used = [part.columns[(part != "").any()] for part in parts]
    if options.header:
        named = [part[columns] for part, columns in zip(parts, used, strict=True)]
        tables = [part.iloc[1:].set_axis([*part.iloc[0]], axis=1) for part in named]
    else:  # a column that is empty in only some files keeps its place
        used = used if uncorrected else [sorted({c for each in used for c in each})] * len(used)
        for path, part in zip(paths, parts, strict=True):
            if not uncorrected and part.shape[1] <= used[0][-1]:
                raise InputError(f"{path}: it has {part.shape[1]} columns, and another file more")
        tables = [
            part[columns].set_axis(range(1, len(columns) + 1), axis=1)
            for part, columns in zip(parts, used, strict=True)
        ]
    table = _joined(files, tables)
    by_file = dict(zip(table.files.unique(), separators, strict=True))
    if options.decimal:
        commas = frozenset(by_file if options.decimal == "," else ())
    elif uncorrected:
        commas = frozenset(by_file if _has_commas(table.cells) else ())
    else:  # files that share a separator are taken to share the mark
        marked = {s for s, part in zip(separators, tables, strict=True) if _has_commas(part)}
        commas = frozenset(file for file, separator in by_file.items() if separator in marked)
    return replace(table, separators=by_file, commas=commas, marks_given=bool(options.decimal))


def _has_commas(cells: pd.DataFrame) -> bool:
    sample = pd.Series(cells.head(1000).to_numpy().ravel(), dtype=str)
    return bool(sample.str.fullmatch(_DECIMAL_COMMA).any())
