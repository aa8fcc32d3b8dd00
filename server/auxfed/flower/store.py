"""A run's checkpoint: named values in one SQLite file, and the clients' states among them."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from auxfed.flower.wire import Packed

_PART_BYTES = 2**28
"""SQLite holds at most 10⁹ bytes in one value."""


class Store:
    """Values by shelf and name. After a crash it holds what it held at the last `commit`."""

    def __init__(self, file: Path) -> None:
        self._file, self._lock = file, threading.RLock()
        file.parent.mkdir(exist_ok=True)
        with self._errors():
            # The run's folder is locked already, and not every file system has SQLite's locks.
            address = f"{file.as_uri()}?nolock=1"
            self._database = sqlite3.connect(address, uri=True, check_same_thread=False)
        self._run("PRAGMA page_size = 65536")
        self._run(
            "CREATE TABLE IF NOT EXISTS parts "
            "(shelf TEXT, name TEXT, part INTEGER, content BLOB, PRIMARY KEY (shelf, name, part))"
        )

    def get(self, shelf: str, name: str) -> bytes | None:
        query = "SELECT content FROM parts WHERE shelf = ? AND name = ? ORDER BY part"
        rows = self._run(query, shelf, name)
        return b"".join(content for (content,) in rows) if rows else None

    def has(self, shelf: str, name: str) -> bool:
        return bool(self._run("SELECT 1 FROM parts WHERE shelf = ? AND name = ?", shelf, name))

    def put(self, shelf: str, name: str, content: bytes) -> None:
        with self._lock:
            self.remove(shelf, name)
            for part, start in enumerate(range(0, len(content), _PART_BYTES)):
                piece = memoryview(content)[start : start + _PART_BYTES]
                self._run("INSERT INTO parts VALUES (?, ?, ?, ?)", shelf, name, part, piece)

    def remove(self, shelf: str, name: str) -> None:
        self._run("DELETE FROM parts WHERE shelf = ? AND name = ?", shelf, name)

    def names(self, shelf: str) -> set[str]:
        return {name for (name,) in self._run("SELECT name FROM parts WHERE shelf = ?", shelf)}

    def commit(self) -> None:
        with self._errors():
            self._database.commit()

    def close(self) -> None:
        """Drops whatever isn't committed."""
        with self._errors():
            self._database.close()

    def _run(self, statement: str, *values: Any) -> list[Any]:
        with self._errors():
            return self._database.execute(statement, values).fetchall()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                raise OSError(f"{self._file}: {error}") from error


class States:
    """Each client's `Context.state`. Beyond `budget` bytes, those used least lately go to disk."""

    def __init__(self, store: Store, budget: float) -> None:
        self._store, self._budget, self._bytes = store, budget, 0
        self._in_memory: dict[int, Packed] = {}
        self._unwritten: set[int] = set()

    def get(self, client: int) -> Packed | None:
        if client in self._in_memory:
            return self._in_memory[client]
        content = self._store.get("state", str(client))
        return Packed.from_bytes(content) if content else None

    def put(self, client: int, state: Packed) -> None:
        self._drop(client)
        self._in_memory[client], self._bytes = state.copied(), self._bytes + state.nbytes
        self._unwritten.add(client)
        while self._bytes > self._budget:
            self._write(oldest := next(iter(self._in_memory)))
            self._drop(oldest)

    def flush(self) -> None:
        for client in [*self._unwritten]:
            self._write(client)

    def _write(self, client: int) -> None:
        if client in self._unwritten:
            self._store.put("state", str(client), bytes(self._in_memory[client]))
            self._unwritten.remove(client)

    def _drop(self, client: int) -> None:
        if state := self._in_memory.pop(client, None):
            self._bytes -= state.nbytes
