"""A run from start to end: prepare it, start the workers, run the rounds, save whatever happens."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from auxfed import signals
from auxfed.backends.opening import coordinating, open_backend
from auxfed.config.experiment import Experiment
from auxfed.config.resuming import ended_schedule
from auxfed.coordinator.chunks import chunk_count
from auxfed.coordinator.evaluation import Evaluator
from auxfed.coordinator.state import Record, State
from auxfed.coordinator.store import ClientStore
from auxfed.monitor.observer import LiveRun, Observer
from auxfed.preparation.data import Objects
from auxfed.preparation.export import Exporter
from auxfed.preparation.setup import prepare
from auxfed.preparation.store import memory_budget, open_store
from auxfed.runs import clients, metadata
from auxfed.runs.loop import keep_if_best, out_of_time, run_rounds
from auxfed.runs.models import model_rows
from auxfed.runs.observers import make_observers
from auxfed.runs.result import Result, result_of
from auxfed.storage import data_files
from auxfed.storage.folder import RunFolder, strict
from auxfed.storage.run_log import FolderLog, RunLog
from auxfed_client.data.examples import Data
from auxfed_client.numerics import numerics
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import DivergedError

log = logging.getLogger("auxfed")


@dataclass(frozen=True)
class Options:
    """What a caller gives a run besides its experiment. Most are `auxfed.resume`'s arguments."""

    objects: Objects = field(default_factory=Objects)
    callbacks: Iterable[Callable[[Record], object]] = ()
    progress: bool = True
    allow_changes: bool = False
    data: Data | None = None
    """The experiment's data, if it has been read already."""
    lock_seconds: float = 0
    """How long to wait for another process to let go of the folder."""
    code: Mapping[str, str] = field(default_factory=dict)
    """Fingerprints of code whose source this process can't see, such as a script's on a worker."""


def run_experiment(
    experiment: Experiment,
    folder: RunFolder | None,
    options: Options,
    earlier: dict[str, Any] | None = None,
) -> Result:
    """Runs an experiment. `earlier` is the run.json of one to resume, whose folder is locked."""
    out, objects = folder.path if folder else None, options.objects
    observers = make_observers(experiment.monitor, options.callbacks, options.progress)
    with coordinating(experiment) as code, ExitStack() as stack:
        # Settle everything, and refuse what can't run, before anything is written or started.
        stored = data_files.read(folder) if folder and earlier else None
        setup = prepare(experiment.override({"code": code}), objects, options.data, stored)
        stack.enter_context(numerics("cpu", 1, True))  # again, after the user's imports
        store = stack.enter_context(closing(open_store(experiment, setup.job, setup.roles, out)))
        watching = stack.enter_context(ExitStack())  # observers outlast the workers
        backend = stack.enter_context(open_backend(experiment.execution))
        setup = setup.with_kernels(backend.device).with_chunk_size(backend.device)
        experiment, job, roles = setup.experiment, setup.job, setup.roles
        model = setup.network.module
        if section := ended_schedule(experiment):
            log.warning("%s.schedule.rounds: the last rounds have a step size of 0.", section)

        exporter = Exporter(setup.network, job, experiment.model.save == "all")
        run_log = RunLog(setup.first_state, setup.goal)
        if folder:
            about = metadata.describe(setup, objects, backend.device, options.code)
            if earlier:
                about = metadata.continued(earlier, about, options.allow_changes)
            else:
                stack.enter_context(folder.locked(options.lock_seconds))
                folder.check_unused()
            kept = folder, store, experiment, about, exporter.file
            run_log = FolderLog(setup.first_state, setup.goal, *kept)
        coordinator = setup.coordinator(store, backend, _measured(experiment))
        evaluate = Evaluator(job, experiment.evaluation, roles, setup.held_out, backend, store)
        run = LiveRun(
            experiment,
            job,
            type(model).__name__,
            roles,
            setup.accounting.accountant if setup.accounting else None,
            backend,
            run_log,
            out,
            exporter.file,
            setup.first_state,
        )
        for observer in observers:
            watching.enter_context(observer.watching(run))
        with signals.deferred():
            run.state = run_log.open()

        try:
            if folder:
                data_files.write(folder, setup.stored)
                folder.write_clients(clients.holdings(job))
            for observer in observers:
                observer.started(run)
            has_ended = run_log.selection.exhausted or out_of_time(run, run.state)
            has_new_rounds = run_log.rounds < experiment.rounds and not has_ended
            if has_new_rounds or run_log.replaying or (earlier or {}).get("status") != "finished":
                useful = chunk_count(roles.cohort_size, coordinator.workers.chunk_size)
                backend.start(partial(Worker, job), code, useful)
                status = run_rounds(run, coordinator, evaluate, observers)
                if folder and status == "finished" and not has_new_rounds:
                    _evaluate_last_round(run, folder, store, evaluate, observers)
                if status != "diverged" and run.state.round and not run_log.replaying:
                    _score_clients(run, evaluate)
                if run.state.round and not any(record["clients"] for record in run_log.records()):
                    log.warning("No round had an update, so the model is as it began.")
                run.status = status
            else:
                run.state, run.status = keep_if_best(run, run.state, store), "finished"
        except BaseException as error:
            run.status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
            raise
        finally:
            with signals.deferred():
                run_log.close(run.state, run.status)
        rows = None
        if job.has_personal_models and not run_log.replaying:
            rows = model_rows(store, job.models_width, memory_budget(experiment))
        result = result_of(
            experiment,
            job,
            exporter,
            run.state,
            status=run.status,
            out=out,
            records=run_log.history(),
            client_scores=run_log.client_history(),
            rows=rows,
        )
    if run.status == "diverged":
        raise DivergedError(_advice(experiment, run.state), result)
    return result


def _measured(experiment: Experiment) -> tuple[str, ...]:
    """Returns the optional measurements that the records are to have. Prometheus shows them."""
    if "drift" not in experiment.evaluation.metrics and not experiment.monitor.metrics_port:
        return ()
    return ("drift", "momentum_norm") if experiment.algorithm.is_aux else ("drift",)


def _evaluate_last_round(
    run: LiveRun,
    folder: RunFolder,
    store: ClientStore,
    evaluate: Evaluator,
    observers: Sequence[Observer],
) -> None:
    """Evaluates a round that has become the last since it was recorded."""
    (record,) = deque(folder.records(), maxlen=1)
    if "train_loss" in record:
        return
    scores, by_client = evaluate(run.state)
    scores = {name: strict(value) for name, value in scores.items()}
    with signals.deferred():
        if by_client:
            run.log.add_client_scores(by_client)
        folder.replace_last_record(record | scores)
        run.log.selection = run.log.selection.after(record | scores)
        run.state = keep_if_best(run, run.state, store)
    for observer in observers:
        observer.evaluated_late(run, scores)


def _score_clients(run: LiveRun, evaluate: Evaluator) -> None:
    """Records how well the final weights serve each client, if the rounds haven't."""
    line = evaluate.final_client_scores(run.state)
    if not line and (by_example := evaluate.test_accuracies(run.state)) is not None:
        line = {"round": run.state.round, **clients.accuracies(run.job, by_example)}
    if line:
        run.log.set_client_scores(line)


def _advice(experiment: Experiment, state: State) -> str:
    lr = experiment.local.lr
    knobs = ["give local.lr a small value" if lr == "auto" else f"lower local.lr (now {lr:g})"]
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
