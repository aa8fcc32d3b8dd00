"""What the `ServerApp` has seen of its replies, from which a new one reaches the same state.

A reply's arrays are stored only once the server reads them. Where Flower's own `FedAvg` is their
only reader, their mean is stored in their place, so that a round costs one model and not a cohort.

That holds for Flower's `FedAdam` and the message API's `FedAvgM` too, while arrays that other code
reads are stored whole. A checkpoint also has the replies that the server still holds, which are
those of one or two cohorts. Beyond `checkpoint.replies_gb` there are no more checkpoints, and a
resumed run computes the rest again. A finished run deletes its checkpoint.

`auxfed resume` starts the `ServerApp` again and feeds it the stored replies, so its evaluations and
its logging run again too. It is refused if the server's messages or the app's code have changed,
unless you pass `--allow-changes`, which keeps the stored replies all the same. `app=FOLDER` finds
an app that has moved. A resume can't change the run config, so it can't add rounds.
"""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import xxhash
from flwr.app import Array, Error, RecordDict

from auxfed import signals
from auxfed.flower.arrays import Buffer, as_numpy
from auxfed.flower.store import States, Store
from auxfed.flower.wire import Outcome, Packed, Task, decode, encode, unpack
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")

_ANOTHER_RUN = "Give the ServerApp's random generators seeds, and start a new run"


class Abort(BaseException):
    """Carries its cause out through the app's code, past any `except Exception`."""


@dataclass(eq=False)
class Arrays:
    """The bytes of one reply's arrays. In a replay they are fetched when they are needed."""

    replay: "Replay"
    name: str
    content: Sequence[Buffer] | None
    is_read: bool = False


class ReplyArray(Array):
    """An array of a reply, which tells the replay when its bytes are read."""

    def __init__(
        self, source: Arrays, dtype: str, shape: tuple[int, ...], stype: str, place: int
    ) -> None:
        vars(self).update(dtype=dtype, shape=shape, stype=stype, source=source, place=place)

    source: Arrays | None
    """None once the server has given it other bytes."""
    place: int

    @property
    def data(self) -> bytes:
        return bytes(self._content())

    @data.setter
    def data(self, data: bytes) -> None:
        self.source, self._data = None, data

    def numpy(self) -> Any:
        return as_numpy(self, self._content())

    def _content(self) -> Buffer:
        return self.source.replay.read(self.source)[self.place] if self.source else self._data

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, (self.dtype, self.shape, self.stype, self.data)

    def __eq__(self, other: object) -> bool:
        return Array(self.dtype, self.shape, self.stype, self.data) == other


@dataclass(frozen=True)
class Reply:
    answer: RecordDict | Error
    nbytes: int


