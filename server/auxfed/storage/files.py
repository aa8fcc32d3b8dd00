"""Writing files so that a crash leaves the old one or the new one, and never half of either."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL = ".partial"

Content = Sequence[bytes | memoryview]
"""A file's parts, in order."""


@contextmanager
def replacing(path: Path, tag: str = "") -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` once it is safely on disk."""
    partial = path.with_name(path.name + tag + PARTIAL)
    try:
        yield partial
        sync(partial)
        partial.replace(path)
        with suppress(OSError):  # Windows and some network file systems can't sync a folder
            _flush(path.parent, os.O_RDONLY)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    _flush(path, os.O_RDWR)  # Windows syncs only what is open for writing


def _flush(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: Path, content: Content) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(content)


def write_bytes(path: Path, content: bytes) -> None:
    write(path, [content])


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))  # a name may hold a lone surrogate
