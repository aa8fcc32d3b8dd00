"""A run from start to end: prepare it, start the workers, run the rounds, save whatever happens."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from auxfed import signals
from auxfed.backends.opening import coordinating, open_backend
from auxfed.config.experiment import Experiment
from auxfed.monitor.console import ConsoleObserver
from auxfed.monitor.observer import LiveRun
from auxfed.network.chunks import chunk_count
from auxfed.preparation.data import Objects
from auxfed.preparation.export import Exporter
from auxfed.preparation.setup import Setup, assemble
from auxfed.preparation.store import open_store
from auxfed.runs import advice, clients, metadata
from auxfed.runs.ending import Ending
from auxfed.runs.loop import out_of_time, run_rounds
from auxfed.runs.models import LiveModels
from auxfed.runs.observers import make_observers
from auxfed.runs.phases import Phases
from auxfed.runs.result import Result
from auxfed.state.paging import page_out
from auxfed.state.run_state import Record, RunState
from auxfed.state.store import ClientStore
from auxfed.storage import data_files, spent_privacy
from auxfed.storage.folder import RunFolder
from auxfed.storage.journal import FolderJournal, Journal
from auxfed.storage.spent_privacy import Spent
from auxfed_client.data.examples import Data
from auxfed_client.data.stored import StoredData
from auxfed_client.kernels.memo import Memo
from auxfed_client.numerics import numerics
from auxfed_client.randomness import PrivacySeeds
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import DivergedError, NoUpdateError
from auxfed_common.kept_warnings import collecting
from auxfed_common.usercode import bundle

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
    code: Mapping[str, Any] = field(default_factory=dict)
    """Fingerprints of code whose source this process can't see, such as a script's on a worker."""
    warnings: Sequence[str] = ()
    """Those that were given while `data` was read."""
    inherited: StoredData | None = None
    """How the stored runs of its sweep read the data, which a new run then does too."""
    accepted: bool = False
    """Whether its sweep has stored runs of the same settings."""
    implied: Sequence[Mapping[str, Any]] = ()
    """The settings that it has taken from those runs, as their run.json lists them."""
    report: bool = True
    """Whether `monitor.report` holds. A sweep has one report for all its runs."""
    where: Mapping[str, Any] = field(default_factory=dict)
    """Overrides for choosing the backend, which the run doesn't store."""
    memo: Memo = field(default_factory=Memo)


def run_experiment(
    experiment: Experiment,
    folder: RunFolder | None,
    options: Options,
    earlier: dict[str, Any] | None = None,
) -> Result:
    """Runs an experiment. `earlier` is the run.json of one to resume, whose folder is locked."""
    out, objects = folder.path if folder else None, options.objects
    monitor = experiment.monitor.model_copy(update={} if options.report else {"report": False})
    observers = make_observers(
        monitor, ConsoleObserver() if options.progress else None, options.callbacks
    )
    given = [*(earlier["warnings"] if earlier else ()), *options.warnings]
    with collecting(given) as warnings, coordinating(experiment) as code, ExitStack() as stack:
        # Settle everything, and refuse what can't run, before anything is written or started.
        setup = _prepare(experiment.override({"code": code}), folder, options, earlier)
        stack.enter_context(numerics("cpu", 1, True))  # again, after the user's imports
        store = stack.enter_context(closing(open_store(setup, out)))
        watching = stack.enter_context(ExitStack())  # observers outlast the workers
        backend = stack.enter_context(open_backend(experiment.override(options.where).execution))
        setup = replace(setup, plan=replace(setup.plan, memo=options.memo))
        setup = setup.examined(backend, code).with_chunk_size(backend.device)
        experiment, problem, roles = setup.experiment, setup.problem, setup.roles
        personal, everything = setup.trial.has_personal_models, experiment.model.save == "all"
        run = LiveRun(
            experiment=experiment,
            problem=problem,
            plan=setup.plan,
            trial=setup.trial,
            model_name=type(setup.network.module).__name__,
            roles=roles,
            accountant=setup.accounting.accountant if setup.accounting else None,
            backend=backend,
            journal=Journal(setup.first_state, store, setup.goal),
            out=out,
            exporter=Exporter(setup.network, problem, personal, everything),
            earlier_privacy=_earlier_privacy(experiment, earlier),
        )
        if not earlier and (warning := advice.on_form(experiment)):
            log.warning("%s", warning)
        if folder:
            about = metadata.describe(setup, objects, backend.device, options.code)
            if earlier:
                about = metadata.continued(earlier, about, options.allow_changes)
            else:
                stack.enter_context(folder.locked(options.lock_seconds))
                folder.check_unused()
            about["implied_settings"] = earlier["implied_settings"] if earlier else options.implied
            about["earlier_privacy"] = [*map(asdict, run.earlier_privacy)]
            about["warnings"] = warnings
            run.journal = FolderJournal(
                setup.first_state,
                setup.goal,
                folder,
                store,
                experiment,
                about,
                run.model_file,
                backend,
            )
        phases = Phases(setup, store, backend, _measured(experiment))
        ending = Ending(run, store, phases, observers)
        for observer in observers:
            watching.enter_context(observer.watching(run))
        with signals.deferred():
            run.journal.open()

        try:
            if folder:
                data_files.write(folder, setup.stored)
                folder.write_clients(clients.holdings(setup.source))
            for observer in observers:
                observer.started(run)
            has_ended = run.journal.selection.exhausted or out_of_time(run, run.state)
            has_new_rounds = run.journal.rounds < experiment.rounds and not has_ended
            status = "finished"
            if (
                has_new_rounds
                or run.journal.replaying
                or not earlier
                or earlier["status"] != status
            ):
                if backend.is_remote and setup.is_large:  # no round reads the first weights again
                    page_out([setup.first_state.x, *setup.network.parameters], out)
                    setup.network.note_parameters()
                useful = chunk_count(roles.cohort_size, setup.plan.chunk_size)
                backend.start(partial(Worker, problem, setup.plan), bundle(code), useful)
                ending.late = None if has_new_rounds else folder
                status = run_rounds(run, phases, observers, ending)
                if status == "finished" and not any(r["clients"] for r in run.journal.records()):
                    status = _without_updates(experiment)
                elif (
                    status == "finished" and problem.size and run.state.x.equal(setup.first_state.x)
                ):
                    log.warning(
                        "The global weights never moved, so the train_… and test_… records score "
                        "the first ones. To score others, the algorithm assigns them to state.x."
                    )
            else:
                run.journal.commit(run.state)  # it may be the best
                ending.keep_models()
            run.status = status
        except BaseException as error:
            run.status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
            raise
        finally:
            with signals.deferred():
                if folder:
                    about |= metadata.of_engine(about, earlier, phases.usage.passes)
                run.journal.close(run.status)
        result = _result(run, ending.models, warnings)
    if run.status == "diverged":
        raise DivergedError(advice.on_divergence(experiment, run.state.round), result)
    if run.status == "untrained":
        raise NoUpdateError(advice.on_no_update(experiment, result.history))
    return result


