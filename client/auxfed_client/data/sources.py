"""From the `data` settings to examples, with the test and validation examples held out."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import psutil

from auxfed_client.data import arrays, public, research, synthetic
from auxfed_client.data.datasets import from_datasets
from auxfed_client.data.examples import Data
from auxfed_client.errors import InputError
from auxfed_client.partition import Partition, Rows
from auxfed_client.randomness import Purpose, derive, generator, seed_globals
from auxfed_client.settings import DataSettings, is_reference
from auxfed_client.usercode import Reference, check_arguments


def memory_budget(settings: DataSettings) -> float:
    """Bytes of inputs to keep in memory. Larger datasets are read as they are needed."""
    return settings.memory_gb * 1e9 if settings.memory_gb else psutil.virtual_memory().total / 8


def read(settings: DataSettings, seed: int, clients: int | None = None) -> Data:
    """`clients` is how many a generator should make."""
    for key, path in {"data.path": settings.path, "data.test_path": settings.test_path}.items():
        if path and not path.exists():
            raise InputError(f"{key}: {path} doesn't exist")
    if is_reference(settings.source):
        return _read_own(settings, seed)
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
            return partial(research.read_libsvm, path, settings.test_path, memory_budget(settings))
        case "image_folder":
            from auxfed_client.data.images import read_image_folder

            return partial(read_image_folder, path, settings.test_path, memory_budget(settings))
    from auxfed_client.data import tables

    return partial(tables.read_csv if source == "csv" else tables.read_parquet, settings)


def _read_own(settings: DataSettings, seed: int) -> Data:
    seed_globals(derive(seed, Purpose.DATA))
    args = {**({"path": settings.path} if settings.path else {}), **settings.args}
    returned = Reference("data.source", settings.source, args)()
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise InputError(
            f"data.source: {settings.source} must return (train, test), where test may be None"
        )
    return from_datasets(returned[0], returned[1], memory_budget(settings))


def hold_out(data: Data, settings: DataSettings, seed: int) -> Data:
    """Takes the test examples, if the source has none, and then the validation examples."""
    if data.test is None and settings.test_fraction:
        rest, rows = _without(data, settings.test_fraction, generator(seed, Purpose.SPLIT, 0))
        owners = None if data.clients is None else data.clients.owners()[rows]
        data = replace(rest, test=data.train.select(rows), test_owners=owners)
    if settings.validation_fraction:
        rest, rows = _without(data, settings.validation_fraction, generator(seed, Purpose.SPLIT, 1))
        data = replace(rest, validation=data.train.select(rows))
    return data


def _without(data: Data, fraction: float, rng: np.random.Generator) -> tuple[Data, Rows]:
    """The data less a random fraction of its rows, and those rows. Every client keeps one."""
    order = rng.permutation(len(data.train))
    owners = np.zeros_like(order) if data.clients is None else data.clients.owners()
    spare = np.delete(order, np.unique(owners[order], return_index=True)[1])
    held = np.sort(spare[: max(1, round(fraction * len(order)))])
    if len(held) == 0:
        raise InputError("data.test_fraction, data.validation_fraction: no example can be spared")
    kept = np.setdiff1d(order, held)
    clients = data.clients and Partition.of_owners(owners[kept], len(data.clients))
    return replace(data, train=data.train.select(kept), clients=clients), held