class Replay:
    """Stores replies and clients' states, and gives them back to a resumed run.

    Args:
        most_bytes: Once this much of the replies is stored, the last checkpoint stays the last.
        strict: Whether to refuse a message that differs from the one whose reply is stored.
        sync: Puts the rounds' records on disk before a checkpoint, and returns their number.
    """

    def __init__(
        self, store: Store, states: States, most_bytes: float, strict: bool, sync: Callable[[], int]
    ) -> None:
        self._store, self._states, self._sync = store, states, sync
        self._most_bytes, self._strict = most_bytes, strict
        self._replies, self._bytes, self.rounds = decode(
            store.get("progress", "") or encode([0, 0, 0])
        )
        self.pending: int = self._replies
        """How many stored replies are yet to be replayed."""
        self.saved_at: float | None = None
        self.failure: BaseException | None = None
        """What went wrong beneath the app's own code, after which nothing more is saved."""
        self._is_full = self._has_warned = False
        self._lock = threading.RLock()
        self._unread = weakref.WeakSet[Arrays]()
        self._pinned: list[Arrays] = []
        self._averaging = threading.local()

    def recorded(self, task: Task) -> Reply | None:
        """Returns the task's reply, if it is stored."""
        if not self.pending or not (content := self._store.get("reply", task.name)):
            return None
        kind, digest, header, error, nbytes = decode(content)
        if kind != task.kind or (digest != task.digest and self._strict):
            timed = "If the messages differ only by the time of day, pass `allow_changes=True`"
            raise InputError(
                f"The ServerApp's message number {task.visit + 1} to client {task.client} isn't "
                f"the one that it sent before, so the run can't be resumed. {_ANOTHER_RUN}. {timed}"
            )
        self.pending -= 1
        return self._reply(task, header, None, error, nbytes)

    def check_replayed(self) -> None:
        """Refuses to go on, or to end, before every stored reply has been asked for."""
        if self.pending:
            raise InputError(
                "The ServerApp sends other messages than it did before, so the run can't be "
                f"resumed. {_ANOTHER_RUN}"
            )

    def record(self, task: Task, outcome: Outcome) -> Reply:
        """Makes a task count, with its client's new state."""
        packed, error = outcome.content, outcome.error
        header, arrays = (packed.header, packed.arrays) if packed else (None, None)
        nbytes = packed.nbytes if packed else len(encode(error))
        with self._writing():
            self._put("reply", task.name, encode([task.kind, task.digest, header, error, nbytes]))
            self._replies += 1
            if outcome.state:
                self._states.put(task.client, outcome.state)
            return self._reply(task, header, arrays, error, nbytes)

    def enter_exchange(self) -> None:
        """Lets go of the arrays that the server no longer holds.

        All others are held until the next exchange, so a checkpoint is whole at any moment, even
        while an exception unwinds the server's frames.
        """
        with self._lock, signals.deferred():
            self._pinned.clear()
            self._pinned += self._unread

    def read(self, arrays: Arrays) -> Sequence[Buffer]:
        """Returns a reply's arrays, which are stored if the server itself is reading them."""
        if arrays.content is None:
            arrays.content = self._fetch(arrays.name)
        if not (arrays.is_read or getattr(self._averaging, "is_on", False)):
            with self._writing():
                if not (self._is_full or self._store.has("arrays", arrays.name)):
                    self._put("arrays", arrays.name, encode(arrays.content))
                arrays.content, arrays.is_read = [*map(bytes, arrays.content)], True
                self._unread.discard(arrays)
        return arrays.content

    def mean(self, inputs: Sequence[Array], weights: Any, average: Callable[[], Packed]) -> Packed:
        """Returns `average()`, a pure function of these arguments, without storing the arrays."""
        sources = [array.source if isinstance(array, ReplyArray) else None for array in inputs]
        if None in sources or all(source and source.is_read for source in sources):
            return average()
        places = [(vars(array)["source"].name, vars(array)["place"]) for array in inputs]
        name = xxhash.xxh3_128_hexdigest(repr([places, weights]).encode())
        with self._writing():
            if content := self._store.get("mean", name):
                return Packed.from_bytes(content)
        self._averaging.is_on = True
        try:
            packed = average()
        finally:
            self._averaging.is_on = False
        with self._writing():
            self._put("mean", name, bytes(packed))
        return packed

    def save(self) -> None:
        """Writes a checkpoint. It has the arrays that the server holds and may yet read."""
        if self.pending or self._is_full or self.failure:
            return
        with self._writing():
            unread = {arrays.name: arrays.content for arrays in self._unread}
            held = sum(len(array) for content in unread.values() for array in content or ())
            if self._bytes + held > self._most_bytes:
                self._warn_of_limit()
                return
            stored = self._store.names("unread")
            for name in stored - unread.keys():
                self._store.remove("unread", name)
            for name in unread.keys() - stored:
                if unread[name]:
                    self._store.put("unread", name, encode(unread[name]))
            self._states.flush()
            self.rounds = self._sync()
            self._store.put("progress", "", encode([self._replies, self._bytes, self.rounds]))
            self._store.commit()
            self.saved_at = time.time()

    def _fetch(self, name: str) -> Sequence[bytes]:
        with self._writing():
            if content := self._store.get("arrays", name) or self._store.get("unread", name):
                return decode(content)  # type: ignore[no-any-return]
            raise InputError(
                "The ServerApp reads replies that it didn't read before, and that aren't stored. "
                "Undo the change to it, or start a new run"
            )

    def _reply(
        self, task: Task, header: bytes | None, content: Any, error: Any, nbytes: int
    ) -> Reply:
        if header is None:
            return Reply(Error(*error), nbytes)
        arrays = Arrays(self, task.name, content)
        with self._lock:
            self._unread.add(arrays)
            self._pinned.append(arrays)
        return Reply(unpack(header, partial(ReplyArray, arrays)), nbytes)

    def _put(self, shelf: str, name: str, content: bytes) -> None:
        if not self._is_full and self._bytes + len(content) > self._most_bytes:
            self.save()
            self._is_full = True
            self._warn_of_limit()
        if not self._is_full:
            self._store.put(shelf, name, content)
            self._bytes += len(content)

    def _warn_of_limit(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The replies have reached checkpoint.replies_gb, or half the free disk. The run "
                "goes on, but resuming it may compute all after round %s again.",
                self.rounds,
            )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock, signals.deferred():
            try:
                yield
            except Exception as error:
                self.failure = self.failure or error
                raise Abort from error
