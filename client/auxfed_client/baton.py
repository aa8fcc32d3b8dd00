"""Threads that take turns at Python, and run side by side only in auxfed's own machine code.

Torch's random generators, and whatever a user's code keeps in globals, belong to the whole process.
So a thread runs Python only while it holds the baton, and the generators go with the baton. No
thread can then see another's work.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from auxfed_client.randomness import GlobalGenerators


class Dropped(BaseException):
    """Ends a thread's task, whose result is no longer wanted."""


class Baton:
    """The right to run Python, among the threads of one exchange."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.dropped = False
        """Once it is set, each thread stops when its turn next comes."""

    @contextmanager
    def held(self) -> Iterator[None]:
        with self.lock, _passing(self):
            if self.dropped:
                raise Dropped
            yield


_held: ContextVar[Baton | None] = ContextVar("baton", default=None)


@contextmanager
def _passing(baton: Baton | None) -> Iterator[None]:
    token = _held.set(baton)
    try:
        yield
    finally:
        _held.reset(token)


@contextmanager
def passed_on() -> Iterator[None]:
    """Lets other threads run. Inside, only memory that is this thread's own may be written."""
    if (baton := _held.get()) is None:
        yield
        return
    generators = GlobalGenerators()
    baton.lock.release()
    try:
        yield
    finally:
        baton.lock.acquire()
        generators.restore()
    if baton.dropped:
        raise Dropped


@contextmanager
def kept() -> Iterator[None]:
    """Lets no other thread run, even during machine code. It is for tasks with a user's hooks."""
    with _passing(None):
        yield
