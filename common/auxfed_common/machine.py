"""What this process may use of its machine, under taskset, a container or a batch scheduler."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> int:
    """Returns the cores that its affinity and any CPU quota allow, rounded up."""
    import joblib

    return int(joblib.cpu_count())


def memory() -> int:
    """Returns the machine's bytes of memory, or the limit of a control group if that is less."""
    return min([int(psutil.virtual_memory().total), *_memory_limits()])


def _memory_limits() -> Iterator[int]:
    """Yields the limits on its group and on those above it. SLURM sets one on the job's."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file, group = "memory.limit_in_bytes" if controllers else "memory.max", PurePosixPath(name)
        for each in (group, *group.parents):
            with suppress(OSError, ValueError):  # a container sees only its own, and "max" is none
                yield int((_GROUPS / controllers / each.relative_to("/") / file).read_text())
