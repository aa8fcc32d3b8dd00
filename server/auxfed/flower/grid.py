"""The `Grid` that a `ServerApp` is given."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from auxfed.flower import nodes
from auxfed.flower.wire import Packed, Task

log = logging.getLogger("auxfed")


class RepeatableGrid(Grid):
    """Gives every reply, in the order of the messages. No clock has a say, so nothing times out.

    Messages wait until the server asks for a reply, and then go to `exchange` together.
    """

    def __init__(self, clients: int, exchange: Callable[[Sequence[Task]], list[Message]]) -> None:
        self._clients, self._exchange = clients, exchange
        self._run = Run.create_empty(nodes.RUN)
        self._visits, self._waiting = Counter[int](), list[Task]()
        self._replies: dict[str, tuple[int, Message]] = {}
        """Those that are yet to be pulled, each with its place among all."""
        self._distinct: dict[tuple[object, ...], tuple[Packed, bytes]] = {}
        """The waiting messages' contents with their digests, so that each is hashed once."""
        self._places = count()
        self._lock, self._thread = threading.RLock(), threading.current_thread()
        self._has_warned = False

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return [*range(nodes.node_of(0), nodes.node_of(self._clients))]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Copies each message as it is now, since strategies change and send one record again."""
        names = []
        for message in messages:
            metadata, packed = message.metadata, Packed.of(message.content)
            if not 0 <= (client := nodes.client_of(metadata.dst_node_id)) < self._clients:
                log.warning("There is no node %s, so it gets no message.", metadata.dst_node_id)
                continue
            with self._lock:
                if (key := (packed.header, *map(id, packed.arrays))) not in self._distinct:
                    self._distinct[key] = packed, packed.digest()
                about = metadata.message_type, metadata.group_id, metadata.ttl
                self._waiting.append(
                    task := Task(client, self._visits[client], *about, *self._distinct[key])
                )
                self._visits[client] += 1
            vars(metadata)["_message_id"] = task.name
            names.append(task.name)
        return names

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        wanted = set(message_ids)
        with self._lock:
            self.deliver()
            found = [self._replies.pop(name) for name in wanted if name in self._replies]
        return [reply for _, reply in sorted(found)]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def deliver(self) -> None:
        """Has the clients answer the messages that wait."""
        if threading.current_thread() is not self._thread and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The ServerApp sends messages from threads of its own. If it takes their results "
                "in the order in which they end, the run may not repeat exactly."
            )
        tasks, self._waiting, self._distinct = self._waiting, [], {}
        if tasks:
            for task, reply in zip(tasks, self._exchange(tasks), strict=True):
                self._replies[task.name] = next(self._places), reply
