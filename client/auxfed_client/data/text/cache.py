"""A corpus's tokens, in one file that is written once and then read a block at a time.

The file has the tokens of each text in turn, then how many each text has, and then a checksum of
all that. Its name follows from the texts and the tokenizer, so an edit to either gives another.
"""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs
import xxhash

from auxfed_client.data.partition import Indices
from auxfed_client.data.text.tokenizers import Tokenizer
from auxfed_common.errors import InputError

Text = Callable[[], Iterator[str | None]]
"""Yields pieces that can be tokenized apart, with None after each document."""

_AT_ONCE = 2**18
"""How many characters are tokenized, and how many bytes are checked, at a time."""
_CHECKSUM = 16
_VARIABLE = "AUXFED_TOKEN_CACHE"


@dataclass(frozen=True)
class Tokens:
    """A file of tokens."""

    path: Path
    dtype: np.dtype[np.unsignedinteger]
    counts: Indices
    """Of each text."""
    checksum: str
    held: np.ndarray | None = None
    """All the tokens, if they are kept in memory."""

    def rows(self, starts: Indices, width: int) -> Indices:
        """Returns the `width` tokens from each of these places."""
        if self.held is not None:
            return np.asarray(self.held[starts[:, None] + np.arange(width)], np.int64)
        rows = np.empty((len(starts), width), self.dtype)
        try:
            # A mapping would keep every page that it had touched in the process's memory.
            with self.path.open("rb", buffering=0) as file:
                for row, start in zip(rows, starts.tolist(), strict=True):
                    file.seek(start * self.dtype.itemsize)
                    if file.readinto(row.data) != row.nbytes:
                        raise OSError(None, "it is cut short")
        except OSError as error:
            raise InputError(
                f"data: the cached tokens in {self.path} can't be read here: {error.strerror}. On "
                f"a cluster, set {_VARIABLE} to a folder that every node has, or set "
                "data.memory_gb to send the tokens to the nodes"
            ) from None
        return rows.astype(np.int64)

    def whole(self) -> np.ndarray:
        return np.fromfile(self.path, self.dtype, int(self.counts.sum()))


def tokenized(texts: Sequence[Text], tokenizer: Tokenizer) -> Tokens:
    """Returns the texts' tokens, from the cache if it has them."""
    name = xxhash.xxh3_128(tokenizer.fingerprint.encode())
    for text in texts:
        for piece in text():
            encoded = b"" if piece is None else piece.encode()
            name.update(b"%d:%b" % (-1 if piece is None else len(encoded), encoded))
        name.update(b";")
    folder = Path(os.environ.get(_VARIABLE) or platformdirs.user_cache_path("auxfed") / "tokens")
    path = folder.absolute() / name.hexdigest()
    dtype = np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")
    with suppress(OSError, ValueError):
        return _read(path, dtype, len(texts))
    try:
        _write(path, dtype, texts, tokenizer)
        return _read(path, dtype, len(texts))
    except OSError as error:
        raise InputError(
            f"data: the tokens can't be cached in {folder}: {error.strerror}. Set {_VARIABLE} to "
            "another folder"
        ) from None


def _read(path: Path, dtype: np.dtype[np.unsignedinteger], texts: int) -> Tokens:
    """Raises a ValueError if the file is damaged."""
    found, left = xxhash.xxh3_128(), path.stat().st_size - _CHECKSUM
    with path.open("rb") as file:
        while left > 0 and (part := file.read(min(left, _AT_ONCE))):
            found.update(part)
            left -= len(part)
        if file.read() != found.digest():
            raise ValueError(f"{path} is damaged")
        file.seek(-_CHECKSUM - 8 * texts, os.SEEK_END)
        return Tokens(path, dtype, np.frombuffer(file.read(8 * texts), "<i8"), found.hexdigest())


def _write(
    path: Path, dtype: np.dtype[np.unsignedinteger], texts: Sequence[Text], tokenizer: Tokenizer
) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    checksum, counts = xxhash.xxh3_128(), np.zeros(len(texts), "<i8")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # other runs may write it too
        partial = Path(folder, path.name)
        partial.touch(0o600)
        with partial.open("wb") as file:
            for number, text in enumerate(texts):
                for tokens in _encoded(text, tokenizer):
                    counts[number] += len(tokens)
                    checksum.update(content := tokens.astype(dtype).tobytes())
                    file.write(content)
            checksum.update(counts.tobytes())
            file.write(counts.tobytes() + checksum.digest())
        partial.replace(path)


def _encoded(text: Text, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    end = np.array([] if tokenizer.end is None else [tokenizer.end], np.int64)
    for pieces in _batched(text()):
        words = [piece for piece in pieces if piece is not None]
        tokens = iter(tokenizer.encode(words) if words else ())
        yield np.concatenate([end if piece is None else next(tokens) for piece in pieces])


def _batched(pieces: Iterator[str | None]) -> Iterator[list[str | None]]:
    batch: list[str | None] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece or "")) >= _AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
