"""Flower's records as bytes, which is how they are sent, measured and stored.

Records always pass through this form, as they pass through protobuf in a deployment. So neither
side can change what the other holds, and a replayed reply equals a live one.
"""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import msgpack
import xxhash
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from auxfed.flower.arrays import Buffer

_KINDS: dict[str, Any] = {"arrays": ArrayRecord, "metrics": MetricRecord, "config": ConfigRecord}

MakeArray = Callable[[str, tuple[int, ...], str, int], Array]
"""Gives an array from its dtype, its shape, its stype and its place among the arrays."""


def encode(value: Any) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogatepass")  # type: ignore[no-any-return]


def decode(content: bytes) -> Any:
    return msgpack.unpackb(content, unicode_errors="surrogatepass")


@dataclass(frozen=True, eq=False)
class Packed:
    """A `RecordDict`: the arrays' bytes as Flower wrote them, and a header with all the rest."""

    header: bytes
    arrays: Sequence[Buffer]
    """Those that came from another process are read where they lie, in Ray's object store."""

    @classmethod
    def of(cls, records: RecordDict) -> "Packed":
        header, arrays = [], []
        for name, record in records.items():
            kind = next(kind for kind, base in _KINDS.items() if isinstance(record, base))
            values: dict[str, Any] = dict(record.items())
            if kind == "arrays":
                arrays += [array.data for array in values.values()]
                values = {key: (a.dtype, a.shape, a.stype) for key, a in values.items()}
            header.append((name, kind, values))
        return cls(encode(header), arrays)

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(map(len, self.arrays))

    def digest(self) -> bytes:
        parts = map(xxhash.xxh3_128_digest, (self.header, *self.arrays))
        return xxhash.xxh3_128_digest(b"".join(parts))

    def records(self) -> RecordDict:
        def array(dtype: str, shape: tuple[int, ...], stype: str, place: int) -> Array:
            return Array(dtype, shape, stype, bytes(self.arrays[place]))

        return unpack(self.header, array)

    def copied(self) -> "Packed":
        """Returns the same records in this process's own memory."""
        return Packed(self.header, [*map(bytes, self.arrays)])

    def __bytes__(self) -> bytes:
        return encode([self.header, self.arrays])

    @classmethod
    def from_bytes(cls, content: bytes) -> "Packed":
        return cls(*decode(content))

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets the arrays cross Ray's object store without being copied."""
        return _from_buffers, (self.header, [*map(pickle.PickleBuffer, self.arrays)])


def _from_buffers(header: bytes, buffers: Sequence[Any]) -> Packed:
    return Packed(header, [memoryview(buffer) for buffer in buffers])


def unpack(header: bytes, array: MakeArray) -> RecordDict:
    records, places = RecordDict(), count()
    for name, kind, values in decode(header):
        record = records[name] = _KINDS[kind]()
        for key, value in values.items():
            if kind == "arrays":
                dtype, shape, stype = value
                value = array(dtype, tuple(shape), stype, next(places))
            record[key] = value
    return records


@dataclass(frozen=True)
class Task:
    """A message to a client."""

    client: int
    """Its `partition-id`."""
    visit: int
    """How many messages the client was sent before."""
    kind: str
    """The message's type, such as `train`."""
    group: str
    ttl: float
    content: Packed
    digest: bytes

    @property
    def name(self) -> str:
        return f"{self.client}-{self.visit}"


@dataclass(frozen=True)
class Outcome:
    """A client's answer: its reply's content, or else the code and the reason of an error."""

    content: Packed | None
    error: tuple[int, str | None] | None
    state: Packed | None = None
    """Its `Context.state`, unless the `ClientApp` raised."""
    trace: str | None = None
    """The traceback, if it did."""
