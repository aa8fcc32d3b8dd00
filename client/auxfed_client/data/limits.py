"""Refuses a size that can't fit in memory, before anything of that size is allocated."""

import psutil

from auxfed_common import machine
from auxfed_common.errors import InputError

_COPIES = 4
"""A run holds about this many arrays as large as its data or its model, at the least."""


def usable_memory() -> int:
    """Returns the bytes of memory that this process has, or its address space if that is less."""
    return min(machine.memory(), _address_space() or machine.memory())


def _address_space() -> int | None:
    """Returns the bytes that `ulimit -v` allows, if it is set."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return None
    allowed: int = psutil.Process().rlimit(psutil.RLIMIT_AS)[0]
    return None if allowed == psutil.RLIM_INFINITY else allowed


def check_size(size: int, what: str, advice: str, memory_gb: float | None = None) -> None:
    """Refuses `size` bytes if they exceed both a quarter of the memory and any `memory_gb`.

    `what` starts the message, and so should name the setting and then the thing of that size.
    """
    limit, origin = usable_memory() // _COPIES, "a quarter of the memory"
    if allowed := _address_space():  # torch's libraries alone take gigabytes of it
        left = max(0, allowed - psutil.Process().memory_info().vms) // _COPIES
        if left < limit:
            limit, origin = left, "a quarter of the address space that is left"
    if memory_gb and memory_gb * 1e9 > limit:
        limit, origin = int(memory_gb * 1e9), "data.memory_gb"
    if size > limit:
        raise InputError(
            f"{what} would take {gigabytes(size)}, and the limit is {gigabytes(limit)} "
            f"({origin}). {advice}"
        )


def check_listable(key: str, examples: int, advice: str) -> None:
    """Refuses a setting that needs an index for each example, if there are too many."""
    check_size(8 * examples, f"{key}: a list of all {examples:,} training examples", advice)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.3g} GB" if size < 1e11 else f"{int(size) // 10**9:,} GB"
