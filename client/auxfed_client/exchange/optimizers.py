"""The local optimizers of a group's descents in one task, and what the clients keep of them."""

from dataclasses import replace

from torch import Tensor

from auxfed_client.engines.optimizers import LocalOptimizer
from auxfed_client.engines.own_optimizer import OWN, OwnOptimizer
from auxfed_client.exchange.groups import Group
from auxfed_client.exchange.messages import visit_seeds
from auxfed_client.randomness import Purpose
from auxfed_client.workers.states import optimizer_name
from auxfed_common.errors import InputError


class Optimizers:
    """One for each descent, or one for all of them in a task that takes a part of the steps."""

    def __init__(self, group: Group) -> None:
        self._group, self._trial, self._descents = group, group.worker.trial, 0
        self._made: dict[int, LocalOptimizer] = {}
        request, keeps = group.request, self._trial.local.state == "keep"
        self._stores = request.task.function != "personalise" and (keeps or bool(request.steps))
        self._resumes = self._stores and (keeps or bool(request.steps and request.steps.start))

    def upcoming(self) -> LocalOptimizer:
        """Returns the next descent's optimizer, whose state may still be changed."""
        if self._descents not in self._made:
            self._made[self._descents] = self._new(self._descents)
        return self._made[self._descents]

    def next(self, lr: float | Tensor | None = None) -> LocalOptimizer:
        """Returns the next descent's optimizer, with the round's η or this one."""
        optimizer = self.upcoming()
        if not self._group.request.steps:
            if not (self._stores and optimizer.own):
                del self._made[self._descents]
            self._descents += 1
        return optimizer if lr is None else replace(optimizer, lr=lr)

    def store(self) -> None:
        """Stores the state of the user's optimizers. The transforms write theirs in place."""
        for number, optimizer in self._made.items() if self._stores else ():
            for place, own in enumerate(optimizer.own):
                self._group.states.assign(place, {optimizer_name(OWN, number): own.state()})

    def _new(self, number: int) -> LocalOptimizer:
        group, worker, recipe = self._group, self._group.worker, self._trial.optimizer
        widths, zero = recipe.state_widths(worker.problem.layout.size), worker.tensor(0)
        descents = self._trial.algorithm.descents
        if self._trial.local.state == "keep" and (widths or recipe.own) and number >= descents:
            raise InputError(
                "local.state: keep stores an optimizer for each descent, and the algorithm takes "
                f"more than its `descents`, {descents}"
            )
        state, own = {}, []
        for name, width in widths.items():
            if self._resumes:
                state[name] = group.states.rows(optimizer_name(name, number), zero.expand(width))
            else:
                state[name] = zero.new_zeros(len(group.ids), width)
                if self._stores:
                    group.states.write(optimizer_name(name, number), state[name])
        if recipe.own:
            seeds = visit_seeds(group.request.seed, Purpose.OPTIMIZER, group.visits, number)
            for seed, stored in zip(
                seeds, group.states.read(optimizer_name(OWN, number)), strict=True
            ):
                stored = stored if self._resumes else None
                own.append(OwnOptimizer(recipe.own, worker.lent.network, stored, seed))
        return LocalOptimizer(recipe.transforms, group.lr, state, own)
