"""One exchange on a pool of workers: its tasks, the merging of their sums, and clients' states.

Large sums and states stay in Ray's object store, on the node that made them. Workers merge the sums
among themselves, and the coordinator reads only the last few. Where each client has a worker, both
stay on the workers' devices instead.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import ObjectLostError

from auxfed.backends import sums
from auxfed.backends.actor import INLINE_BYTES, Apart, SumLost, TaskStates, size_of
from auxfed.backends.base import States
from auxfed.backends.collective import Held
from auxfed.backends.lasting import Lasting
from auxfed.backends.payloads import pack, unpack
from auxfed.backends.residence import Residence
from auxfed.backends.scheduler import Call, Done, Scheduler
from auxfed.backends.sent_states import ObjectState, as_given
from auxfed.backends.shared_memory import FileState, Slot, Span, StateFile
from auxfed.backends.shelf import Key
from auxfed.backends.sums import Tree

_READ_DEPTH, _READ_BYTES = 2, 2**24
"""The coordinator adds up the top of the tree, to this depth, unless the sums are larger."""
_TASK_SECONDS = 0.25
"""Longer work is cut into more tasks, so that a slow worker takes fewer of them."""
_MOST_TASKS_EACH = 4
_TASK_BYTES = 256 * 2**20
"""A task's clients have at most this much state."""


@dataclass
class _Remote:
    """A partial sum that the coordinator hasn't read."""

    handle: Any
    node: str
    nbytes: int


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
        self._common = ray.put(common) if size_of(common) >= INLINE_BYTES else common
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
        return self._await(tree)

    def _await(self, tree: Tree[Any]) -> Any:
        while tree not in self._sums:
            self._finish(self._scheduler.next())
        return self._read(self._sums[tree])

    def _note_parents(self, tree: Tree[Any], parts: set[Tree[Any]], depth: int) -> None:
        for half in () if tree in parts else tree.halves:
            self._parents[half] = tree, depth
            self._note_parents(half, parts, depth + 1)

    def _start(self, part: Tree[Any], call: Call) -> None:
        self._parts[call] = part
        self._scheduler.submit(call)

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

        states = None
        if store is not None:
            given = {client: as_given(store.places(client), actor, handles) for client in clients}
            slots = {client: self._file.take() for client in clients} if self._file else {}
            states = TaskStates(given, self._file.path if self._file else None, slots)
            self._slots |= slots
        left = len(clients) if self._leaves_states else 0
        method = actor.total.options(num_returns=2 + left) if left else actor.total
        work = pack(self._work(part, states))
        return method.remote(self._common, work, [*handles], left, *self._lasting)  # type: ignore[no-any-return]

    def _work(self, part: Tree[Any], states: TaskStates | None) -> tuple[Any, ...]:
        return part, states

    def _stage(self, client: int, changes: dict[str, Any], done: Done) -> None:
        assert self._store is not None
        self._store.stage(client, changes)

    def _finish(self, done: Done) -> None:
        part, (found, changes) = self._parts.pop(done.call), done.reply
        handle, *handles = done.results
        for place, client in enumerate(self._clients(part) if changes else ()):
            slot = Slot(self._file, self._slots[client]) if self._file else None
            own = changes[place]
            for name, value in own.items():
                if isinstance(value, Span) and slot:
                    own[name] = FileState(slot, value, done.node)
                elif isinstance(value, int):
                    own[name] = ObjectState(handles[place], name, value, done.node)
            self._stage(client, own, done)
        is_apart = isinstance(found, Apart)
        self._settle(part, _Remote(handle, done.node, found.nbytes) if is_apart else found)

    def _settle(self, part: Tree[Any], found: Any) -> None:
        """Notes a subtree's sum, and adds it to its sibling's if that is known."""
        self._sums[part] = found
        parent, depth = self._parents.get(part, (None, 0))
        if parent is None or not all(half in self._sums for half in parent.halves):
            return
        first, second = (self._sums.pop(half) for half in parent.halves)
        sizes = [each.nbytes for each in (first, second) if isinstance(each, _Remote)]
        if not sizes or (depth < _READ_DEPTH and max(sizes) < _READ_BYTES):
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


class ResidentExchange(Exchange):
    """Runs each chunk on a worker of its own, where its clients' states then stay.

    `failures` is how often the task has lost a worker since it last ended.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        task: Any,
        shared: Any,
        store: States,
        lasting: Lasting,
        residence: Residence,
        failures: int,
    ) -> None:
        super().__init__(scheduler, task, shared, store, False, None, lasting)
        self._residence, self._failures, self._places = residence, failures, store.places
        residence.exchanges += 1

    def total(self, tree: Tree[Any]) -> Any:
        residence, parts = self._residence, [*tree.leaves()]
        homes = residence.homes(
            [[p for c in self._clients(part) for p in self._places(c).values()] for part in parts]
        )
        ranks = residence.ranks(homes) if len(parts) > 1 else None
        self._ranks = dict(zip(parts, ranks or (), strict=False))
        self._note_parents(tree, set(parts), 0)
        for part, home in zip(parts, homes, strict=True):
            send = partial(self._send, part)
            self._start(part, Call(self._task, send, part.cost, failures=self._failures, home=home))
        answers = self._await(tree)
        held = {name: total for name, total in answers.sent.sums.items() if isinstance(total, Held)}
        return answers.with_sums(answers.sent.sums | residence.reduce(held)) if held else answers

    def _work(self, part: Tree[Any], states: TaskStates | None) -> tuple[Any, ...]:
        assert states and part.item
        staying = replace(states, exchange=self._residence.exchanges, rank=self._ranks.get(part))
        return replace(part, item=replace(part.item, resident=True)), staying

    def _stage(self, client: int, changes: dict[str, Any], done: Done) -> None:
        for name, value in changes.items():
            if isinstance(value, Key) and done.call.home:
                changes[name] = self._residence.note(done.call.home, value)
        super()._stage(client, changes, done)
