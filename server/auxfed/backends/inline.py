"""The backend that runs in this process."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from itertools import islice
from typing import Any

import torch

from auxfed.backends.base import Backend, Item, Outcome, Shared, States, fetched
from auxfed.backends.resources import choose_device, this_machine
from auxfed.backends.sums import Tree, on_host
from auxfed_client.numerics import numerics
from auxfed_common.settings.operation import ExecutionSettings
from auxfed_common.usercode import Bundle

Job = Callable[[Any], Any]
"""A task with its arguments, which takes a host."""


class InlineBackend(Backend):
    """One worker, which takes each task as it comes."""

    workers, where = 1, "this process"

    def __init__(self, settings: ExecutionSettings, stack: ExitStack) -> None:
        super().__init__(settings, stack)
        self.resources = resources = this_machine(settings)
        self.device = choose_device(settings, resources)
        if (
            resources.gpu_problem
            and resources.gpus
            and torch.cuda.current_device() not in resources.gpu_ids
        ):
            stack.enter_context(torch.cuda.device(resources.gpu_ids[0]))

    def try_out(self, make_host: Callable[[str], Any], code: Bundle, task: Job) -> Any:
        with self._numerics():
            return task(make_host(self.device))

    def start(self, make_host: Callable[[str], Any], code: Bundle, useful: int) -> None:
        self.host = make_host(self.device)

    def map(
        self, task: Callable[[Any, Shared, Item], Outcome], shared: Shared, items: Iterable[Item]
    ) -> Iterator[Outcome]:
        remaining = iter(items)
        while some := [*islice(remaining, 1 if self.workers == 1 else 4 * self.workers)]:
            jobs = [partial(_job, task, shared, item) for item in some]
            with self._numerics():
                outcomes = [*self._outcomes(task, jobs, [1] * len(jobs))]
            yield from outcomes

    def total(
        self,
        task: Callable[..., Any],
        shared: Any,
        tree: Tree[Any],
        store: States | None = None,
    ) -> Any:
        def job(item: Any) -> Job:
            states = [] if store is None else [[fetched(store.places(c)) for c in item.ids]]
            return partial(_job, task, shared, item, *states)

        def result(item: Any) -> Any:
            if store is None:
                return next(outcomes)
            outcome, changes = next(outcomes)
            for client, own in zip(item.ids, changes, strict=True):
                store.stage(client, own)
            return outcome

        costs = [leaf.cost for leaf in tree.leaves()]
        outcomes = self._outcomes(task, map(job, tree.items()), costs)
        with self._numerics(), closing(outcomes):
            return on_host(tree.total(result))

    def _outcomes(
        self, task: object, jobs: Iterable[Job], costs: Sequence[float]
    ) -> Generator[Any, None, None]:
        """Runs the task's jobs, and yields their outcomes in order."""
        return (job(self.host) for job in jobs)

    def _numerics(self) -> AbstractContextManager[None]:
        return numerics(self.device, self._settings.threads, self._settings.deterministic)


def _job(task: Callable[..., Any], *arguments: Any) -> Any:
    *given, host = arguments
    return task(host, *given)
