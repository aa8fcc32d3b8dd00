"""What the coordinator asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from torch import Tensor

from auxfed.backends.sums import Tree
from auxfed_common.settings.operation import ExecutionSettings
from auxfed_common.usercode import Bundle

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class StateLost(Exception):
    """A node left with clients' states. The run goes back to a checkpoint, and makes them again."""


class RemoteState(ABC):
    """One tensor of a client's state, which has stayed where it was computed."""

    node: str
    nbytes: int
    on_this_machine = False

    @abstractmethod
    def fetch(self) -> Tensor:
        """Returns the tensor, or raises `StateLost` if the node has gone."""


Place = Tensor | RemoteState


def fetched(places: Mapping[str, Place]) -> dict[str, Tensor]:
    return {name: p.fetch() if isinstance(p, RemoteState) else p for name, p in places.items()}


class States(Protocol):
    """What a backend needs of the clients' states, in one exchange."""

    @property
    def state_bytes(self) -> int:
        """About how many bytes the task may store for a client."""

    @property
    def room(self) -> float:
        """How many more bytes of states this machine may keep in memory."""

    @property
    def remote_bytes(self) -> int: ...

    def places(self, client: int) -> dict[str, Place]:
        """Returns the tensors that the task reads, or their handles. They are read-only."""

    def node_of(self, client: int) -> str | None: ...

    def stage(self, client: int, changes: Mapping[str, Place | None]) -> None: ...


@dataclass(frozen=True)
class TrialTask:
    """A task for a worker, with its trial. Tasks of one `kind` are timed together."""

    function: Callable[..., Any]
    trial: Any = field(compare=False)
    """As `Backend.share` returned it."""
    kind: Hashable = None
    hooked: bool = False
    """Whether it runs a user's hooks, which no other thread may run beside."""

    def __call__(self, worker: Any, *arguments: Any) -> Any:
        return self.function(worker.working_for(self.trial), *arguments)


class Backend(ABC):
    """Runs pure functions on hosts, which are made once and keep nothing between tasks."""

    device: str
    where: str
    """What the workers run on, in words."""
    workers: int
    """How many are up."""
    retries = 0
    """How many tasks have had to run again."""

    def __init__(self, settings: ExecutionSettings, stack: ExitStack) -> None:
        self._settings, self._stack = settings, stack

    @abstractmethod
    def start(self, make_host: Callable[[str], Any], code: Bundle, useful: int) -> None:
        """Makes a host on each worker, from its device. More than `useful` would sit idle."""

    def observed(self) -> AbstractContextManager[object]:
        """Returns what to enter while callbacks run, since they may change what workers read."""
        return nullcontext()

    def between_rounds(self, left: int) -> None:  # noqa: B027
        """Is told how many more rounds there may be."""

    @abstractmethod
    def map(
        self, task: Callable[[Any, Shared, Item], Outcome], shared: Shared, items: Iterable[Item]
    ) -> Iterator[Outcome]:
        """Yields task(host, shared, item) for each item, in order. A few are in flight at once."""

    def share(self, value: Any) -> Any:
        """Returns what to put in tasks in place of a value, so that a worker opens it only once."""
        return value

    def will_resend(self, tensors: Iterable[Tensor]) -> None:  # noqa: B027
        """Promises that these never change, so that `total` needn't copy them again."""

    @abstractmethod
    def total(
        self,
        task: Callable[..., Any],
        shared: Any,
        tree: Tree[Any],
        store: States | None = None,
    ) -> Any:
        """Returns task(host, shared, item), added up along the tree. It may not be written to.

        With a store, the task also takes the states of `item.ids`, and also returns the changes to
        them, which are staged.
        """
