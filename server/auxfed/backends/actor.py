"""The Ray actor: it holds one host, and runs tasks on it."""

import logging
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from operator import add
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch
from ray.exceptions import RayError
from torch import Tensor

from auxfed.backends import heartbeat
from auxfed.backends.allocator import keep_freed_memory, release_freed_memory
from auxfed.backends.base import StateLost
from auxfed.backends.collective import Collective, Membership
from auxfed.backends.payloads import Payload, pack, unpack
from auxfed.backends.scheduler import WorkerLost
from auxfed.backends.shared_memory import Span, write
from auxfed.backends.shelf import Key, Shelf
from auxfed.backends.sums import on_host
from auxfed_client import gpus
from auxfed_client.numerics import numerics
from auxfed_common import usercode
from auxfed_common.errors import InputError, RunError, UserCodeError, attributed_errors
from auxfed_common.kept_warnings import collecting

INLINE_BYTES = 100 * 2**10
"""Ray sends a smaller result to the caller, whether or not it is read."""

SAVING_SECONDS = 25
"""How long a whole run gets to end its round and be saved. Schedulers often allow 30."""

Reply = tuple[bool, Payload, list[str]]
"""Whether a call failed, its error or its outcome, and the warnings that it gave."""


@dataclass(frozen=True)
class Environment:
    """What an actor sets up before it opens anything that may refer to the user's code."""

    device: str
    threads: int
    deterministic: bool
    code: Path
    files: dict[str, bytes]
    search_path: list[str]


Given = dict[str, Tensor | Span | Key | int]
"""A client's tensors, or their places: in the file, on the shelf, or among the call's handles."""


@dataclass(frozen=True)
class TaskStates:
    """The states that come with a task, and where the new ones are to go if they are large."""

    given: dict[int, Given]
    file: Path | None = None
    slots: dict[int, int] = field(default_factory=dict)
    exchange: int | None = None
    """Its number, if they all stay on the worker."""
    rank: int | None = None
    """The worker's, if its large sums stay too."""


class Apart(NamedTuple):
    """Stands for a sum that comes apart from the reply."""

    nbytes: int


def size_of(payload: Payload) -> int:
    return sum(buffer.raw().nbytes for buffer in payload[1] if buffer is not None)


class SumLost(Exception):
    """A partial sum went with a worker or a node. The exchange can be run again."""


