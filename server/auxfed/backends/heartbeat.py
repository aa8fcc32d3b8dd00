"""How a worker that is running a whole run shows that it isn't hung, and is asked to stop.

The run calls `beat` after each round, while another thread of its process answers the coordinator.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from auxfed.backends.scheduler import time_limit


@dataclass
class _Progress:
    latest: float = field(default_factory=time.monotonic)
    slowest: float | None = None
    """The longest wait for a beat so far, in this task."""


_progress = _Progress()
_busy, _stopping = threading.Lock(), threading.Event()


@contextmanager
def task() -> Iterator[None]:
    """Marks the span of one task."""
    with _busy:
        _progress.latest, _progress.slowest = time.monotonic(), None
        yield


def beat() -> None:
    """Notes that a round has ended. Raises KeyboardInterrupt if the worker is to stop."""
    now = time.monotonic()
    _progress.latest, _progress.slowest = now, max(_progress.slowest or 0, now - _progress.latest)
    if _stopping.is_set():
        raise KeyboardInterrupt


def is_advancing(timeout: float | None) -> bool:
    """Returns whether the task's last round ended recently enough. Its start may take longer."""
    if _progress.slowest is None:
        timeout = None
    return time.monotonic() - _progress.latest < time_limit(_progress.slowest, timeout)


def stop(seconds: float) -> None:
    """Has the task end after its round, and waits up to `seconds` for it to be saved."""
    _stopping.set()
    if _busy.acquire(timeout=seconds):
        _busy.release()
