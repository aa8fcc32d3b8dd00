"""From the `data` settings to examples, with the test and validation examples held out."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import psutil

from auxfed_client.data import arrays, public, research, synthetic
from auxfed_client.data.datasets import Reading, from_datasets
from auxfed_client.data.examples import Data, Examples
from auxfed_client.data.limits import check_listable
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.randomness import Purpose, derive, generator, seed_globals
from auxfed_common.errors import InputError
from auxfed_common.settings.base import is_reference
from auxfed_common.settings.problem import DataSettings
from auxfed_common.usercode import Reference, check_arguments


def memory_budget(settings: DataSettings) -> float:
    """Returns how many bytes of inputs to keep in memory. Larger datasets are read as needed."""
    return settings.memory_gb * 1e9 if settings.memory_gb else psutil.virtual_memory().total / 8


def read(
    settings: DataSettings, seed: int, clients: int | None = None, reading: Reading | None = None
) -> Data:
    """Reads the source that the settings name.

    `clients` is how many a generator should make, and `reading` is for the user's datasets.
    """
    for key, path in {"data.path": settings.path, "data.test_path": settings.test_path}.items():
        if path and not path.exists():
            raise InputError(f"{key}: {path} doesn't exist")
    if is_reference(settings.source):
        return _read_own(settings, seed, reading or Reading(memory_budget(settings)))
    reader = _reader(settings, seed, clients)
    check_arguments("data", reader, settings.args)
    return reader(**settings.args)


def _reader(settings: DataSettings, seed: int, clients: int | None) -> Callable[..., Data]:
    source, path = settings.source, settings.path
    match source:
        case "digits":
            return public.read_digits
        case "synthetic":
            return partial(synthetic.generate, seed, clients)
        case "mnist" | "fashion_mnist" | "emnist":
            return partial(public.read_mnist, source, path)
        case "cifar10" | "cifar100":
            return partial(public.read_cifar, source, path)
    assert path is not None
    match source:
        case "npz":
            return partial(arrays.read_npz, path)
        case "leaf":
            return partial(research.read_leaf, path, settings.test_path)
        case "libsvm":
            return partial(research.read_libsvm, settings, memory_budget(settings))
        case "image_folder":
            from auxfed_client.data.images import read_image_folder

            return partial(read_image_folder, path, settings.test_path, memory_budget(settings))
    from auxfed_client.data import tables

    return partial(tables.read_csv if source == "csv" else tables.read_parquet, settings)


def _read_own(settings: DataSettings, seed: int, reading: Reading) -> Data:
    seed_globals(derive(seed, Purpose.DATA))
    args = {**({"path": settings.path} if settings.path else {}), **settings.args}
    returned = Reference("data.source", settings.source, args)()
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise InputError(
            f"data.source: {settings.source} must return (train, test), where test may be None"
        )
    return from_datasets(returned[0], returned[1], reading)


def hold_out(data: Data, settings: DataSettings, server: int, seed: int) -> Data:
    """Takes the test examples, if the source has none, then the validation and server examples."""
    if data.test is None and settings.test_fraction:
        data, test, owners = _without(data, settings.test_fraction * len(data.train), seed, 0)
        data = replace(data, test=test, test_owners=owners)
    if fraction := settings.validation_fraction:
        data, validation, owners = _without(data, fraction * len(data.train), seed, 1)
        data = replace(data, validation=validation, validation_owners=owners)
    if server:
        data, held, _ = _without(data, server, seed, 2)
        if len(held) < server:
            raise InputError(f"target.examples: the clients can spare only {len(held):,}")
        data = replace(data, server=held)
    return data


def _without(
    data: Data, count: float, seed: int, turn: int
) -> tuple[Data, Examples, Indices | None]:
    """Returns the data less some random examples, those, and their owners.

    Every client keeps one.
    """
    key = ("data.test_fraction", "data.validation_fraction", "target.examples")[turn]
    check_listable(key, len(data.train), "Hold none out, or use fewer examples")
    order = generator(seed, Purpose.SPLIT, turn).permutation(len(data.train))
    owners = np.zeros_like(order) if data.clients is None else data.clients.owners()
    spare = np.delete(order, np.unique(owners[order], return_index=True)[1])
    held = np.sort(spare[: max(1, round(count))])
    if len(held) == 0:
        raise InputError("data: there are too few examples to hold any out")
    kept = np.setdiff1d(order, held)
    clients = data.clients and Partition.of_owners(owners[kept], len(data.clients))
    rest = replace(data, train=data.train.select(kept), clients=clients)
    return rest, data.train.select(held), owners[held] if clients else None


def hold_out_of_each(
    data: Data, partition: Partition, test: float, validation: float, least: int, seed: int
) -> tuple[Data, Partition]:
    """Takes a fraction of each client for its own test set, then one of the rest for validation.

    A client gives at least one example to each, but keeps `least`.
    """
    tests = "test" if data.test is None else "client_test"
    for turn, (split, fraction) in enumerate({tests: test, "validation": validation}.items(), 3):
        if not fraction:
            continue
        key = "data.validation_fraction" if split == "validation" else "partition.test_fraction"
        check_listable(key, len(data.train), "Hold none out, or use fewer examples")
        owners, sizes = partition.owners(), partition.sizes
        counts = np.minimum(np.rint(fraction * sizes).clip(min=1), sizes - least)
        order = generator(seed, Purpose.SPLIT, turn).permutation(len(owners))
        order = order[owners[order].argsort(kind="stable")]
        chosen = np.arange(len(order)) < np.repeat(partition.starts[:-1] + counts, sizes)
        held, kept = np.sort(order[chosen]), np.sort(order[~chosen])
        if len(held) == 0:
            raise InputError(f"{key}: no client has an example to spare")
        partition = Partition.of_owners(owners[kept], len(partition))
        taken: dict[str, Any] = {split: data.train.select(held), f"{split}_owners": owners[held]}
        clients = data.clients and partition
        data = replace(data, train=data.train.select(kept), clients=clients, **taken)
    return data, partition
