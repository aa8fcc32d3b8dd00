"""The best round so far by a validation record, its weights, and when to stop waiting for one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from auxfed.state.run_state import Record, RunState
from auxfed.state.store import ClientStore
from auxfed_client.workers.states import BEST, MODELS

_BUFFER = "buffers/"
UNSCHEDULED = "unscheduled"
"""Marks a record that has scores only because it was the last. They count while it still is."""


@dataclass(frozen=True)
class Goal:
    """The record that picks the best weights."""

    record: str
    higher: bool
    patience: int | None
    """How many evaluations may pass without a gain."""


class Best(NamedTuple):
    round: int
    value: float


@dataclass(frozen=True)
class Selection:
    """The best of some records. It follows from them alone, so it is never stored."""

    goal: Goal | None
    kept: Best | None = None
    """The best of the scheduled evaluations, whose weights are kept in the state."""
    last: Best | None = None
    """The latest round, if its evaluation was unscheduled and better."""
    waited: int = 0

    @property
    def best(self) -> Best | None:
        return self.last or self.kept

    @property
    def round(self) -> int | None:
        return self.best.round if self.best else None

    @classmethod
    def of(cls, goal: Goal | None, records: Iterable[Record]) -> "Selection":
        selection = cls(goal)
        for record in records if goal else ():
            selection = selection.after(record)
        return selection

    def after(self, record: Record) -> "Selection":
        """Returns it after one more record. A tie, or a null, is no gain."""
        if self.goal is None or self.goal.record not in record:
            return replace(self, last=None) if self.last else self
        value, sign = record[self.goal.record], 1 if self.goal.higher else -1
        gains = value is not None and not (self.kept and sign * value <= sign * self.kept.value)
        found = Best(record["round"], value) if gains else None
        if UNSCHEDULED in record:
            return replace(self, last=found)
        return Selection(self.goal, found or self.kept, None, 0 if found else self.waited + 1)

    @property
    def exhausted(self) -> bool:
        """Whether the run has waited long enough."""
        return bool(self.goal and self.goal.patience and self.waited >= self.goal.patience)

    def kept_in(self, state: RunState, store: ClientStore) -> RunState:
        """Returns the state with its own weights as the best, if they are.

        It then stages copies of the clients' models that have changed since the last best.
        """
        saved = int(state.best.get("round", 0))
        if not self.kept or self.kept.round != state.round or saved == state.round:
            return state
        for client in {*store.changed_after(saved), *(() if saved else store.clients())}:
            store.stage(client, {BEST + name: t for name, t in store.state(client, MODELS).items()})
        buffers = {_BUFFER + name: value for name, value in state.buffers.items()}
        return replace(state, best={"round": torch.tensor(state.round), "x": state.x, **buffers})

    def best_state(self, state: RunState) -> RunState | None:
        """Returns the model of the best round, from the state after the latest."""
        if self.round == state.round:
            return RunState(state.round, state.x, state.buffers, {}, personal=state.personal)
        if not state.best:
            return None
        round = int(state.best["round"])
        buffers = {n: state.best[_BUFFER + n] for n in state.buffers}
        return RunState(round, state.best["x"], buffers, {}, personal=state.personal)
