"""Holding test, validation and server examples out, and filling gaps from those that remain."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from auxfed_client.data.examples import Data, Examples, Stored
from auxfed_client.data.limits import check_listable
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.randomness import Purpose, generator
from auxfed_common.errors import InputError
from auxfed_common.settings.problem import DataSettings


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

    Every client keeps one. Examples that a partition's file leaves to nobody go first, as they
    would have without the file, so that an exported partition gets the splits that it had.
    """
    key = ("data.test_fraction", "data.validation_fraction", "target.examples")[turn]
    check_listable(key, len(data.train), "Hold none out, or use fewer examples")
    order = generator(seed, Purpose.SPLIT, turn).permutation(len(data.train))
    owners = np.zeros_like(order) if data.clients is None else data.clients.owners(len(order))
    spare = _spare(order, owners)
    if (source := data.source_owners) is not None and data.clients:
        ranked = np.concatenate([_spare(order, source), order])
        unowned = ranked[np.sort(np.unique(ranked, return_index=True)[1])]
        spare = np.concatenate([unowned[owners[unowned] < 0], spare[owners[spare] >= 0]])
        owners = source if data.clients.agrees_with(source) else owners
    held = np.sort(spare[: max(1, round(count))])
    if len(held) == 0:
        raise InputError("data: there are too few examples to hold any out")
    are_owned = data.clients is not None and owners[held].min() >= 0
    rest = data.keeping(np.setdiff1d(order, held))
    return rest, data.train.select(held), owners[held] if are_owned else None


def _spare(order: Indices, owners: Indices) -> Indices:
    """Returns the examples in this order, without each owner's first."""
    return np.delete(order, np.unique(owners[order], return_index=True)[1])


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
        data = replace(data.keeping(kept), clients=data.clients and partition, **taken)
    return data, partition


def filled(data: Data) -> Data:
    """Puts each feature's mean over the training examples in its gaps, in every split."""
    if not data.encoding.filled_cells:
        return data
    assert isinstance(data.train, Stored)
    if not data.train.inputs.is_floating_point():
        return data
    means = data.train.inputs.nanmean(0)
    for place in means.flatten().isnan().nonzero()[:1]:
        raise InputError(
            f"data.args.missing: column {data.encoding.features[place]!r} has no value in any "
            "training row. List it in data.args.ignore"
        )
    splits: dict[str, Any] = {
        name: replace(split, inputs=torch.where(split.inputs.isnan(), means, split.inputs))
        for name, split in data.splits().items()
        if isinstance(split, Stored)
    }
    return replace(data, **splits)
