"""A run's coordinator and its evaluator, which follow what the clients hold in each phase."""

from bisect import bisect_right
from collections.abc import Collection

from auxfed.backends.base import Backend
from auxfed.evaluation.evaluator import Evaluator
from auxfed.network.dispatch import Usage
from auxfed.preparation.setup import Setup
from auxfed.state.run_state import Record, RunState
from auxfed.state.store import ClientStore


class Phases:
    """Gives each round to its phase's coordinator. A run without `data.phases` has one phase."""

    def __init__(
        self, setup: Setup, store: ClientStore, backend: Backend, measured: Collection[str]
    ) -> None:
        self.usage, self._setup = Usage(), setup
        self._starts = [*setup.problem.phases] or [1]
        self._coordinators = {
            start: setup.during(start).coordinator(store, backend, measured, self.usage)
            for start in self._starts
        }
        self._latest: dict[int, Evaluator] = {}
        """The evaluator that was last asked for, by its phase."""

    def round(self, state: RunState) -> tuple[RunState, Record]:
        """Runs the round after `state`."""
        return self._coordinators[self._start_of(state.round + 1)].round(state)

    def evaluator(self, state: RunState) -> Evaluator:
        """Returns what measures a state, on the examples of the round that made it."""
        if (start := self._start_of(max(1, state.round))) not in self._latest:
            self._latest = {start: self._new_evaluator(start)}
        return self._latest[start]

    def _start_of(self, round: int) -> int:
        return self._starts[bisect_right(self._starts, round) - 1]

    def _new_evaluator(self, start: int) -> Evaluator:
        setup = self._setup.during(start)
        dispatcher = self._coordinators[start].dispatcher
        return Evaluator(dispatcher, setup.experiment.evaluation, setup.held_out())
