"""Translations that have been made already, for any worker of this process to use again."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Made = TypeVar("Made")


class Memo:
    """Values by keys that say all that they depend on. Another process is sent an empty one.

    It may draw on that of the run before, but not on any earlier, so a sweep's doesn't grow.
    """

    def __init__(self, previous: "Memo | None" = None) -> None:
        self._own: dict[Hashable, Any] = {}
        self._earlier: dict[Hashable, Any] = previous._own if previous else {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def get(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._own:
            self._own[key] = self._earlier[key] if key in self._earlier else make()
        return self._own[key]  # type: ignore[no-any-return]
