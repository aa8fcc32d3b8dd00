"""Holding test, validation and server examples out, and filling gaps from those that remain.

A client has a test set of its own in three cases:

- It is given one, by a `test=` with a dataset for each client, by a folder's names or by a
  partition file. LEAF and `synthetic` have their own, as does a table whose test rows all have
  clients.
- `partition.test_fraction` holds one out of it. That takes the place of `data.test_fraction`, and a
  source's own test set stays beside it.
- The clients are natural, and each keeps its part of what `data.test_fraction` holds out.

Under `evaluation.by_client`, `data.validation_fraction` is held out of each client too, from what
the test set leaves. A client gives at least one example to each split, but keeps
`partition.min_examples`.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from auxfed_client.data.choices import Choices
from auxfed_client.data.examples import Data, Examples, Stored
from auxfed_client.data.limits import check_listable
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.data.scaling import spread
from auxfed_client.randomness import Purpose, generator
from auxfed_common.errors import InputError
from auxfed_common.settings.problem import DataSettings

_KEYS = {
    "test": "data.test_fraction",
    "validation": "data.validation_fraction",
    "server": "target.examples",
}
"""The splits that are drawn from all the examples, in their order, and the keys that size them."""


def hold_out(data: Data, settings: DataSettings, server: int, seed: int, choices: Choices) -> Data:
    """Takes the test examples, if the source has none, then the validation and server examples."""
    if data.test is None and settings.test_fraction:
        count = settings.test_fraction * len(data.train)
        data, test, owners = _without(data, "test", count, seed, choices)
        data = replace(data, test=test, test_owners=owners)
    if fraction := settings.validation_fraction:
        count = fraction * len(data.train)
        data, validation, owners = _without(data, "validation", count, seed, choices)
        data = replace(data, validation=validation, validation_owners=owners)
    if server:
        data, held, _ = _without(data, "server", server, seed, choices)
        if len(held) < server:
            raise InputError(f"target.examples: the clients can spare only {len(held):,}")
        data = replace(data, server=held)
    return data


def _without(
    data: Data, split: str, count: float, seed: int, choices: Choices
) -> tuple[Data, Examples, Indices | None]:
    """Returns the data less some random examples, those, and their owners."""
    total = len(data.train)
    check_listable(_KEYS[split], total, "Hold none out, or use fewer examples")
    owners = np.zeros(total, np.int64) if data.clients is None else data.clients.owners(total)
    source = data.source_owners if data.clients else None
    rng = generator(seed, Purpose.SPLIT, [*_KEYS].index(split))
    held = choices.indices(split, partial(_draw, owners, source, count, rng))
    if source is not None and data.clients and data.clients.agrees_with(source):
        owners = source
    are_owned = data.clients is not None and owners[held].min() >= 0
    rest = data.keeping(np.delete(np.arange(total), held))
    return rest, data.train.select(held), owners[held] if are_owned else None


def _draw(
    owners: Indices, source: Indices | None, count: float, rng: np.random.Generator
) -> Indices:
    """Draws examples, and leaves every client one.

    Examples that a partition's file leaves to nobody go first, as they would have among their
    `source` owners, so that an exported partition gets the splits that it had.
    """
    order = rng.permutation(len(owners))
    spare = _spare(order, owners)
    if source is not None:
        ranked = np.concatenate([_spare(order, source), order])
        unowned = ranked[np.sort(np.unique(ranked, return_index=True)[1])]
        spare = np.concatenate([unowned[owners[unowned] < 0], spare[owners[spare] >= 0]])
    if len(spare) == 0:
        raise InputError("data: there are too few examples to hold any out")
    return np.sort(spare[: max(1, round(count))])


def _spare(order: Indices, owners: Indices) -> Indices:
    """Returns the examples in this order, without each owner's first."""
    return np.delete(order, np.unique(owners[order], return_index=True)[1])


def subset(data: Data, count: int, seed: int, choices: Choices) -> Data:
    """Keeps so many random training examples, and among them one of each of the data's clients."""
    total, clients = len(data.train), data.clients
    least = np.count_nonzero(clients.sizes) if clients else 1
    if not least <= count <= total:
        each = f", one for each of the data's {least:,} clients," if least > 1 else ""
        raise InputError(
            f"data.subset: it must be from {least:,}{each} to the {total:,} training examples that "
            "aren't held out"
        )
    check_listable("data.subset", total, "Use fewer examples")

    def draw() -> Indices:
        order = generator(seed, Purpose.SUBSET).permutation(total)
        spare = _spare(order, clients.owners(total)) if clients else order
        return np.setdiff1d(order, spare[len(spare) - (total - count) :], assume_unique=True)

    return data.keeping(np.sort(choices.indices("subset", draw)))


def hold_out_of_each(
    data: Data,
    partition: Partition,
    test: float,
    validation: float,
    least: int,
    seed: int,
    choices: Choices,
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
        owners, rng = partition.owners(len(data.train)), generator(seed, Purpose.SPLIT, turn)
        held = choices.indices(f"own.{split}", partial(_draw_of_each, owners, fraction, least, rng))
        if len(held) == 0:
            raise InputError(f"{key}: no client has an example to spare")
        kept = np.delete(np.arange(len(owners)), held)
        partition = partition.among(kept, len(owners)).in_order()
        taken: dict[str, Any] = {split: data.train.select(held), f"{split}_owners": owners[held]}
        data = replace(data.keeping(kept), clients=data.clients and partition, **taken)
    return data, partition


def _draw_of_each(
    owners: Indices, fraction: float, least: int, rng: np.random.Generator
) -> Indices:
    sizes = np.bincount(owners)
    counts = np.minimum(np.rint(fraction * sizes).clip(min=1), sizes - least)
    order = rng.permutation(len(owners))
    order = order[owners[order].argsort(kind="stable")]
    return np.sort(order[np.arange(len(order)) < np.repeat(sizes.cumsum() - sizes + counts, sizes)])


def with_own_tests(data: Data) -> Data:
    """Lists the clients' own test examples apart, where the test set has others too."""
    owners = data.test_owners
    if data.test is None or owners is None or owners.min() >= 0 or data.client_test:
        return data
    own = np.flatnonzero(owners >= 0)
    return replace(data, client_test=data.test.select(own), client_test_owners=owners[own])


def filled(data: Data, choices: Choices, means: float | list[float] | None = None) -> Data:
    """Puts each feature's mean in its gaps, in every split. By default it is the training rows'."""
    if not data.encoding.filled_cells:
        return data
    assert isinstance(data.train, Stored)
    inputs = data.train.inputs
    if not inputs.is_floating_point():
        return data
    found = inputs.nanmean(0) if means is None else spread(means, inputs)
    fill = torch.tensor(choices.values("fill", found.numpy))
    for place in fill.flatten().isnan().nonzero()[:1]:
        raise InputError(
            f"data.args.missing: column {data.encoding.features[place]!r} has no value in any "
            "training row. List it in data.args.ignore"
        )
    splits: dict[str, Any] = {
        name: replace(split, inputs=torch.where(split.inputs.isnan(), fill, split.inputs))
        for name, split in data.splits().items()
        if isinstance(split, Stored)
    }
    return replace(data, **splits)
