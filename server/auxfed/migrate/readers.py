"""How the two releases of format 1 read and divided data, where today's readers differ.

Their runs stored no indices. The data's fingerprint shows whether a run gets what it began with, so
little is checked here.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import psutil

from auxfed.migrate import folders, partition_files
from auxfed_client.data import arrays, labels, libsvm, partition, sources
from auxfed_client.data.datasets import from_datasets
from auxfed_client.data.examples import Data
from auxfed_client.data.files import Files
from auxfed_client.data.gathering import Reading
from auxfed_client.data.partition import Partition
from auxfed_client.data.readers import Readers
from auxfed_client.randomness import Purpose, generator
from auxfed_common.settings.problem import DataSettings, PartitionSettings
from auxfed_common.settings.reading import LeafOptions


@dataclass(frozen=True)
class SecondRelease(Readers):
    """Every file was a client, and a column that couldn't take effect was passed over."""

    name: ClassVar[str | None] = "second release"

    def read(self, settings: DataSettings, seed: int, clients: int | None, how: Reading) -> Data:
        sources.check_paths(settings)
        return _all_owned_or_none(self._read(_literal(settings), seed, clients, how))

    def _read(self, settings: DataSettings, seed: int, clients: int | None, how: Reading) -> Data:
        path, test_path = settings.path or Path(), settings.test_path
        match settings.source:
            case "csv" | "parquet":
                from auxfed.migrate import tables

                return tables.read_second(settings, how)
            case "leaf":
                from auxfed_client.data.leaf import read_leaf

                return read_leaf(folders.leaf_files(path, test_path), settings, how)
            case "npz":
                unnamed = settings.model_copy(update={"label": None, "client": None})
                return arrays.read_npz(folders.files(path, None), unnamed, _exact_name)
            case "libsvm":
                files = Files([path], [test_path] if test_path else [])
                data = libsvm.read_libsvm(files, settings, how.budget, private=False)
                return replace(data, test_owners=None)
            case "image_folder":
                from auxfed_client.data.image_folders import read_images

                reader = partial(read_images, folders.images(path, test_path), how.budget)
                return sources.with_args(reader, settings)
            case "huggingface":  # with a split named, `load_dataset` pools a folder's files
                settings = settings.model_copy(update={"args": {"split": "train"} | settings.args})
        return sources.read(settings, seed, clients, how)

    def from_datasets(self, train: Any, test: Any, settings: DataSettings, how: Reading) -> Data:
        return _all_owned_or_none(from_datasets(train, test, _literal(settings), how))

    def assign(self, data: Data, path: Path) -> Data:
        return partition_files.assign(data, path)


@dataclass(frozen=True)
class FirstRelease(SecondRelease):
    """It also misread some tables and LEAF's names of images, and partitioned in other ways."""

    name: ClassVar[str | None] = "first release"

    def budget(self, settings: DataSettings) -> float:
        return (settings.memory_gb or psutil.virtual_memory().total / 8e9) * 1e9

    def _read(self, settings: DataSettings, seed: int, clients: int | None, how: Reading) -> Data:
        if settings.source in ("csv", "parquet"):
            from auxfed.migrate import tables

            return tables.read_first(settings, how)
        if settings.source == "leaf" and (data := _leaf_names_as_text(settings)):
            return data
        return super()._read(settings, seed, clients, how)

    def split(self, settings: PartitionSettings, data: Data) -> Partition:
        def strata() -> partition.Indices:
            by_mean = data.classes is None and data.train.form.labelled
            return (
                labels.strata_by_mean(data.train.all_targets()) if by_mean else labels.strata(data)
            )[0]

        if (settings.kind, settings.over) != ("dirichlet", "classes"):
            return partition.split(settings, len(data.train), strata)
        assert settings.clients is not None and settings.seed is not None
        groups, rng = strata(), generator(settings.seed, Purpose.PARTITION)
        counts, clients = np.bincount(groups), settings.clients
        prior = settings.concentration * (counts / counts.sum() * np.count_nonzero(counts))
        owners = partition.fill_in_turn(groups, clients, lambda *_: rng.dirichlet(prior), rng)
        owners = partition.top_up(owners, clients, settings.min_examples, rng)
        return Partition.of_owners(owners, clients)

    def check_single_label(self, data: Data) -> None:
        """Lets targets with several labels pass for probabilities."""


READERS = {readers.name: readers for readers in (FirstRelease, SecondRelease)}


def _exact_name(names: list[str], array: str, split: str) -> str | None:
    """Finds only x_test and y_test among an npz file's held-out arrays."""
    known = split == "test" and array != "client" and f"{array}_test" in names
    return f"{array}_test" if known else None


def _literal(settings: DataSettings) -> DataSettings:
    return settings.model_copy(update={"layout": "clients"})


def _all_owned_or_none(data: Data) -> Data:
    owners = data.test_owners
    return replace(data, test_owners=None) if owners is not None and owners.min() < 0 else data


def _leaf_names_as_text(settings: DataSettings) -> Data | None:
    """Reads the names of images as characters, if that is what the examples are."""
    from auxfed_client.data import images, leaf

    assert settings.path is not None
    files = folders.leaf_files(settings.path, settings.test_path)
    parts = [leaf.examples_in(file) for file in files.train + files.test]
    x, y, users = ([item for part in parts for item in part[side]] for side in range(3))
    if not all(isinstance(name, str) and images.is_image_name(name) for name in x):
        return None
    cut = sum(len(part[0]) for part in parts[: len(files.train)])
    options = LeafOptions.of(settings.args)
    return leaf.with_users(leaf.as_characters(settings.path, x, y, cut, options, False), users)
