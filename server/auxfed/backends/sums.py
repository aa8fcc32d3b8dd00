"""The binary tree along which an exchange's results are added up.

The tree follows from the round's work alone. Any subtree can be one worker's task, so the messages
can follow the workers while the bits of the sum stay the same.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from auxfed_client.exchange.messages import Answers

Item = TypeVar("Item")

_SLACK = 1.08
"""The busiest worker may have this many times its even share, before tasks are cut smaller."""


class Summable(Protocol):
    def __add__(self, other: Self) -> Self:
        """Returns the sum, and changes neither part."""


Sum = TypeVar("Sum", bound=Summable)


def on_host(total: Any) -> Any:
    """Returns a sum, of which a GPU may have held parts, as it can leave a worker."""
    return total.on_host() if isinstance(total, Answers) else total


@dataclass(frozen=True, eq=False)
class Tree(Generic[Item]):
    """One item, or two halves."""

    cost: float
    size: int
    """How many entries it was made from."""
    item: Item | None = None
    halves: tuple["Tree[Item]", ...] = ()

    def leaves(self) -> Iterator["Tree[Item]"]:
        if not self.halves:
            yield self
        for half in self.halves:
            yield from half.leaves()

    def items(self) -> Iterator[Item]:
        return (leaf.item for leaf in self.leaves() if leaf.item is not None)

    def total(self, compute: Callable[[Item], Sum]) -> Sum:
        """Computes the items in order, and holds one partial sum for each level."""
        if self.item is not None:
            return compute(self.item)
        return self.halves[0].total(compute) + self.halves[1].total(compute)


def halved(costs: ArrayLike, most: int, item: Callable[[int, int], Item]) -> Tree[Item]:
    """Halves a list of entries by cost, until each run of them makes an `item(start, stop)`.

    A run has at most `most` entries, and costs little more than that many usually do.
    """
    ends = np.concatenate([[0], np.cumsum(costs)])
    dearest = 1.5 * most * ends[-1] / (len(ends) - 1)

    def tree(start: int, stop: int) -> Tree[Item]:
        cost, size = float(ends[stop] - ends[start]), stop - start
        if size == 1 or (size <= most and cost <= dearest):
            return Tree(cost, size, item(start, stop))
        middle = start + 1 + int(np.abs(ends[start + 1 : stop] - ends[start] - cost / 2).argmin())
        return Tree(cost, size, None, (tree(start, middle), tree(middle, stop)))

    return tree(0, len(ends) - 1)


def of_items(items: Sequence[Item], costs: ArrayLike) -> Tree[Item]:
    return halved(costs, 1, lambda start, _: items[start])


def tasks(tree: Tree[Item], workers: int, least: int, most_entries: float) -> list[Tree[Item]]:
    """Returns few subtrees that cover the tree and share out evenly, the dearest first.

    There are `least` or more, each of `most_entries` or fewer, as far as the items allow.
    """
    whole: list[Tree[Item]] = []
    divisible: list[tuple[Any, ...]] = []
    arrival = count()

    def add(part: Tree[Item]) -> None:
        if not part.halves:
            whole.append(part)
        elif part.size > most_entries:
            for half in part.halves:
                add(half)
        else:
            heapq.heappush(divisible, (-part.cost, next(arrival), part))

    add(tree)
    while True:
        while divisible and len(whole) + len(divisible) < least:
            for half in heapq.heappop(divisible)[-1].halves:
                add(half)
        found = sorted([*whole, *(entry[-1] for entry in divisible)], key=lambda part: -part.cost)
        best = max(tree.cost / workers, max((part.cost for part in whole), default=0))
        if not divisible or _busiest(found, workers) <= _SLACK * best:
            return found
        least = len(found) + 1 + len(found) // 8


def _busiest(parts: Sequence[Tree[Item]], workers: int) -> float:
    loads = [0.0] * workers
    for part in parts:
        heapq.heapreplace(loads, loads[0] + part.cost)
    return max(loads)
