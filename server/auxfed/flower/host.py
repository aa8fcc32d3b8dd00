"""A worker's end: it answers messages with the app's `ClientApp`."""

import gc
import logging
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from auxfed.backends.allocator import release_freed_memory
from auxfed.flower import caches, code, nodes
from auxfed.flower.arrays import read_quickly
from auxfed.flower.imports import Imports
from auxfed.flower.wire import Outcome, Packed, Task
from auxfed_client.randomness import Purpose, derive, seed_globals

log = logging.getLogger("auxfed")

Job = tuple[Task, Packed | None]
"""A task, with its client's state."""


@dataclass(frozen=True)
class Trial:
    """What a worker needs to know of a run."""

    component: str
    clients: int
    seed: int
    run_config: dict[str, Any]
    code: dict[str, str]
    """A fingerprint of each of the app's modules."""


Shared = tuple[Trial, dict[bytes, Packed]]
"""A trial, and by digest the contents that several tasks have, which travel without them."""


def allow_any_operation() -> None:
    """Has torch warn of a GPU's operation that can't repeat exactly, where it would refuse it."""
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True, warn_only=True)


class Host:
    """Runs one trial's clients at a time. By default the app's folder is first on `sys.path`."""

    def __init__(self, device: str, folder: Path | None = None) -> None:
        self._device, self._folder = torch.device(device), folder or Path(sys.path[0])
        self._trial: Trial | None = None

    def load(self, trial: Trial) -> None:
        """Imports the app anew, so that nothing is left of another trial."""
        nodes.enter_run()
        self._trial, self._imports = trial, Imports(self._folder)
        self._watched: set[str] = set()
        self._caches: caches.Caches = {}
        with self._imports.active():
            self._import(trial)
        gc.collect()  # the last trial's modules may hold its data

    def answer(self, shared: Shared, jobs: Sequence[Job]) -> list[tuple[Outcome, float]]:
        """Returns each job's outcome, and the seconds that it took."""
        trial, contents = shared
        if repr(trial) != repr(self._trial):  # 1 and 1.0 are equal, and NaN isn't itself
            self.load(trial)
        outcomes = []
        with self._imports.active(), read_quickly():
            for task, state in jobs:
                began = time.perf_counter()
                task = replace(task, content=contents.get(task.digest, task.content))
                outcomes.append((self._answer(trial, task, state), time.perf_counter() - began))
        return outcomes

    def _import(self, trial: Trial) -> None:
        code.check_unedited(self._folder, trial.code)
        self._imports.forget()
        seed_globals(derive(trial.seed, Purpose.FLOWER), self._device)
        self._app = self._imports.load(trial.component, ClientApp)

    def _answer(self, trial: Trial, task: Task, state: Packed | None) -> Outcome:
        if forgets := None in self._caches.values():
            self._import(trial)
        for empty in filter(None, self._caches.values()):
            empty()
        seed_globals(derive(trial.seed, Purpose.FLOWER, task.client, task.visit), self._device)
        if forgets or task.kind in self._watched:
            return self._call(trial, task, state)
        self._watched.add(task.kind)
        with caches.watching(self._imports) as found:
            outcome = self._call(trial, task, state)
        for name in found.keys() - self._caches.keys():
            log.warning(
                "The app fills %s once, by drawing from a global random generator. So that the "
                "result doesn't depend on the workers, %s anew for each message, as in a "
                "deployment. If that is slow, give that code a generator of its own.",
                *(name, "it is filled" if found[name] else "the ClientApp is imported"),
            )
        self._caches = found | self._caches
        release_freed_memory()  # a first task loads data, and frees much that no later one needs
        return outcome

    def _call(self, trial: Trial, task: Task, state: Packed | None) -> Outcome:
        context = Context(
            run_id=nodes.RUN,
            node_id=nodes.node_of(task.client),
            node_config={"partition-id": task.client, "num-partitions": trial.clients},
            state=state.records() if state else RecordDict(),
            run_config=dict(trial.run_config),
        )
        message = nodes.message(task)
        try:
            with torch.enable_grad():  # which also undoes a `set_grad_enabled`
                allow_any_operation()
                reply = self._app(message, context)
            if not isinstance(reply, Message):
                raise TypeError(f"The ClientApp returned {type(reply).__name__}, not a Message")
            state = Packed.of(context.state)
            if reply.has_error():
                return Outcome(None, (reply.error.code, reply.error.reason), state)
            return Outcome(Packed.of(reply.content), None, state)
        except (Exception, SystemExit) as error:
            reason = f"{type(error)}:<'{error}'>"  # as a SuperNode words it
            trace = "".join(traceback.format_exception(error))
            return Outcome(None, (ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), trace=trace)
