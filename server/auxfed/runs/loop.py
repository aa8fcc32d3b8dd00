"""What happens around each round of a run: checks, evaluation, saving, observers and recovery."""

import logging
import math
from collections.abc import Sequence

from auxfed import signals
from auxfed.backends.base import StateLost
from auxfed.coordinator.client_scores import ClientScores
from auxfed.coordinator.evaluation import Evaluator
from auxfed.coordinator.rounds import Coordinator
from auxfed.coordinator.selection import UNSCHEDULED
from auxfed.coordinator.state import Record, State, is_finite
from auxfed.coordinator.store import ClientStore
from auxfed.monitor.observer import LiveRun, Observer
from auxfed.storage.folder import strict
from auxfed_client.workers.job import Job
from auxfed_common.errors import RunError

log = logging.getLogger("auxfed")

_MISHAPS = {
    "skipped": "was left with too few clients for its rule, and changed nothing",
    "undone": "blew up and changed nothing, and local.lr: auto has cut η",
    "unmeasured": "got no answer from those who were to measure η",
}


def run_rounds(
    run: LiveRun, coordinator: Coordinator, evaluate: Evaluator, observers: Sequence[Observer]
) -> str:
    """Runs the remaining rounds, and returns the run's status.

    If a node leaves with clients' states, it goes back to the last checkpoint to make them again.
    """
    start, failures, failed_after = run.state, 0, run.log.rounds
    while True:
        try:
            if status := _run_from(start, run, coordinator, evaluate, observers):
                return status
        except StateLost:
            run.log.replaying = True
            failures = 1 + failures if run.log.rounds == failed_after else 1
            failed_after = run.log.rounds
            if failures > run.experiment.execution.retries:
                message = "Nodes keep leaving with clients' state (execution.retries)"
                raise RunError(message) from None
            log.warning("A node left with clients' state.")
        coordinator.store.clear()
        start = run.log.rewind()
        log.warning("Replaying from round %s.", start.round)


def _run_from(
    start: State,
    run: LiveRun,
    coordinator: Coordinator,
    evaluate: Evaluator,
    observers: Sequence[Observer],
) -> str | None:
    """Runs the rounds after `start`. Those already recorded are replayed, unobserved.

    Returns the run's status, or None if the replay went elsewhere, and must be recorded anew.
    """
    experiment, warned = run.experiment, set[str]()
    run.log.replaying = start.round < run.log.rounds
    models = coordinator.store if run.job.has_personal_models else None
    before = keep_if_best(run, start, coordinator.store)  # it may have been evaluated late
    if not run.log.replaying:
        run.state = before
    if status := _ending(run, start):
        return status
    for state, record in coordinator.rounds(start, experiment.rounds):
        if state.round <= run.log.rounds:
            before = state = run.log.selection.kept_in(state, before, models)
        if state.round == run.log.rounds:  # the replay has caught up
            with signals.deferred():
                if not run.log.confirm(state):
                    return None
                coordinator.store.commit(state.round)
                run.state, run.log.replaying = state, False
        elif state.round > run.log.rounds:
            if not is_finite(run.state, state) or _has_blown_up(run.job, record["local_loss"]):
                return "diverged"
            by_client = None
            is_last = state.round == experiment.rounds or out_of_time(run, state)
            if is_last or state.round % experiment.evaluation.every == 0:
                scores, by_client = evaluate(state)
                record |= scores | unscheduled(run, state)
                if not (run.accountant or math.isfinite(record["train_loss"])):
                    return "diverged"
            record = {name: strict(value) for name, value in record.items()}
            before = state = run.log.selection.after(record).kept_in(state, before, models)
            _keep(run, coordinator, state, record, by_client, observers)
            for key in sorted(record.keys() & _MISHAPS.keys() - warned):
                warned.add(key)
                message = "Round %s %s. The records of such rounds say %s."
                log.warning(message, state.round, _MISHAPS[key], key)
        if status := _ending(run, state):
            return status
    return "finished"


def keep_if_best(run: LiveRun, state: State, store: ClientStore) -> State:
    """Returns a committed state, with its own weights as the best if the records say so."""
    with signals.deferred():
        models = store if run.job.has_personal_models else None
        state = run.log.selection.kept_in(state, state, models)
        store.commit(state.round)
    return state


def unscheduled(run: LiveRun, state: State) -> Record:
    """Returns the mark for an evaluation that a longer run wouldn't have had to select from."""
    off = state.round % run.experiment.evaluation.every
    return {UNSCHEDULED: 1} if off and run.log.selection.goal else {}


def out_of_time(run: LiveRun, state: State) -> bool:
    """Returns whether the simulated clock has reached the run's budget."""
    return state.clock >= (run.experiment.system.budget_seconds or math.inf)


def _ending(run: LiveRun, state: State) -> str | None:
    """Returns the status of a run that is to end before its last round."""
    if (run.log.selection.exhausted or out_of_time(run, state)) and not run.log.replaying:
        return "finished"
    return (
        "stopped" if run.stop_requested.is_set() and state.round < run.experiment.rounds else None
    )


def _keep(
    run: LiveRun,
    coordinator: Coordinator,
    state: State,
    record: Record,
    by_client: ClientScores | None,
    observers: Sequence[Observer],
) -> None:
    """Makes a round count, writes a checkpoint if one is due, and shows it to the observers."""
    with signals.deferred():  # in all three places, or in none
        coordinator.store.commit(state.round)
        run.state = state
        if by_client:
            run.log.add_client_scores(by_client)
        run.log.add(state, record)
    try:
        with signals.deferred():
            run.log.save_if_due(state)
    except StateLost:
        _show(run, record, observers)  # its replay won't be
        raise
    _show(run, record, observers)


def _show(run: LiveRun, record: Record, observers: Sequence[Observer]) -> None:
    for observer in observers:
        observer.round_done(run, record)


def _has_blown_up(job: Job, local_loss: float | None) -> bool:
    """Returns whether a local loss means divergence. Under privacy no loss may end the run."""
    if job.pipeline.is_private:
        return False
    growth = 1e4 if job.loss.built_in == "cross_entropy" else 1e15  # others may have no scale
    growth = math.inf if job.pipeline.bounds_clients else growth  # one client's may be anything
    return not abs(local_loss or 0) < growth * max(1, abs(job.traits.first_loss))
