"""What happens around each round of a run: checks, evaluation, saving, observers and recovery."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

from auxfed import signals
from auxfed.backends.base import StateLost
from auxfed.evaluation.selection import UNSCHEDULED
from auxfed.monitor.observer import LiveRun, Observer
from auxfed.runs.phases import Phases
from auxfed.state.run_state import Record, RunState, is_finite
from auxfed.storage.folder import strict
from auxfed.storage.journal import Journal
from auxfed_common.errors import RunError

log = logging.getLogger("auxfed")

_WARNINGS = {
    "skipped": "was left with too few clients for its rule or its threshold, and changed nothing",
    "undone": "blew up and changed nothing, and local.lr: auto has cut η",
    "secure_clipped": "clipped values to aggregation.secure.range, which biases their mean",
    "unmeasured": "got no answer from those who were to measure η",
}


def run_rounds(
    run: LiveRun,
    phases: Phases,
    observers: Sequence[Observer[LiveRun]],
    finish: Callable[[str], None],
) -> str:
    """Runs the remaining rounds, and returns the run's status, after giving it to `finish`.

    If clients' states go with a worker or a node, it makes them again from the last checkpoint.
    """
    journal = run.journal
    start: Callable[[], RunState] = lambda: journal.state  # noqa: E731
    failures, failed_after = 0, journal.rounds
    while True:
        try:
            if status := _replay(start(), run, phases):
                return status
            if not journal.replaying:
                finish(status := _go_on(run, phases, observers))
                return status
        except StateLost:
            journal.replaying = True
            failures = 1 + failures if journal.rounds == failed_after else 1
            failed_after = journal.rounds
            if failures > run.experiment.execution.retries:
                raise RunError(
                    "Workers or nodes keep leaving with clients' state (execution.retries). Those "
                    "that run out of memory end like this"
                ) from None
            log.warning("A worker or a node left with clients' state.")
        start = partial(_rewind, journal)


def _rewind(journal: Journal) -> RunState:
    state = journal.rewind()
    log.warning("Replaying from round %s to %s.", state.round, journal.rounds)
    return state


def _replay(state: RunState, run: LiveRun, phases: Phases) -> str | None:
    """Runs again, unobserved, the recorded rounds after `state`. Returns a status if it is stopped.

    If they end elsewhere than they did, the journal drops them, and is left replaying.
    """
    journal = run.journal
    state = journal.commit(state)  # it may have been evaluated late, and be the best
    while journal.replaying:
        if _is_stopped(run, state):
            return "stopped"
        state, _ = phases.round(state)
        run.backend.between_rounds(run.experiment.rounds - state.round)
        with signals.deferred():
            if state.round == journal.rounds and not journal.confirm(state):
                return None
            state = journal.commit(state)
    return None


def _go_on(
    run: LiveRun,
    phases: Phases,
    observers: Sequence[Observer[LiveRun]],
) -> str:
    """Runs new rounds, and returns the run's status."""
    experiment, journal, warned = run.experiment, run.journal, set[str]()
    while run.state.round < experiment.rounds:
        if journal.selection.exhausted or out_of_time(run, run.state):
            break
        if _is_stopped(run, run.state):
            return "stopped"
        state, record = phases.round(run.state)
        if not is_finite(run.state, state) or _has_blown_up(run, record["local_loss"]):
            return "diverged"
        by_client, is_last = None, state.round == experiment.rounds or out_of_time(run, state)
        if is_last or state.round % experiment.evaluation.every == 0:
            scores, by_client = phases.evaluator(state)(state, is_last)
            record |= scores | unscheduled(run, state)
            if not (run.accountant or math.isfinite(record["train_loss"])):
                return "diverged"
        record = {name: strict(value) for name, value in record.items()}
        journal.commit(state, record, by_client)
        try:
            with signals.deferred():
                journal.save_if_due()
        except StateLost:
            _show(run, record, observers)  # its replay won't be
            raise
        _show(run, record, observers)
        for key in sorted(filter(record.get, _WARNINGS.keys() - warned)):
            warned.add(key)
            message = "Round %s %s. The records of such rounds say %s."
            log.warning(message, state.round, _WARNINGS[key], key)
        if not (is_last or journal.selection.exhausted or _is_stopped(run, state)):
            run.backend.between_rounds(experiment.rounds - state.round)
    return "finished"


def unscheduled(run: LiveRun, state: RunState) -> Record:
    """Returns the mark for an evaluation that a longer run wouldn't have had to select from."""
    off = state.round % run.experiment.evaluation.every
    return {UNSCHEDULED: 1} if off and run.journal.selection.goal else {}


def out_of_time(run: LiveRun, state: RunState) -> bool:
    """Returns whether the simulated clock has reached the run's budget."""
    return state.clock >= (run.experiment.system.budget_seconds or math.inf)


def _is_stopped(run: LiveRun, state: RunState) -> bool:
    return run.stop_requested.is_set() and state.round < run.experiment.rounds


def _show(run: LiveRun, record: Record, observers: Sequence[Observer[LiveRun]]) -> None:
    with run.backend.observed():
        for observer in observers:
            observer.round_done(run, record)


def _has_blown_up(run: LiveRun, local_loss: float | None) -> bool:
    """Returns whether a local loss means divergence. Under privacy no loss may end the run."""
    if run.trial.pipeline.is_private:
        return False
    # Other losses may have no scale, and behind a rule one client's may be anything.
    growth = 1e4 if run.problem.loss.built_in == "cross_entropy" else 1e15
    growth = math.inf if run.trial.pipeline.bounds_clients else growth
    return not abs(local_loss or 0) < growth * max(1, abs(run.plan.info.first_loss))
