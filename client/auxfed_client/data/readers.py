"""The steps from the `data` settings to examples and their clients, as one object."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from auxfed_client.data import index_files, labels, layout, partition, sources
from auxfed_client.data.datasets import from_datasets
from auxfed_client.data.examples import Data
from auxfed_client.data.gathering import Reading
from auxfed_client.data.partition import Partition
from auxfed_common.errors import InputError
from auxfed_common.settings.base import is_reference
from auxfed_common.settings.problem import (
    SOURCES,
    SOURCES_WITH_COLUMNS,
    DataSettings,
    PartitionSettings,
)

_HELD_OUT = re.compile("test|val|h[oe]ld", re.IGNORECASE)


@dataclass(frozen=True)
class Readers:
    """Reads and divides data. A stored run may bring a subclass that does so as it first did."""

    name: ClassVar[str | None] = None
    """What a run's folder calls the subclass."""
    guarded: bool = True
    """Whether privacy keeps the training examples from deciding how others are read."""

    def budget(self, settings: DataSettings) -> float:
        return sources.memory_budget(settings)

    def read(self, settings: DataSettings, seed: int, clients: int | None, how: Reading) -> Data:
        """Reads the source that the settings name. `clients` is how many a generator makes."""
        source = settings.source
        if not (is_reference(source) or source in SOURCES_WITH_COLUMNS):
            for key in (key for key in ("label", "client") if getattr(settings, key)):
                raise InputError(
                    f"data.{key}: data.source {source} has no columns to choose from. Remove it"
                )
        if settings.layout and source in SOURCES:
            raise InputError(
                f"data.layout: data.source {source} has a layout of its own. Remove it"
            )
        data = sources.read(settings, seed, clients, how)
        if is_reference(source):
            _check_named(settings, data)
        elif data.has_columns:
            _check_categories(settings, data)
        _check_clients(settings, data)
        return data

    def from_datasets(self, train: Any, test: Any, settings: DataSettings, how: Reading) -> Data:
        """Reads a script's datasets. The columns of a source that they replace may go unused."""
        data = from_datasets(train, test, settings, how)
        if settings.source not in SOURCES_WITH_COLUMNS:
            _check_named(settings, data)
        if data.has_columns and not is_reference(settings.source):
            _check_categories(settings, data)
        _check_clients(settings, data)
        return data

    def assign(self, data: Data, path: Path) -> Data:
        return index_files.assign(data, path)

    def split(self, settings: PartitionSettings, data: Data) -> Partition:
        return partition.split(settings, len(data.train), lambda: labels.strata(data)[0])

    def check_single_label(self, data: Data) -> None:
        labels.check_single_label(data)


def _check_categories(settings: DataSettings, data: Data) -> None:
    """Refuses the keys for categories where the rows didn't become a block of features."""
    for key in ("categorical", "codes", "categories"):
        if settings.args.get(key) and not data.encoding.features:
            raise InputError(
                f"data.args.{key}: it is for a table of single values, and this data has images, "
                "text or sequences. Remove it, and list the model's inputs in data.args.features"
            )


def _check_clients(settings: DataSettings, data: Data) -> None:
    """Refuses a column of clients with `test`, or with `north_test` beside `north`."""
    if settings.layout == "clients" or not (settings.client or settings.source == "npz"):
        return
    names = [name for name in data.names or () if not name.isdecimal()]
    words = [name for name in names if _HELD_OUT.search(name)]
    paired = layout.paired(names) if words else {}
    for name in words:
        whole = layout.only_split(name) and name.lower() != "val"  # which may be a person
        if whole or (name in paired and paired[name].split != "train"):
            raise InputError(
                f"data.client: {name!r} may mark rows that are held out, or be a client of that "
                "name. Give held-out rows as a test set, under their clients' names. To train on "
                "it, set data.layout: clients"
            )


def _check_named(settings: DataSettings, data: Data) -> None:
    """Refuses a column that is named for datasets that have none."""
    if data.has_columns:
        return
    if settings.client:
        raise InputError(
            "data.client: only a table or a Hugging Face dataset has a column of clients. Give a "
            "list or a mapping of datasets, with one for each client, and remove it"
        )
    if settings.label and data.train.form.target_key is None:
        raise InputError(
            f"data.label: the examples are (input, target) pairs, with no {settings.label!r} to "
            "choose. Remove it, or make each example a mapping"
        )