class Actor:
    """Runs tasks on one host.

    Calls never raise, so any exception from Ray means that the actor was lost.
    """

    def start(self, environment: Environment, make_host: Payload) -> Reply:
        keep_freed_memory()
        logging.getLogger("auxfed").addHandler(logging.NullHandler())  # the coordinator shows them
        self._stack, device = ExitStack(), environment.device
        self._shelf = Shelf()
        self._group: Collective | None = None
        # Around each task, and not once, since importing the user's modules may change them.
        self._numerics = partial(numerics, device, environment.threads, environment.deterministic)

        def start() -> str:
            self._enter(environment)
            try:
                with self._numerics():
                    make, named_in_main = unpack(make_host)
                    usercode.sent_from_main.update(named_in_main)
                    self._host = make(device)
            except Exception as error:
                if device == "cuda" and not (found := gpus.survey()).usable:
                    problem = found.problem or "it isn't CUDA's"
                    raise InputError(
                        f"execution.device: torch can't use a worker's GPU: {problem}"
                    ) from error
                raise
            release_freed_memory()
            return str(ray.get_runtime_context().get_node_id())

        return _reply(start, "while a worker was starting")

    def run(self, shared: Payload, item: Payload) -> Reply:
        def run() -> Any:
            task, common = unpack(shared)
            with self._numerics():
                return task(self._host, common, unpack(item))

        return _reply(run)

    @ray.method(num_returns=2)
    def total(
        self,
        shared: Payload,
        work: Payload,
        handles: list[Any],
        clients_left: int,
        *lasting: Any,
    ) -> tuple[Any, ...]:
        """Adds up a subtree. `handles` are those of states that don't come with the work.

        Returns the reply, the sum if it is large, and a place for the new state of each of
        `clients_left` clients. The reply has the rest, and the size of each tensor left there.
        """
        apart: list[Payload | None] = [None] * (1 + clients_left)

        def total() -> tuple[Any, list[dict[str, Any]]]:
            (task, common), (tree, states) = unpack(shared, *lasting), unpack(work)
            objects, new = _fetched(handles, StateLost), list[dict[str, Any]]()

            def compute(item: Any) -> Any:
                if states is None:
                    return task(self._host, common, item)
                stored = [self._read(states.given[client], objects) for client in item.ids]
                outcome, changes = task(self._host, common, item, stored)
                for client, own in zip(item.ids, changes, strict=True):
                    tensors = {name: t for name, t in own.items() if t is not None and t.numel()}
                    large = sum(tensor.nbytes for tensor in tensors.values()) >= INLINE_BYTES
                    if states.exchange is not None:
                        own |= self._shelf.put(states.exchange, client, tensors)
                    elif large and states.file:
                        own |= write(states.file, states.slots[client], tensors)
                    elif large and clients_left:
                        apart[1 + len(new)] = pack(tensors)
                        own |= {name: tensor.nbytes for name, tensor in tensors.items()}
                    new.append(own)
                return outcome

            with self._numerics():
                found = tree.total(compute)
                holds = states and states.rank is not None
                found = self._shelf.hold(found, states.rank) if holds else on_host(found)
                return _unless_large(found, apart), new

        return _reply(total), *apart

    @ray.method(num_returns=2)
    def merge(self, handles: list[Any]) -> tuple[Any, ...]:
        """Adds two partial sums, and returns as `total` does."""
        apart: list[Payload | None] = [None]
        with self._numerics():
            reply = _reply(lambda: (_unless_large(add(*_fetched(handles, SumLost)), apart), []))
        return reply, *apart

    def with_state(self, work: Payload, handles: list[Any]) -> Reply:
        """Calls a function with an item and a client's state."""

        def call() -> Any:
            function, item, given = unpack(work)
            return function(item, self._read(given, _fetched(handles, StateLost)))

        return _reply(call)

    def keep(self, keys: list[Key]) -> Reply:
        return _reply(partial(self._shelf.keep, keys))

    @ray.method(num_returns=2)
    def export(self, key: Key) -> tuple[Reply, Payload]:
        return _reply(lambda: None), pack({key.name: self._shelf.states[key].cpu()})

    def join(self, member: Membership) -> Reply:
        """Its outcome is why the group couldn't be formed, if it couldn't."""

        def join() -> str | None:
            try:
                if self._group:
                    self._group.abandon()
                self._group = Collective(member, ray.util.get_node_ip_address())
            except (RuntimeError, ValueError) as error:
                return str(error).partition("\n")[0]
            return None

        return _reply(join)

    @ray.method(num_returns=2)
    def reduce(self, totals: Payload) -> tuple[Any, ...]:
        """Returns the reply, and this worker's slice of each sum that the group holds."""
        apart: list[Payload | None] = [None]

        def reduce() -> None:
            assert self._group
            try:
                apart[0] = pack(self._shelf.reduce(unpack(totals), self._group))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # as when another worker dies
                raise SumLost from None

        return _reply(reduce), *apart

    def _read(self, given: Given, objects: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        def read(name: str, place: Tensor | Span | Key | int) -> Tensor:
            if isinstance(place, int):
                return objects[place][name]
            if isinstance(place, Key):
                return self._shelf.states[place]
            return place.read() if isinstance(place, Span) else place

        return {name: read(name, place) for name, place in given.items()}

    def _enter(self, environment: Environment) -> None:
        torch.set_num_threads(environment.threads)  # so that no task has to resize the pool
        folder, files = environment.code, environment.files.items()
        if not all((folder / n).is_file() and (folder / n).read_bytes() == c for n, c in files):
            # This is another machine, or the code has been edited since the run began.
            folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="auxfed-")))
            usercode.unbundle(usercode.Bundle(environment.code, environment.files), folder)
        sys.path += [entry for entry in environment.search_path if entry not in sys.path]
        self._stack.enter_context(usercode.importable(folder))


class RunActor(Actor):
    """An actor whose tasks are whole runs. Its other methods are called beside them, in threads."""

    def __init__(self) -> None:
        ending = signal.getsignal(signal.SIGTERM)

        def save_first(number: int, frame: Any) -> None:
            self.stop()
            ending(number, frame) if callable(ending) else sys.exit(128 + number)

        signal.signal(signal.SIGTERM, save_first)  # a scheduler may signal every process of a job

    def run(self, shared: Payload, item: Payload) -> Reply:
        with heartbeat.task():
            try:
                return super().run(shared, item)
            except KeyboardInterrupt:
                return True, pack(WorkerLost("it was asked to stop")), []

    def is_advancing(self, timeout: float | None) -> bool:
        return heartbeat.is_advancing(timeout)

    def stop(self) -> None:
        heartbeat.stop(SAVING_SECONDS)


def _reply(work: Callable[[], Any], place: str = "on a worker") -> Reply:
    with collecting() as warnings:
        try:
            with attributed_errors(place):
                try:
                    return False, pack(work()), warnings
                except (StateLost, SumLost, OSError) as error:
                    return True, pack(error), warnings
        except (InputError, UserCodeError, RunError) as error:
            return True, pack(error), warnings


def _fetched(handles: list[Any], lost: type[Exception]) -> list[Any]:
    try:
        return [unpack(payload) for payload in (ray.get(handles) if handles else ())]
    except RayError:
        raise lost from None


def _unless_large(total: Any, apart: list[Payload | None]) -> Any:
    """Returns the sum, or puts it first in `apart` and returns what stands for it."""
    payload = pack(total)
    if (size := size_of(payload)) < INLINE_BYTES:
        return total
    apart[0] = payload
    return Apart(size)
