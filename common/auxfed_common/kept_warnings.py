"""Collects auxfed's warnings, so that a run can keep them."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MOST = 200


@contextmanager
def collecting(earlier: Iterable[str] = ()) -> Iterator[list[str]]:
    """Gives a list that gains each distinct warning logged meanwhile. All are still shown."""
    kept = [*dict.fromkeys(earlier)]

    def note(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if record.levelno >= logging.WARNING and message not in kept and len(kept) < _MOST:
            kept.append(message)
        return True

    log = logging.getLogger("auxfed")
    log.addFilter(note)  # a handler would stop Python from printing them by default
    try:
        yield kept
    finally:
        log.removeFilter(note)
