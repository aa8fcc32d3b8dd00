"""Who holds which examples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from auxfed_client.caching import cached_property
from auxfed_client.data.limits import check_listable, check_size
from auxfed_client.randomness import Purpose, generator
from auxfed_common.errors import InputError
from auxfed_common.settings.problem import PartitionSettings

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Partition:
    """An assignment of examples to clients.

    Client i holds the examples order[starts[i]:starts[i + 1]]. No `order` means 0, 1, 2, ...
    """

    starts: Indices
    order: Indices | None = None

    @classmethod
    def of_sizes(cls, sizes: Any, order: Indices | None = None) -> "Partition":
        return cls(np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64), order)

    @classmethod
    def of_owners(cls, owners: Indices, clients: int) -> "Partition":
        return cls.of_sizes(np.bincount(owners, minlength=clients), owners.argsort(kind="stable"))

    def __len__(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def sizes(self) -> Indices:
        return np.diff(self.starts)

    def at(self, positions: Indices) -> Indices:
        """Returns the examples' indices at these places in the clients' holdings, end to end."""
        return positions if self.order is None else self.order[positions]

    def indices(self, client: int) -> Indices:
        return self.at(np.arange(self.starts[client], self.starts[client + 1]))

    def owners(self, examples: int | None = None) -> Indices:
        """Returns the client of each example, or −1 for those of `examples` that nobody holds."""
        owners = np.full(examples or self.starts[-1], -1, np.int64)
        owners[self.at(np.arange(self.starts[-1]))] = np.repeat(np.arange(len(self)), self.sizes)
        return owners

    def agrees_with(self, owners: Indices) -> bool:
        """Returns whether each example that it gives a client has that one among these owners."""
        own = self.owners(len(owners))
        return bool(((own == owners) | (own < 0)).all()) and len(self) == owners.max() + 1

    def among(self, kept: Indices, examples: int) -> "Partition":
        """Returns the same holdings, in their order, of the kept ones among so many examples."""
        places = np.full(examples, -1, np.int64)
        places[kept] = np.arange(len(kept))
        order = places[self.at(np.arange(self.starts[-1]))]
        return Partition(np.append(0, np.cumsum(order >= 0))[self.starts], order[order >= 0])

    def where(self, kept: NDArray[np.bool_]) -> "Partition":
        """Returns the same holdings, of only the examples that are marked."""
        held = self.at(np.arange(self.starts[-1]))
        return Partition(np.append(0, np.cumsum(kept[held]))[self.starts], held[kept[held]])

    def in_order(self) -> "Partition":
        """Returns the same holdings, with each client's examples sorted."""
        held = self.at(np.arange(self.starts[-1]))
        holders = np.repeat(np.arange(len(self)), self.sizes)
        return Partition(self.starts, held[np.lexsort((held, holders))])


def split(settings: PartitionSettings, examples: int, labels: Callable[[], Indices]) -> Partition:
    """Assigns every example to a client. `labels` is only called by the kinds that look at them."""
    clients, floor = settings.clients, settings.min_examples
    assert clients is not None and settings.seed is not None
    if clients * floor > examples:
        raise InputError(
            f"partition.clients: {clients:,} clients with at least {floor:,} each "
            f"(partition.min_examples) need more than the {examples:,} training examples"
        )
    check_listable("partition.kind", examples, "Set it to natural, or use fewer examples")
    rng = generator(settings.seed, Purpose.PARTITION)
    if settings.kind == "iid":
        return Partition.of_sizes(_equal(examples, clients), rng.permutation(examples))
    if settings.kind == "quantity":
        proportions = rng.dirichlet(np.full(clients, settings.concentration))
        sizes = floor + _apportion(examples - clients * floor, proportions)
        return Partition.of_sizes(sizes, rng.permutation(examples))
    if settings.kind == "shards":
        owners = _shards(labels(), clients, settings.shards_per_client, rng)
    elif settings.over == "clients":
        owners = _each_class_over_clients(labels(), clients, settings.concentration, rng)
    else:
        owners = _each_client_over_classes(labels(), clients, settings.concentration, rng)
    return Partition.of_owners(top_up(owners, clients, floor, rng), clients)


def _equal(total: int, parts: int) -> Indices:
    return total // parts + (np.arange(parts) < total % parts).astype(np.int64)


