"""What this process may use of its machine, under taskset, a container or a batch scheduler."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> int:
    """Returns the cores that its affinity, a CPU quota and a SLURM job allow, rounded up."""
    import joblib

    allowed = int(joblib.cpu_count())
    return min(allowed, _slurm("CPUS_ON_NODE") or allowed)


def memory() -> int:
    """Returns the machine's bytes of memory, or a control group's or SLURM job's limit if less."""
    total = int(psutil.virtual_memory().total)
    mebibytes = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE")
    return min([total, mebibytes * 2**20 or total, *_memory_limits()])


def _slurm(name: str) -> int:
    """Returns a SLURM job's limit, or 0 for none. Not every site enforces it by control groups."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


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
