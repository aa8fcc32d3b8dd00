"""Notices state that a user's hook keeps where no checkpoint and no other worker can see it.

That is a class attribute, a global, a closure or a helper object. A log or a cache there is
harmless, so a call that changes any is repeated as it left them, and must give the same result.
"""

from collections.abc import Callable

from torch import nn

from auxfed_client.model.attributes import Snapshot

_MOST_KEPT = 16
_kept: dict[int, tuple[object, Snapshot]] = {}


class Outside:
    """All that an object or a function can reach, from just before a call of it."""

    def __init__(self, owner: object) -> None:
        self._owner, self._before = owner, _snapshot(owner)

    def read_back(self, repeats: Callable[[], bool]) -> list[str]:
        """Returns what the call has changed, unless it `repeats` its result regardless."""
        iterators = self._before.iterators()
        if self._before.is_current() and not iterators:
            return []
        changed, left = sorted({*self._before.changes(), *iterators}), _snapshot(self._owner)
        same = repeats()
        left.restore(left.changes().values())  # a log gets each entry once
        return [] if same else changed[:3]


def _snapshot(owner: object) -> Snapshot:
    if id(owner) not in _kept or not _kept[id(owner)][1].is_current():
        if len(_kept) > _MOST_KEPT:
            _kept.clear()
        name = getattr(owner, "__name__", "self")
        _kept[id(owner)] = owner, Snapshot({"model": nn.Module(), name: owner})
    return _kept[id(owner)][1]