def _apportion(total: int, proportions: NDArray[np.float64]) -> Indices:
    """Returns whole numbers in these proportions, which sum to `total` exactly."""
    cuts = np.rint(np.cumsum(proportions[:-1]) * total).clip(max=total)
    return np.diff(cuts, prepend=0, append=total).astype(np.int64)


def _sorted_by_label(labels: Indices, rng: np.random.Generator) -> Indices:
    shuffled = rng.permutation(len(labels))
    return shuffled[labels[shuffled].argsort(kind="stable")]


def _shards(labels: Indices, clients: int, each: int, rng: np.random.Generator) -> Indices:
    """Sorts by label, cuts equal shards and assigns them, as in McMahan et al. (2017)."""
    if clients * each > len(labels):
        raise InputError(
            f"partition.shards_per_client: {len(labels):,} training examples can't make "
            f"{each:,} shards for each of {clients:,} clients"
        )
    holders = rng.permutation(clients * each) // each
    owners = np.empty(len(labels), np.int64)
    owners[_sorted_by_label(labels, rng)] = np.repeat(holders, _equal(len(labels), len(holders)))
    return owners


def _each_class_over_clients(
    labels: Indices, clients: int, concentration: float, rng: np.random.Generator
) -> Indices:
    """Assigns each class by a Dirichlet draw of its own, so sizes vary."""
    holders = []
    for count in np.bincount(labels):
        # A fresh order for each class keeps rounding from favouring the same clients.
        shares = _apportion(count, rng.dirichlet(np.full(clients, concentration)))
        holders.append(np.repeat(rng.permutation(clients), shares))
    owners = np.empty(len(labels), np.int64)
    owners[_sorted_by_label(labels, rng)] = np.concatenate(holders)
    return owners


def _each_client_over_classes(
    labels: Indices, clients: int, concentration: float, rng: np.random.Generator
) -> Indices:
    """Fills equal clients, each from its own label proportions, after Hsu et al. (2019).

    Each proportion is scaled by what is left of its class, over what this client and the later ones
    want of it. Otherwise the last clients get only what the others happened to leave.
    """
    left = np.bincount(labels)
    check_size(
        24 * clients * len(left),
        f"partition.over: counts for {clients:,} clients × {len(left):,} classes",
        "Set it to clients, or use fewer clients or classes",
    )
    prior = left / left.sum() * np.count_nonzero(left)  # all ones when the classes are balanced
    tastes = rng.dirichlet(concentration * prior, clients)
    demands = np.cumsum(tastes[::-1], axis=0)[::-1].clip(min=1e-300)
    return fill_in_turn(labels, clients, lambda c, left: tastes[c] / demands[c] * left, rng)


def fill_in_turn(
    labels: Indices,
    clients: int,
    taste_of: Callable[[int, Indices], NDArray[np.float64]],
    rng: np.random.Generator,
) -> Indices:
    """Returns each example's client. A client's odds of each class follow from what is left."""
    left = np.bincount(labels)
    taken = np.zeros((clients, len(left)), np.int64)
    for client, wanted in enumerate(_equal(len(labels), clients)):
        taste = taste_of(client, left)
        while wanted:  # each pass fills the client or empties a class
            odds = np.where(left > 0, taste, 0)
            odds = odds if odds.sum() > 1e-100 else left
            drawn = np.minimum(rng.multinomial(wanted, odds / odds.sum()), left)
            taken[client] += drawn
            left -= drawn
            wanted -= drawn.sum()
    owners = np.empty(len(labels), np.int64)
    holders = np.tile(np.arange(clients), len(left))
    owners[_sorted_by_label(labels, rng)] = np.repeat(holders, taken.T.ravel())
    return owners


def top_up(owners: Indices, clients: int, floor: int, rng: np.random.Generator) -> Indices:
    """Moves spare examples to clients below the floor. Drawing again instead might never end."""
    sizes = np.bincount(owners, minlength=clients)
    needy = np.repeat(np.arange(clients), (floor - sizes).clip(min=0))
    if len(needy):
        by_owner = _sorted_by_label(owners, rng)
        rank = np.arange(len(owners)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        owners[rng.choice(by_owner[rank >= floor], len(needy), replace=False)] = needy
    return owners
