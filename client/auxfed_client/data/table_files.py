"""CSV and Parquet files, and folders of them, as one table.

A CSV file may use commas, semicolons, tabs, bars or spaces between cells. It may have decimal
commas, any line ends, a byte-order mark, empty rows, a title above the header, a name twice in the
header, and R's row names. What is ambiguous is an error that names the row and the column:

- `4,000`, or `1.250` where nothing such as `0.5` shows what the point is, in a file with semicolons
  or beside whole numbers. Set `data.args.decimal`, and the other mark then groups thousands.
- `Cat` and `cat`, or `>50K` and `>50K.`, in one file, which has to be corrected. If each of several
  files keeps to one spelling, the spellings are merged with a warning.

Parquet may hold images, lists that are nested or of unequal length, and a label or a client as its
pandas index. A folder that Spark, Dask or pyarrow wrote, with names such as `part-0` or
`column=value`, is one table, apart from any pieces that are named as held out.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from auxfed_client.data.csv_text import read_cells
from auxfed_client.data.files import Files, is_in_pieces
from auxfed_client.data.table import Table
from auxfed_common.errors import InputError, reading
from auxfed_common.settings.problem import DataSettings
from auxfed_common.settings.reading import CsvOptions

_DECIMAL_COMMA = r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))([eE][-+]?\d+)?"
"""A number such as 1,5, which can be read no other way."""


def read_file(path: Path) -> Table:
    """Reads a file that has no options: Parquet if it is named so, or else CSV in UTF-8."""
    files = Files([path], [])
    return of_parquet(files) if path.suffix.lower() == ".parquet" else of_csv(files, None)


def read_csv(settings: DataSettings, options: CsvOptions, private: bool) -> Table:
    return of_csv(Files.of(settings), options, private)


def read_parquet(settings: DataSettings) -> Table:
    """Reads the files. A folder that Spark, Dask or pyarrow wrote in pieces is one table."""
    return of_parquet(Files.of(settings, whole=partial(is_in_pieces, layout=settings.layout)))


def joined(files: Files, parts: list[pd.DataFrame]) -> Table:
    tests = (f"{file}, as the test set" if file in files.train else file for file in files.test)
    origins = [*files.train, *tests]
    table = Table.of(dict(zip(origins, parts, strict=True)), len(files.train))
    table = replace(table, validation=frozenset(map(str, files.validation_files)))
    if files.names is None:
        return table
    return table.owned_by(files.row_owners([*map(len, parts)]), files.names)


def of_parquet(files: Files) -> Table:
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
    parts = [
        (p.reset_index(indexed) if indexed else p).set_axis(range(1, len(p) + 1)) for p in parts
    ]
    unlisted = frozenset(str(name).strip().lower() for name in indexed)
    return replace(joined(files, parts), unlisted=unlisted)


def of_csv(files: Files, given: CsvOptions | None, private: bool = False) -> Table:
    options, paths = given or CsvOptions(), files.train + files.test
    how = options.separator, given.encoding if given else None, not options.header
    read = [read_cells(path, *how) for path in paths]
    if private and not options.header:
        _check_none_empty(paths[0], [cells for cells, _ in read], options)
    return of_cells(files, read, options)


def _check_none_empty(path: Path, parts: list[pd.DataFrame], options: CsvOptions) -> None:
    """Refuses an empty column, in which one value would renumber the others or add a feature."""
    used = {column for part in parts for column in part.columns[(part != "").any()]}
    width = max(part.shape[1] for part in parts) if options.missing == "fill" else max(used)
    if empty := set(range(width)) - used:
        raise InputError(
            f"{path}: column {min(empty) + 1} is empty, and under privacy no row may decide which "
            "columns there are. Remove it, or add a header"
        )


def of_cells(files: Files, read: list[tuple[pd.DataFrame, str]], options: CsvOptions) -> Table:
    """Names and joins the columns of text files, each given as its cells and their separator."""
    paths, (parts, separators) = files.train + files.test, zip(*read, strict=True)
    used = [part.columns[(part != "").any()] for part in parts]
    if options.header:
        named = [part[columns] for part, columns in zip(parts, used, strict=True)]
        tables = [part.iloc[1:].set_axis([*part.iloc[0]], axis=1) for part in named]
    else:  # a column that is empty in only some files keeps its place
        used = [sorted({c for each in used for c in each})] * len(used)
        for path, part in zip(paths, parts, strict=True):
            if part.shape[1] <= used[0][-1]:
                raise InputError(f"{path}: it has {part.shape[1]} columns, and another file more")
        tables = [
            part[columns].set_axis(range(1, len(columns) + 1), axis=1)
            for part, columns in zip(parts, used, strict=True)
        ]
    table = joined(files, tables)
    by_file = dict(zip(table.files.unique(), separators, strict=True))
    if options.decimal:
        commas = frozenset(by_file if options.decimal == "," else ())
    else:  # files that share a separator are taken to share the mark
        marked = {s for s, part in zip(separators, tables, strict=True) if has_commas(part)}
        commas = frozenset(file for file, separator in by_file.items() if separator in marked)
    return replace(table, separators=by_file, commas=commas, marks_given=bool(options.decimal))


def has_commas(cells: pd.DataFrame) -> bool:
    sample = pd.Series(cells.head(1000).to_numpy().ravel(), dtype=str)
    return bool(sample.str.fullmatch(_DECIMAL_COMMA).any())
