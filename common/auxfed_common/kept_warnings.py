"""Collects warnings, so that a run can keep them."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_MOST = 200


@contextmanager
def collecting(earlier: Iterable[str] = ()) -> Iterator[list[str]]:
    """Gives a list that gains each distinct warning meanwhile. All are still shown.

    Those are auxfed's own, and Python's about a computation, such as torch's of a broadcast.
    """
    kept, log, shown = [*dict.fromkeys(earlier)], logging.getLogger("auxfed"), warnings.showwarning

    def keep(message: str) -> None:
        if message not in kept and len(kept) < _MOST:
            kept.append(message)

    def logged(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            keep(record.getMessage())
        return True

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, UserWarning | RuntimeWarning):
            keep(str(message))
        shown(message, category, *where, **more)

    log.addFilter(logged)  # a handler would stop Python from printing them by default
    warnings.showwarning = show
    try:
        yield kept
    finally:
        log.removeFilter(logged)
        warnings.showwarning = shown
