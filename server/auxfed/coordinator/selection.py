"""The best round so far by a validation record, its weights, and when to stop waiting for one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from auxfed.coordinator.state import Record, State
from auxfed.coordinator.store import ClientStore
from auxfed_common.settings.problem import MAX_CLIENTS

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

    def kept_in(self, state: State, before: State, store: ClientStore | None) -> State:
        """Returns the state with the best weights: its own, or those of the state `before`.

        If the clients' models are in `store`, it stages copies of those that have changed.
        """
        saved = int(before.best.get("round", 0))
        if not self.kept or self.kept.round != state.round or saved == state.round:
            return replace(state, best=before.best)
        for client in store.changed_after(saved) if store else ():
            if store and client >= 0 and (row := store.latest(client, store.width)) is not None:
                store.stage([best_key(client)], [row])
        buffers = {_BUFFER + name: value for name, value in state.buffers.items()}
        return replace(state, best={"round": torch.tensor(state.round), "x": state.x, **buffers})

    def best_state(self, state: State) -> State | None:
        """Returns the model of the best round, from the state after the latest."""
        if self.round == state.round:
            return State(state.round, state.x, state.buffers, {}, personal=state.personal)
        if not state.best:
            return None
        round, buffers = (
            int(state.best["round"]),
            {n: state.best[_BUFFER + n] for n in state.buffers},
        )
        return State(round, state.best["x"], buffers, {}, personal=state.personal)


def best_key(client: int) -> int:
    """Returns the key under which a client's state at the best round is stored."""
    return -1 - MAX_CLIENTS - client


def is_model_key(key: int) -> bool:
    """Returns whether a stored state starts with a client's model, as a probe's residuals don't."""
    return key >= 0 or key <= best_key(0)
