"""Keeps a second process out of a folder, until the first has ended in whatever way."""

import errno
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")

LOCK, LEASE = ".lock", ".lease"
LEASE_SECONDS = 30.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_RAY_WORKING_FOLDERS = "runtime_resources/working_dir_files"


@contextmanager
def locked(folder: Path, wait_seconds: float) -> Iterator[None]:
    """Holds a run's or a sweep's folder, which must be a place that can keep results."""
    if any(parent.match(_RAY_WORKING_FOLDERS) for parent in folder.resolve().parents):
        raise InputError(
            f"{folder}: it is inside a Ray job's working folder, which Ray deletes. Give the "
            "results an absolute path on storage that lasts"
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = _acquired(folder, wait_seconds)
    except Timeout:
        raise InputError(f"{folder}: another process is running this run") from None
    except OSError as error:
        raise InputError(f"{folder}: can't be written to: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def _acquired(folder: Path, wait_seconds: float) -> BaseFileLock:
    """Takes the system's lock or, on a file system without any, a lease that a thread renews.

    A plain marker would outlive a job that was killed, and refuse it on its next host.
    """
    lock: BaseFileLock = FileLock(folder / LOCK, fallback_to_soft=False)
    try:
        lock.acquire(timeout=wait_seconds)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        if (folder / LEASE).exists():
            log.warning(
                "Waiting up to %d s, to see if another process has %s.", LEASE_SECONDS, folder
            )
        lock = SoftFileLease(folder / LEASE, lease_duration=LEASE_SECONDS, on_compromise=_give_way)
        lock.acquire(timeout=wait_seconds + 1.5 * LEASE_SECONDS)
    return lock


def _give_way(_: object) -> None:
    log.warning("This process couldn't renew its lease on the run's folder, so it stops.")
    signal.raise_signal(signal.SIGINT)
