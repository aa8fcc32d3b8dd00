"""What the coordinator asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from auxfed.backends.sums import Tree
from auxfed_common.settings.operation import ExecutionSettings

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class StateLost(Exception):
    """A node left with clients' states. The run goes back to a checkpoint, and makes them again."""


class RemoteState(ABC):
    """A client's state that has stayed on the node that computed it."""

    node: str

    @abstractmethod
    def fetch(self) -> Tensor:
        """Returns the state, or raises `StateLost` if the node has gone."""


class StateStore(Protocol):
    """What a backend needs of the clients' state."""

    width: int
    dtype: torch.dtype
    state_bytes: int
    in_memory: int
    """How many states this machine may keep in memory."""
    most_states: int

    @property
    def remote(self) -> int: ...

    def place(self, client: int) -> Tensor | RemoteState | None: ...

    def node_of(self, client: int) -> str | None: ...

    def stage(self, clients: Sequence[int], states: Iterable[Tensor | RemoteState]) -> None: ...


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
        """Yields task(host, shared, item) for each item, in order. A few are in flight at once."""

    def will_resend(self, tensors: Iterable[Tensor]) -> None:  # noqa: B027
        """Promises that these never change, so that `total` needn't copy them again."""

    @abstractmethod
    def total(
        self,
        task: Callable[..., Any],
        shared: Any,
        tree: Tree[Any],
        store: StateStore | None = None,
    ) -> Any:
        """Returns task(host, shared, item), added up along the tree. It may not be written to.

        With a store, the task also takes the states of `item.keys`, and also returns their new
        ones, which are staged.
        """
