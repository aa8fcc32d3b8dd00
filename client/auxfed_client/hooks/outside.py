"""Notices state that a user's hook keeps where no checkpoint and no other worker can see it.

That is a class attribute, a global, a closure, a module or a helper object. A log or a cache
there is harmless, so a call that changes any is repeated as it left them, and must give the same
result.
"""

import re
from collections.abc import Callable

from torch import nn

from auxfed_client.model.attributes import Snapshot
from auxfed_client.model.contents import summary

_MOST_KEPT = 16
_OWN = re.compile(r"self\.(\w+)")
_kept: dict[int, tuple[object, Snapshot]] = {}


class Outside:
    """All that an object or a function can reach, from just before a call of it."""

    def __init__(self, owner: object) -> None:
        self._owner, self._before = owner, snapshot_of(owner)
        self._weights = self._weights_now()
        self.attributes = set[str]()
        """Those of the owner within which the call has changed anything."""

    def read_back(self, repeats: Callable[[], bool]) -> list[str]:
        """Returns what the call has changed, unless it `repeats` its result regardless."""
        iterators = self._before.iterators()
        moved = {name for name, _ in self._weights_now().items() - self._weights.items()}
        if self._before.is_current() and not (iterators or moved):
            return []
        changed, left = {*self._before.changes(), *moved}, snapshot_of(self._owner)
        self.attributes = {found[1] for name in changed if (found := _OWN.match(name))}
        same = repeats()
        left.restore(left.changes().values())  # a log gets each entry once
        names = (found[0] if (found := _OWN.match(n)) else n for n in (*changed, *iterators))
        return [] if same else sorted({*names})[:3]

    def _weights_now(self) -> dict[str, object]:
        each = self._before.weights.items()
        return {name: (p._version, p.data_ptr(), summary(p.detach())) for name, p in each}


def snapshot_of(owner: object) -> Snapshot:
    if id(owner) not in _kept or not _kept[id(owner)][1].is_current():
        if len(_kept) > _MOST_KEPT:
            _kept.clear()
        name = getattr(owner, "__name__", "self")
        _kept[id(owner)] = owner, Snapshot({"model": nn.Module(), name: owner})
    return _kept[id(owner)][1]
