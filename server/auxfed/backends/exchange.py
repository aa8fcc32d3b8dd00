"""One exchange on a pool of workers: its tasks, the merging of their sums, and clients' states.

Large sums and states stay in Ray's object store, on the node that made them. Workers merge the sums
among themselves, and the coordinator reads only the last few.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.exceptions import ObjectLostError
from torch import Tensor

from auxfed.backends import sums
from auxfed.backends.actor import SumLost, TaskStates, is_large
from auxfed.backends.base import Place, RemoteState, StateLost, States
from auxfed.backends.lasting import Lasting
from auxfed.backends.payloads import pack, unpack
from auxfed.backends.scheduler import Call, Done, Scheduler
from auxfed.backends.shared_memory import FileState, Slot, Span, StateFile
from auxfed.backends.sums import Tree

_READ_DEPTH = 2
"""The coordinator adds up the top of the tree, to this depth."""
_TASK_SECONDS = 0.25
"""Longer work is cut into more tasks, so that a slow worker takes fewer of them."""
_MOST_TASKS_EACH = 4
_TASK_BYTES = 256 * 2**20
"""A task's clients have at most this much state."""


@dataclass(eq=False)
class ObjectState(RemoteState):
    handle: Any
    """Of all the tensors that its client stored with it."""
    name: str
    nbytes: int
    node: str

    def fetch(self) -> Tensor:
        try:
            return unpack(ray.get(self.handle))[self.name]  # type: ignore[no-any-return]
        except ObjectLostError as error:
            raise StateLost from error


@dataclass
class _Remote:
    """A partial sum that the coordinator hasn't read."""

    handle: Any
    node: str


class Exchange:
    """Runs one tree of tasks. Large states go to `file`, or it `leaves_states` in Ray's memory."""

    def __init__(
        self,
        scheduler: Scheduler,
        task: Any,
        shared: Any,
        store: States | None,
        leaves_states: bool,
        file: StateFile | None,
        lasting: Lasting,
    ) -> None:
        self._scheduler, self._task, self._store, self._file = scheduler, task, store, file
        common, self._lasting = lasting.apart(pack((task, shared)))
        self._leaves_states = leaves_states
        self._common = ray.put(common) if is_large(common) else common
        self._parts: dict[Call, Tree[Any]] = {}
        self._parents: dict[Tree[Any], tuple[Tree[Any], int]] = {}
        self._sums: dict[Tree[Any], Any] = {}
        self._slots: dict[int, int] = {}
        """Where in the file each client's new state goes."""

    def total(self, tree: Tree[Any]) -> Any:
        scheduler, store = self._scheduler, self._store
        workers, seconds = max(1, scheduler.workers), scheduler.pace.get(self._task, 0) * tree.cost
        each = min(_MOST_TASKS_EACH, max(1, int(seconds / workers / _TASK_SECONDS)))
        most = _TASK_BYTES // store.state_bytes if store and store.state_bytes else tree.size
        parts = sums.tasks(tree, workers, workers * each if workers > 1 else 1, most)
        self._note_parents(tree, set(parts), 0)
        for part in parts:
            self._start(
                part, Call(self._task, partial(self._send, part), part.cost, self._home(part))
            )
        while tree not in self._sums:
            self._finish(scheduler.next())
        return self._read(self._sums[tree])

    def _note_parents(self, tree: Tree[Any], parts: set[Tree[Any]], depth: int) -> None:
        for half in () if tree in parts else tree.halves:
            self._parents[half] = tree, depth
            self._note_parents(half, parts, depth + 1)

    def _start(self, part: Tree[Any], call: Call) -> None:
        self._parts[call] = part
        self._scheduler.waiting.append(call)

    def _clients(self, part: Tree[Any]) -> list[int]:
        return [c for item in part.items() for c in item.ids] if self._store else []

    def _home(self, part: Tree[Any]) -> str | None:
        """Returns the node that holds most of the part's states."""
        if self._store is None or not self._store.remote_bytes:
            return None
        nodes = Counter(self._store.node_of(client) for client in self._clients(part))
        return max(nodes.keys() - {None}, key=nodes.__getitem__, default=None)

    def _send(self, part: Tree[Any], actor: Any) -> list[Any]:
        store, clients, handles = self._store, self._clients(part), dict[Any, int]()

        def reference(place: Place) -> Any:
            if isinstance(place, ObjectState):
                return handles.setdefault(place.handle, len(handles))
            return place.span if isinstance(place, FileState) else place

        states = None
        if store is not None:
            given = {c: {n: reference(p) for n, p in store.places(c).items()} for c in clients}
            slots = {client: self._file.take() for client in clients} if self._file else {}
            states = TaskStates(given, self._file.path if self._file else None, slots)
            self._slots |= slots
        left = len(clients) if self._leaves_states else 0
        method = actor.total.options(num_returns=2 + left) if left else actor.total
        return method.remote(self._common, pack((part, states)), [*handles], left, *self._lasting)  # type: ignore[no-any-return]

    def _finish(self, done: Done) -> None:
        part, (small_sum, changes) = self._parts.pop(done.call), done.reply
        handle, *handles = done.results
        for place, client in enumerate(self._clients(part) if changes else ()):
            assert self._store is not None
            slot = Slot(self._file, self._slots[client]) if self._file else None
            own = changes[place]
            for name, value in own.items():
                if isinstance(value, Span) and slot:
                    own[name] = FileState(slot, value, done.node)
                elif isinstance(value, int):
                    own[name] = ObjectState(handles[place], name, value, done.node)
            self._store.stage(client, own)
        self._settle(part, _Remote(handle, done.node) if small_sum is None else small_sum)

    def _settle(self, part: Tree[Any], found: Any) -> None:
        """Notes a subtree's sum, and adds it to its sibling's if that is known."""
        self._sums[part] = found
        parent, depth = self._parents.get(part, (None, 0))
        if parent is None or not all(half in self._sums for half in parent.halves):
            return
        first, second = (self._sums.pop(half) for half in parent.halves)
        if depth < _READ_DEPTH or not any(isinstance(each, _Remote) for each in (first, second)):
            self._settle(parent, self._read(first) + self._read(second))
            return
        handles = [
            s.handle if isinstance(s, _Remote) else ray.put(pack(s)) for s in (first, second)
        ]
        send: Callable[[Any], Any] = lambda actor: actor.merge.remote(handles)  # noqa: E731
        self._start(
            parent, Call("merge", send, node=found.node if isinstance(found, _Remote) else None)
        )

    @staticmethod
    def _read(found: Any) -> Any:
        try:
            return unpack(ray.get(found.handle)) if isinstance(found, _Remote) else found
        except ObjectLostError as error:
            raise SumLost from error
