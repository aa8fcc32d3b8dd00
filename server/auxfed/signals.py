"""Ctrl-C and SIGTERM end a run at once, except in the few moments when that would break it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class _Handler:
    """Raises KeyboardInterrupt for the first signal. Later ones must not disturb the saving."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.raised = False
        self.deferrals = 0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        self.raise_if_due()

    def raise_if_due(self) -> None:
        if self.received and not self.raised and not self.deferrals:
            self.raised = True
            raise KeyboardInterrupt  # the one exception that Ray's blocking calls let through


@contextmanager
def handled() -> Iterator[None]:
    """Makes either signal raise KeyboardInterrupt. SIGTERM's leaves as SystemExit(143)."""
    nested = isinstance(signal.getsignal(signal.SIGINT), _Handler)
    if nested or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = _Handler()
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt:
        if handler.received == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM) from None
        raise
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


@contextmanager
def deferred() -> Iterator[None]:
    """Holds back a signal that arrives inside, until it is left."""
    handler = signal.getsignal(signal.SIGINT)
    if not isinstance(handler, _Handler) or threading.current_thread() != threading.main_thread():
        yield
        return
    handler.deferrals += 1
    try:
        yield
    finally:
        handler.deferrals -= 1
    handler.raise_if_due()
