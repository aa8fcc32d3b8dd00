"""The best round so far by a validation record, its weights, and when to stop waiting for one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from auxfed.coordinator.state import Record, State
from auxfed.coordinator.store import ClientStore
from auxfed_common.settings.problem import MAX_CLIENTS

_BUFFER = "buffers/"


@dataclass(frozen=True)
class Goal:
    """The record that picks the best weights."""

    record: str
    higher: bool
    patience: int | None
    """How many evaluations may pass without a gain."""


@dataclass(frozen=True)
class Selection:
    """The best of some records. It follows from them alone, so it is never stored."""

    goal: Goal | None
    round: int | None = None
    value: float | None = None
    waited: int = 0

    @classmethod
    def of(cls, goal: Goal | None, records: Iterable[Record]) -> "Selection":
        selection = cls(goal)
        for record in records if goal else ():
            selection = selection.after(record)
        return selection

    def after(self, record: Record) -> "Selection":
        """Returns it after one more record. A tie, or a null, is no gain."""
        if self.goal is None or self.goal.record not in record:
            return self
        value, sign = record[self.goal.record], 1 if self.goal.higher else -1
        if value is None or (self.value is not None and sign * value <= sign * self.value):
            return replace(self, waited=self.waited + 1)
        return Selection(self.goal, record["round"], value)

    @property
    def exhausted(self) -> bool:
        """Whether the run has waited long enough."""
        return bool(self.goal and self.goal.patience and self.waited >= self.goal.patience)

    def kept_in(self, state: State, before: State, store: ClientStore | None) -> State:
        """Returns the state with the best weights: its own, or those of the state `before`.

        If the clients' models are in `store`, it stages copies of those that have changed.
        """
        saved = int(before.best.get("round", 0))
        if self.round != state.round or saved == state.round:
            return replace(state, best=before.best)
        for client in store.changed_after(saved) if store else ():
            if store and client >= 0 and (row := store.latest(client, store.width)) is not None:
                store.stage([best_key(client)], [row])
        buffers = {_BUFFER + name: value for name, value in state.buffers.items()}
        return replace(state, best={"round": torch.tensor(state.round), "x": state.x, **buffers})


def best_key(client: int) -> int:
    """Returns the key under which a client's state at the best round is stored."""
    return -1 - MAX_CLIENTS - client


def is_model_key(key: int) -> bool:
    """Returns whether a stored state starts with a client's model, as a probe's residuals don't."""
    return key >= 0 or key <= best_key(0)


def best_state(state: State) -> State | None:
    """Returns the model of the best round, as a state."""
    if not state.best:
        return None
    buffers = {name: state.best[_BUFFER + name] for name in state.buffers}
    return State(int(state.best["round"]), state.best["x"], buffers, {}, personal=state.personal)
