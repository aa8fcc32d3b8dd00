"""What the coordinator asks of a backend, and the backend that runs in this process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from auxfed.backends.resources import choose_device, this_machine
from auxfed.backends.sums import Tree
from auxfed.config.experiment import ExecutionSettings
from auxfed_client.workers.worker import numerics

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class StateLost(Exception):
    """A node left with clients' rows. The run goes back to a checkpoint, and makes them again."""


class RemoteState(ABC):
    """A client's row that has stayed on the node that computed it."""

    node: str

    @abstractmethod
    def fetch(self) -> Tensor:
        """Raises `StateLost` if the node has gone."""


class StateStore(Protocol):
    """What a backend needs of the clients' state."""

    width: int
    dtype: torch.dtype
    state_bytes: int
    in_memory: int
    """How many rows this machine may keep in memory."""
    most_states: int

    @property
    def held(self) -> int: ...

    def place(self, client: int) -> Tensor | RemoteState | None: ...

    def node_of(self, client: int) -> str | None: ...

    def stage(self, clients: Sequence[int], rows: Iterable[Tensor | RemoteState]) -> None: ...


class Backend(ABC):
    """Runs pure functions on hosts, which are made once and keep nothing between tasks."""

    device: str
    workers: int
    """How many are up."""
    retries = 0
    """How many tasks have had to run again."""

    def __init__(self, settings: ExecutionSettings, stack: ExitStack) -> None:
        self._settings, self._stack = settings, stack

    @abstractmethod
    def start(self, make_host: Callable[[str], Any], code: Path, useful: int) -> None:
        """Makes a host on each worker, from its device. More than `useful` would sit idle."""

    @abstractmethod
    def map(
        self, task: Callable[[Any, Shared, Item], Outcome], shared: Shared, items: Iterable[Item]
    ) -> Iterator[Outcome]:
        """task(host, shared, item) for each item, in order. Only a few are in flight at a time."""

    @abstractmethod
    def total(
        self,
        task: Callable[..., Any],
        shared: Any,
        tree: Tree[Any],
        store: StateStore | None = None,
    ) -> Any:
        """Returns task(host, shared, item), added up along the tree. It may not be written to.

        With a store, the task also takes the rows of `item.ids`, and also returns their new ones,
        which are staged.
        """


class InlineBackend(Backend):
    workers = 1

    def __init__(self, settings: ExecutionSettings, stack: ExitStack) -> None:
        super().__init__(settings, stack)
        self.device = choose_device(settings, this_machine())

    def start(self, make_host: Callable[[str], Any], code: Path, useful: int) -> None:
        self.host = make_host(self.device)

    def map(
        self, task: Callable[[Any, Shared, Item], Outcome], shared: Shared, items: Iterable[Item]
    ) -> Iterator[Outcome]:
        for item in items:
            with numerics(self.device, self._settings.threads, self._settings.deterministic):
                outcome = task(self.host, shared, item)
            yield outcome

    def total(
        self,
        task: Callable[..., Any],
        shared: Any,
        tree: Tree[Any],
        store: StateStore | None = None,
    ) -> Any:
        def compute(item: Any) -> Any:
            if store is None:
                return task(self.host, shared, item)
            outcome, rows = task(self.host, shared, item, [store.place(c) for c in item.ids])
            store.stage(item.ids, rows)
            return outcome

        with numerics(self.device, self._settings.threads, self._settings.deterministic):
            return tree.total(compute)


@contextmanager
def open_backend(settings: ExecutionSettings, queue: int = 2) -> Iterator[Backend]:
    """Checks that the machines can do what is asked. Whatever then starts is ended on leaving.

    A worker is sent `queue` tasks at a time. With two it never waits for the coordinator, and with
    one no task waits behind a long one.
    """
    with ExitStack() as stack:
        if settings.backend == "inline":
            yield InlineBackend(settings, stack)
        else:
            from auxfed.backends.ray_backend import RayBackend

            yield RayBackend(settings, stack, queue)
