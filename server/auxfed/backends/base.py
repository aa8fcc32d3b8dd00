"""What the coordinator asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from torch import Tensor

from aux_opt import Vectors
from auxfed.backends.sums import Tree
from auxfed_common.settings.operation import ExecutionSettings
from auxfed_common.usercode import Bundle

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

LARGE_BYTES = 2**20
"""A smaller model or sum takes less time to send than another call to each worker would."""


class StateLost(Exception):
    """Clients' states went with a worker or a node. The run makes them again, from a checkpoint."""


class RemoteState(ABC):
    """One tensor of a client's state, which has stayed where it was computed."""

    node: str
    nbytes: int
    on_this_machine = False
    in_worker = False
    """Whether it lies in a worker's own memory."""

    @abstractmethod
    def fetch(self) -> Tensor:
        """Returns the tensor, or raises `StateLost` if it has gone."""


Place = Tensor | RemoteState
Places = Mapping[str, Place]


def fetched(places: Places) -> dict[str, Tensor]:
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

    @property
    def homes(self) -> float:
        """How many workers it takes for each client to stay on one, if that would pay."""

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
    """Runs pure functions on hosts, which are made once."""

    device: str
    where: str
    """What the workers run on, in words."""
    workers: int
    """How many are up."""
    is_remote = False
    """Whether all the work is done in other processes."""
    reduction: str | None = None
    """What carries the workers' sums, once clients have a worker each."""
    retries = 0
    """How many tasks have had to run again."""

    def __init__(self, settings: ExecutionSettings, stack: ExitStack) -> None:
        self._settings, self._stack = settings, stack

    @abstractmethod
    def try_out(
        self, make_host: Callable[[str], Any], code: Bundle, task: Callable[[Any], Outcome]
    ) -> Outcome:
        """Before the start, runs one task on a host of its own, where a worker would be."""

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

    def with_states(
        self, function: Callable[[Item, Vectors], Outcome], jobs: Sequence[tuple[Item, Places]]
    ) -> list[Outcome]:
        """Calls the function with each job's item and a client's state, near to where that lies."""
        return [function(item, fetched(places)) for item, places in jobs]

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
