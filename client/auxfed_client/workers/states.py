"""What clients keep between rounds: tensors by name, each with its own shape and type."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from aux_opt import Vectors
from auxfed_client import baton
from auxfed_client.hooks.memory import same
from auxfed_client.workers.problem import Problem
from auxfed_client.workers.trial import Trial

PERSONAL, OWN_MODEL = "model/personal", "model/own"
MODELS, ALGORITHM, PROBE_RESIDUALS, BEST = "model/", "algorithm/", "probe residual/", "best/"
"""How the names of each kind start. The last are the models of the best round."""
NODE = "node/"
"""How the names start of what a graph's node keeps as its own coordinator."""
STREAM = "stream"
"""How many examples a client has taken from its stream."""

Changes = dict[str, Tensor | None]
"""A client's new tensors. None removes one."""


def optimizer_name(name: str, descent: int) -> str:
    return f"optimizer/{descent}/{name}"


def residual_name(channel: str) -> str:
    """Returns the name of a channel's residual, in a client's state or the coordinator's."""
    return f"residual/{channel}"


def algorithm_state(problem: Problem, trial: Trial) -> Vectors:
    """Returns the first values of the algorithm's `client_state`. They may not be written to."""
    declared, dtype = trial.algorithm.client_state, problem.model.dtype
    if not isinstance(declared, Mapping):
        return dict.fromkeys(declared, torch.zeros((), dtype=dtype).expand(problem.size))
    return {
        name: first if isinstance(first, Tensor) else torch.tensor(first, dtype=dtype)
        for name, first in declared.items()
    }


def declared_sizes(problem: Problem, trial: Trial) -> dict[str, int]:
    """Returns the bytes of each tensor that a client is known to keep, once it has trained."""
    pipeline, algorithm = trial.pipeline, trial.algorithm
    descents = range(algorithm.descents if trial.stores_optimizer else 0)
    guess = {"estimate": 2 * problem.layout.size}  # a user's optimizer declares no sizes
    widths = guess if trial.optimizer.own else trial.optimizer.state_widths(problem.layout.size)
    moments = widths.items()
    points = algorithm.probe.points if algorithm.probe and pipeline.probe.keeps_residual else 0
    word = problem.model.dtype.itemsize
    sizes = {
        STREAM: torch.int64.itemsize * trial.step_sampler.stream,
        PERSONAL: word * problem.personal.width,
        OWN_MODEL: word * problem.whole_model.width * trial.has_own_models,
        **{ALGORITHM + name: t.nbytes for name, t in algorithm_state(problem, trial).items()},
        **{optimizer_name(name, n): word * width for n in descents for name, width in moments},
        **{
            residual_name(n): word * r.size
            for n, r in pipeline.channels.items()
            if r.keeps_residual
        },
        **{f"{PROBE_RESIDUALS}{point}": word * problem.size for point in range(points)},
    }
    return {name: size for name, size in sizes.items() if size}


_LARGE = 2**21
"""Copying more bytes than this repays passing the baton to another thread."""


class ClientStates:
    """The states of a group of clients, during one task. `stored` is never written to."""

    def __init__(self, stored: Sequence[Vectors], device: torch.device) -> None:
        self.stored, self._device = stored, device
        self._rows: Vectors = {}
        self._firsts: Vectors = {}
        self._singles: list[Changes] = [{} for _ in stored]

    def read(self, name: str) -> list[Tensor | None]:
        """Returns each client's tensor as it was before the task, if it had one."""
        return [state.get(name) for state in self.stored]

    def rows(self, name: str, first: Tensor) -> Tensor:
        """Returns a row for each client, to be changed in place. A new client has the `first`."""
        if name not in self._rows:
            rows = first.new_empty(len(self.stored), *first.shape, device=self._device)
            with baton.passed_on() if rows.nbytes > _LARGE else nullcontext():
                for row, kept in zip(rows, self.read(name), strict=True):
                    row.copy_(first if kept is None else kept)
            self._rows[name], self._firsts[name] = rows, first
        return self._rows[name]

    def write(self, name: str, rows: Tensor) -> None:
        self._rows[name] = rows

    def single(self, client: int, name: str, first: Tensor) -> Tensor:
        """Returns one client's tensor, to be changed in place."""
        if (own := self._singles[client].get(name)) is None:
            own = self.stored[client].get(name, first).to(self._device, copy=True)
            self._singles[client][name] = own
        return own

    def assign(self, client: int, changes: Changes) -> None:
        self._singles[client] |= changes

    def current(self, client: int, prefix: str) -> Vectors:
        """Returns copies of those of a client's single tensors whose names start so, in order."""
        every = {**self.stored[client], **self._singles[client]}
        return {
            name: value.to(self._device, copy=True)
            for name, value in sorted(every.items())
            if name.startswith(prefix) and value is not None
        }

    def changes(self, only_new: bool, on_host: bool) -> list[Changes]:
        """Returns what each client is to store, perhaps without what it only read."""
        device = torch.device("cpu") if on_host else self._device
        tables = {name: rows.detach().to(device) for name, rows in self._rows.items()}
        changes: list[Changes] = [
            {name: None if value is None else value.to(device) for name, value in singles.items()}
            | {name: rows[client] for name, rows in tables.items()}
            for client, singles in enumerate(self._singles)
        ]
        for own, stored in zip(changes, self.stored, strict=True):
            for name in tables if only_new else ():
                before = stored.get(name, self._firsts.get(name))
                if same(own[name], before if before is None else before.to(device)):
                    del own[name]
        return changes
