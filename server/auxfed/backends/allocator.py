"""Decides when the C library hands freed tensors back to the system."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h
_MOST_MAPPED = 32 * 2**20
"""The highest threshold that glibc accepts, and the one to which it drifts by itself."""


def _tune(trim: int, pad: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        values = {_MMAP_THRESHOLD: _MOST_MAPPED, _TRIM_THRESHOLD: trim, _TOP_PAD: pad}
        for parameter, value in values.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def keep_freed_memory() -> None:
    """Keeps freed pages for reuse: a fresh one's fault can take longer than the arithmetic in it.

    A thread's heaps hold 64 MiB each, and are kept only if the pad is as large.
    """
    _tune(trim=512 * 2**20, pad=64 * 2**20)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Does so for a while, in a process that may be the caller's."""
    keep_freed_memory()
    try:
        yield
    finally:
        _tune(trim=2 * _MOST_MAPPED, pad=128 * 2**10)
        release_freed_memory()


def release_freed_memory() -> None:
    """Hands back what is free now, such as a worker's own copy of the frozen weights."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
