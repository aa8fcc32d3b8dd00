"""What the coordinator asks of a backend, and the backend that runs in this process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from auxfed.backends.resources import choose_device, this_machine
from auxfed.config.experiment import ExecutionSettings
from auxfed_client.worker import numerics

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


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
            from auxfed.backends.actors import RayBackend

            yield RayBackend(settings, stack, queue)
