"""A run from start to end: set up, play the rounds, and save whatever happens."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial

from auxfed import signals
from auxfed.backends.base import Outcome, StateLost, open_backend
from auxfed.backends.pool import coordinating
from auxfed.config.experiment import Experiment
from auxfed.coordinator.chunks import chunk_count, chunked
from auxfed.coordinator.evaluation import Evaluator
from auxfed.coordinator.rounds import Coordinator
from auxfed.coordinator.state import State, is_finite
from auxfed.monitor.observer import LiveRun, Observer
from auxfed.preparation.data import Objects
from auxfed.preparation.kernels import with_kernels
from auxfed.preparation.setup import prepare
from auxfed.preparation.store import open_store
from auxfed.runs import metadata as run_facts
from auxfed.runs.progress import FolderJournal, Journal
from auxfed.runs.result import Result
from auxfed.storage.folder import RunFolder, strict
from auxfed_client.data.examples import Data
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import DivergedError, RunError

log = logging.getLogger("auxfed")


def run_experiment(
    experiment: Experiment,
    objects: Objects,
    folder: RunFolder | None,
    observers: Sequence[Observer],
    earlier: dict[str, object] | None = None,
    allow_changes: bool = False,
    data: Data | None = None,
) -> Result:
    """`earlier` is the run.json of a run to resume, whose folder the caller has locked."""
    out = folder.path if folder else None
    with coordinating(experiment) as code, ExitStack() as stack:
        setup = prepare(experiment.override({"code": code}), objects, data, bool(earlier))
        store = stack.enter_context(closing(open_store(setup, out)))
        watchers = stack.enter_context(ExitStack())  # they outlast the workers
        backend = stack.enter_context(open_backend(experiment.execution))
        older = earlier is not None and "kernels" not in earlier
        setup = chunked(with_kernels(setup, backend.device, older), backend.device)
        experiment = setup.experiment

        journal = Journal(setup)
        if folder:
            metadata = run_facts.describe(setup, objects, code, backend.device)
            if earlier:
                run_facts.check_same_run(earlier, metadata, allow_changes)
            else:
                stack.enter_context(folder.locked())
                folder.check_unused()
            journal = FolderJournal(setup, folder, store, metadata)
        run = LiveRun(setup, backend, journal, out, setup.first_state)
        for observer in observers:
            watchers.enter_context(observer.watching(run))
        run.state = journal.open()
        try:
            for observer in observers:
                observer.started(run)
            if run.state.round < experiment.rounds:
                backend.start(partial(Worker, setup.job), code, chunk_count(setup))
            run.status = _play(run, Coordinator(setup, store, backend), observers)
        except BaseException as error:
            run.status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
            raise
        finally:
            with signals.deferred():
                journal.close(run.state, run.status)
        model, job = setup.model_at(run.state), setup.job
    result = Result(
        model, experiment, run.status, run.out, job.data.classes, job.scaling, journal.records
    )
    if run.status == "diverged":
        raise DivergedError(_advice(experiment, run.state), result)
    return result


def _play(run: LiveRun, coordinator: Coordinator, observers: Sequence[Observer]) -> str:
    """Plays the remaining rounds, and says how that ended."""
    setup, experiment = run.setup, run.setup.experiment
    evaluate, recovered = Evaluator(setup, run.backend), partial(_recovered, run, coordinator)
    # A loss can explode and stay finite. Cross-entropy has a scale, and other losses may not.
    growth = 1e4 if setup.job.loss.built_in == "cross_entropy" else 1e15
    worst = growth * max(1, abs(setup.job.traits.first_loss))
    while run.state.round < experiment.rounds:
        if run.stop_requested.is_set():
            return "stopped"
        state, record = recovered(partial(coordinator.play, run.state))
        if not (is_finite(run.state, state) and abs(record["local_loss"] or 0) < worst):
            return "diverged"
        if state.round % experiment.evaluation.every == 0 or state.round == experiment.rounds:
            record |= evaluate(state)
            if not math.isfinite(record["train_loss"]):
                return "diverged"
        if state.round == experiment.rounds:
            run.journal.score_clients(state, evaluate)
        record = {name: strict(value) for name, value in record.items()}
        with signals.deferred():  # the round now counts, in all three places or in none
            coordinator.store.commit(state.round)
            run.state = state
            run.journal.add(state, record)
        recovered(partial(_checkpoint, run))
        for observer in observers:
            observer.round_done(run, record)
    return "finished"


def _checkpoint(run: LiveRun) -> None:
    with signals.deferred():
        run.journal.save_if_due(run.state)


def _recovered(run: LiveRun, coordinator: Coordinator, action: Callable[[], Outcome]) -> Outcome:
    """Takes an action that reads clients' rows. If a node has left with some, they are remade.

    The rounds since the last checkpoint are played again, with the same bits and unobserved.
    """
    lost = False
    for _ in range(run.setup.experiment.execution.retries + 1):
        try:
            if lost:
                coordinator.store.clear()
                state = run.journal.rewind()
                log.warning(
                    "A node left with clients' state. Replaying from round %s.", state.round
                )
                while state.round < run.state.round:
                    state = coordinator.play(state)[0]
                    coordinator.store.commit(state.round)
                run.journal.caught_up = True
            return action()
        except StateLost:
            lost, run.journal.caught_up = True, False
    raise RunError("Nodes keep leaving with clients' state (execution.retries)")


def _advice(experiment: Experiment, state: State) -> str:
    knobs = [f"lower local.lr (now {experiment.local.lr:g})"]
    if experiment.algorithm.is_aux and experiment.algorithm.a != 1:
        knobs.append(f"raise algorithm.a (now {experiment.algorithm.a:g}), so corrections lag less")
    knobs.append(f"lower outer.alpha (now {experiment.outer.alpha:g})")
    knobs.append(f"take fewer local.{'epochs' if experiment.local.epochs else 'steps'}")
    if experiment.local.clip is None:
        knobs.append("set local.clip")
    if not experiment.data.normalize:
        knobs.append("set data.normalize=true")
    return (
        f"The run diverged in round {state.round + 1}; the weights of round {state.round} are "
        "kept. To make it stable:\n" + "\n".join(f"  - {knob}" for knob in knobs)
    )
