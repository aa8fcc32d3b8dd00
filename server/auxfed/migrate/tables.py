"""CSV and Parquet tables, as format 1's releases read them."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from auxfed.migrate import folders
from auxfed_client.data import features, rows, table_files, tables
from auxfed_client.data.csv_text import read_cells
from auxfed_client.data.examples import Data, Encoding
from auxfed_client.data.files import PIECE, Files
from auxfed_client.data.gathering import Reading
from auxfed_client.data.partition import Indices
from auxfed_client.data.table import Table
from auxfed_common.errors import reading
from auxfed_common.settings.problem import DataSettings
from auxfed_common.settings.reading import CsvOptions

_ID_NAME = re.compile(r"(?i)|unnamed: \d+|#|no\.?|index|idx|row|(.*[ _-])?id")


class _FirstTable(Table):
    """It merged ids that are equal as numbers, and took NA for a word and 1.250 for a decimal."""

    def doubtful(self, cells: "pd.Series[Any]", lower_case: "pd.Series[str]") -> "pd.Series[bool]":
        return pd.Series(False, cells.index)

    def check_points(self, *_: Any) -> None:
        pass

    def ids(self, name: str, across_files: bool = False) -> tuple[Indices, list[str]]:
        values, places = np.unique(self.labels(name), return_inverse=True)
        return places, values.astype(str).tolist()


def read_second(settings: DataSettings, how: Reading) -> Data:
    assert settings.path is not None
    options = CsvOptions.of(settings.args)
    if settings.source == "csv":
        table = _csv(settings, options, headless=not options.header)
    elif any(PIECE.fullmatch(file.name) for file in settings.path.glob("*")):
        table = table_files.of_parquet(_whole(settings))
    else:
        table = table_files.of_parquet(folders.files(settings.path, settings.test_path))
    return _examples(table, settings, options, how)


def read_first(settings: DataSettings, how: Reading) -> Data:
    options = CsvOptions.of(settings.args)
    if settings.source == "csv":
        table = _csv(settings, options, headless=False)
        if not options.decimal:  # all the files had one mark
            table = replace(table, commas=frozenset(table.separators if table.commas else ()))
    else:
        files = _whole(settings)
        with reading(settings.path):  # an index was no column
            parts = [pd.read_parquet(path) for path in files.train + files.test]
        table = table_files.joined(
            files, [part.set_axis(range(1, len(part) + 1)) for part in parts]
        )
    data = _examples(_FirstTable(**vars(table)), settings, options, how)
    return replace(data, test_owners=None) if settings.client else data


def _whole(settings: DataSettings) -> Files:
    assert settings.path is not None
    return Files([settings.path], [settings.test_path] if settings.test_path else [])


def _csv(settings: DataSettings, options: CsvOptions, headless: bool) -> Table:
    assert settings.path is not None
    files = folders.files(settings.path, settings.test_path)
    how = (options.separator, options.encoding)
    read = [read_cells(path, *how, headless, row_names=False) for path in files.train + files.test]
    return table_files.of_cells(files, read, options)


def _examples(table: Table, settings: DataSettings, options: CsvOptions, how: Reading) -> Data:
    """Chooses the features, unless the run has stored them."""
    if how.encoding.features:
        return tables.from_table(table, settings, options, how)
    unused = {
        *tables.label_columns(table, settings),
        *features.named(table, "ignore", options.ignore),
    }
    unused |= {table.column("data.client", settings.client)} if settings.client else set()
    codes = features.named(table, "codes", options.codes)
    chosen = features.named(table, "features", options.features) or [
        name
        for name in table.cells.columns
        if name not in unused
        and not rows.is_stored_index(name)
        and (name in codes or not (name in table.unlisted or _is_id(table, name)))
    ]
    return tables.from_table(table, settings, options, replace(how, encoding=Encoding(chosen)))


def _is_id(table: Table, name: str) -> bool:
    if not _ID_NAME.fullmatch(name) or rows.is_shaped(features.first_cell(table, name)):
        return False
    by_file = table.cells[name].iloc[: table.training_rows].groupby(level=0)
    return all(cells.is_unique for _, cells in by_file)
