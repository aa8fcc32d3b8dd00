"""The backend that runs in this process."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from auxfed.backends.base import Backend, Item, Outcome, Shared, States
from auxfed.backends.resources import choose_device, this_machine
from auxfed.backends.sums import Tree
from auxfed_client.numerics import numerics
from auxfed_common.settings.operation import ExecutionSettings


class InlineBackend(Backend):
    """One worker, which takes each task as it comes."""

    workers = 1

    def __init__(self, settings: ExecutionSettings, stack: ExitStack) -> None:
        super().__init__(settings, stack)
        resources = this_machine(settings)
        self.device = choose_device(settings, resources)
        if (
            resources.gpu_problem
            and resources.gpus
            and torch.cuda.current_device() not in resources.gpu_ids
        ):
            stack.enter_context(torch.cuda.device(resources.gpu_ids[0]))

    def start(self, make_host: Callable[[str], Any], code: Path, useful: int) -> None:
        self._host = make_host(self.device)

    def map(
        self, task: Callable[[Any, Shared, Item], Outcome], shared: Shared, items: Iterable[Item]
    ) -> Iterator[Outcome]:
        for item in items:
            with numerics(self.device, self._settings.threads, self._settings.deterministic):
                outcome = task(self._host, shared, item)
            yield outcome

    def total(
        self,
        task: Callable[..., Any],
        shared: Any,
        tree: Tree[Any],
        store: States | None = None,
    ) -> Any:
        def compute(item: Any) -> Any:
            if store is None:
                return task(self._host, shared, item)
            outcome, changes = task(self._host, shared, item, [*map(store.places, item.ids)])
            for client, own in zip(item.ids, changes, strict=True):
                store.stage(client, own)
            return outcome

        with numerics(self.device, self._settings.threads, self._settings.deterministic):
            return tree.total(compute)