def _prepare(
    experiment: Experiment,
    folder: RunFolder | None,
    options: Options,
    earlier: dict[str, Any] | None,
) -> Setup:
    """Prepares a new run, or a stored one with the division and the seeds that it had."""
    if folder and earlier:
        stored, seeds = data_files.read(folder), PrivacySeeds(**earlier["privacy_seeds"])
        return assemble(experiment, options.objects, options.data, stored, seeds)
    return assemble(
        experiment, options.objects, options.data, options.inherited, None, options.accepted
    )


def _without_updates(experiment: Experiment) -> str:
    """Returns the status of a run in which no round had an update."""
    system = experiment.system
    if experiment.privacy.protects != "client" or system.loses_updates or system.trace:
        return "untrained"
    log.warning("Every round drew an empty cohort, so the weights have moved by noise alone.")
    return "finished"  # the sample is secret, so it mustn't decide how the run ends


def _earlier_privacy(experiment: Experiment, earlier: dict[str, Any] | None) -> list[Spent]:
    if earlier:
        return [Spent(**each) for each in earlier["earlier_privacy"]]
    key, weights = "model.weights", experiment.model.weights
    if not weights and (folder := Path(f"{experiment.model.args.get('pretrained')}")).is_dir():
        key, weights = "model.args.pretrained", folder
    spent = spent_privacy.in_file(weights) if weights and experiment.privacy.protects else []
    for each in spent:
        log.warning("%s has spent %s. This run's ε comes on top of that.", key, each)
    return spent


def _result(run: LiveRun, rows: ClientStore | None, warnings: list[str]) -> Result:
    problem, state = run.problem, run.state
    best, scaling = run.journal.selection.best_state(state), problem.scaling
    models = LiveModels(
        round=state.round,
        best_round=best.round if best else None,
        rows=rows,
        exporter=run.exporter,
        module=run.exporter.model(state),
        last=RunState(state.round, state.x, state.buffers, {}, personal=state.personal),
        best=best,
    )
    return Result(
        experiment=run.experiment,
        status=run.status,
        out=run.out,
        classes=problem.data.classes,
        warnings=warnings,
        _records=run.journal.history(),
        _client_scores=run.journal.client_history(),
        _roster=clients.Roster.of(problem),
        _scaling=partial(replace, scaling),
        _models=models,
        _state=state.algorithm,
    )


def _measured(experiment: Experiment) -> tuple[str, ...]:
    """Returns the optional measurements that the records are to have. Prometheus shows them."""
    if "drift" not in experiment.evaluation.metrics and not experiment.monitor.metrics_port:
        return ()
    return ("drift", "momentum_norm") if experiment.algorithm.is_aux else ("drift",)
