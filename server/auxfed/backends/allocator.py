"""Decides when the C library hands freed tensors back to the system."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Keeps freed pages for reuse: a fresh one's fault can take longer than the arithmetic in it.

    It lasts as long as the process, so it is for our own processes and not for a caller's.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts
        mallopt(_TRIM_THRESHOLD, 512 * 2**20)


def release_freed_memory() -> None:
    """Hands back what is free now, such as a worker's own copy of the frozen weights."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
