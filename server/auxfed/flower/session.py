"""Runs an app from start to end: load both components, serve, and save whatever happens."""

import logging
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, cast

import torch
from flwr.app import Context, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import ServerApp
from threadpoolctl import threadpool_limits

from auxfed import signals
from auxfed.config.flower import FlowerExperiment
from auxfed.flower import code, nodes, seam
from auxfed.flower.console import AppConsole
from auxfed.flower.federation import Federation, Stopped
from auxfed.flower.grid import RepeatableGrid
from auxfed.flower.host import Trial, allow_any_operation
from auxfed.flower.imports import Imports
from auxfed.flower.journal import AppJournal
from auxfed.flower.project import Project
from auxfed.flower.replay import Abort
from auxfed.flower.results import Results
from auxfed.flower.workers import Workers
from auxfed.runs.metadata import check_allowed
from auxfed.runs.observers import make_observers
from auxfed.storage.folder import ENDED, RunFolder, strict
from auxfed_client.data.examples import digest
from auxfed_client.numerics import numerics
from auxfed_client.randomness import Purpose, derive, preserved_globals, seed_globals
from auxfed_common import patching, usercode
from auxfed_common.definitions import edited
from auxfed_common.errors import (
    DivergedError,
    InputError,
    NoUpdateError,
    UserCodeError,
    user_errors,
)
from auxfed_common.kept_warnings import collecting

log = logging.getLogger("auxfed")


@contextmanager
def open_session(project: Project, experiment: FlowerExperiment, most: int) -> Iterator["Session"]:
    """Sets this process up for runs of at most `most` clients, with this one's `execution`."""
    execution = experiment.execution
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(execution.threads))
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if execution.device == "cpu" else {}
    with (
        signals.handled(),
        preserved_globals(),
        patching.environment(threads | hidden),
        threadpool_limits(execution.threads),
        usercode.importable(project.folder),
        ExitStack() as stack,
    ):
        nodes.enter_run()
        source = code.read(project)
        yield Session(project, code.fingerprints(source), Workers(execution, source, most, stack))


@dataclass
class Session:
    """An app's workers, which take one run after another."""

    project: Project
    modules: dict[str, str]
    """A fingerprint of each of its modules."""
    workers: Workers

    @property
    def fingerprints(self) -> dict[str, str]:
        components = digest(self.project.server, self.project.client)
        return self.modules | {"pyproject.toml": components}

    def load(self, experiment: FlowerExperiment) -> tuple[ServerApp, Imports]:
        """Imports both components anew. Returns the server, and its copy of the app's modules."""
        given = experiment.clients, experiment.seed, experiment.run_config
        self.workers.load(Trial(self.project.client, *given, self.modules))
        seed_globals(derive(experiment.seed, Purpose.FLOWER))
        with (imports := Imports(self.project.folder)).active():
            return imports.load(self.project.server, ServerApp), imports

    def run(
        self,
        experiment: FlowerExperiment,
        folder: RunFolder,
        allow_changes: bool = False,
        in_sweep: bool = False,
        is_new: bool = False,
    ) -> None:
        """Starts a run, or resumes the one in the folder."""
        config = dict(experiment.run_config)
        context = Context(nodes.RUN, SUPERLINK_NODE_ID, {}, RecordDict(), config)
        results = Results(context)
        monitor = experiment.monitor.model_copy(update={"report": False} if in_sweep else {})
        observers = make_observers(monitor, None if in_sweep else AppConsole())
        run = Federation(experiment, folder.path, self.workers, results, observers)
        with ExitStack() as stack:
            warnings = stack.enter_context(collecting())
            stack.enter_context(seam.adapted(experiment.clients, results.notice, run.announce))
            server, imports = self.load(experiment)
            stack.enter_context(imports.active())
            stack.enter_context(folder.locked())
            about = self._describe(experiment, warnings)
            if is_new:
                folder.check_unused()
            if folder.metadata_file.exists():
                _continue(folder.metadata(), about, allow_changes)
            for observer in observers:
                stack.enter_context(observer.watching(run))
            with signals.deferred():
                run.journal = AppJournal(folder, experiment, about, strict=not allow_changes)
            try:
                for observer in observers:
                    observer.started(run)
                self.workers.start()
                self._serve(server, context, run)
                run.status = "diverged" if run.weights.has_nan else "finished"
                run.status = "untrained" if run.rounds.unanswered() else run.status
            except Stopped:
                run.status = "stopped"
            except BaseException as error:
                run.status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
                raise
            finally:
                with signals.deferred(), _causes():
                    initial = {name: strict(value) for name, value in run.rounds.initial.items()}
                    run.journal.close(run.status, run.weights, initial)
        if run.status == "diverged":
            raise DivergedError("The app's last global weights hold NaN", cast(Any, None))
        if run.status == "untrained":
            raise NoUpdateError(run.rounds.unanswered())

    def _serve(self, server: ServerApp, context: Context, run: Federation) -> None:
        execution, device = run.experiment.execution, self.workers.backend.device
        grid = RepeatableGrid(run.experiment.clients, run.exchange)
        with (
            _causes(),
            numerics(device, execution.threads, execution.deterministic),
            seam.storing_means(run.journal.replay),
        ):
            seed_globals(
                derive(run.experiment.seed, Purpose.FLOWER, "server"), torch.device(device)
            )
            allow_any_operation()
            try:
                with user_errors("by the ServerApp"):
                    server(grid, context)
            except UserCodeError:
                run.rounds.end_if_whole()
                raise
            except SystemExit as ending:
                if ending.code:
                    raise
            finally:
                run.check()
            grid.deliver()
        run.journal.replay.check_replayed()
        run.rounds.end()
        if failures := run.rounds.failures:
            log.warning("%s of the clients' replies were errors.", f"{failures:,}")

    def _describe(self, experiment: FlowerExperiment, warnings: list[str]) -> dict[str, Any]:
        packages = ("auxfed", "flwr", "torch", "numpy")
        return {
            "status": "running",
            "round": 0,
            "flower": experiment.as_stored(),
            "device": self.workers.backend.device,
            "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
            "checkpoint_seconds": 0.0,
            "initial_metrics": {},
            "fingerprints": {"code": self.fingerprints, "definitions": None},
            "warnings": warnings,
        }


def _continue(before: dict[str, Any], now: dict[str, Any], allow_changes: bool) -> None:
    """Carries a stored run.json over into a new one. It refuses other code, unless allowed."""
    if before["status"] in ENDED:
        raise InputError("Another process has meanwhile run this run to its end")
    now["warnings"][:0] = [each for each in before["warnings"] if each not in now["warnings"]]
    now["checkpoint_seconds"] = before["checkpoint_seconds"]
    edits = edited(before["fingerprints"]["code"], now["fingerprints"]["code"])
    check_allowed(edits, before, now, allow_changes)
    if before["versions"] != now["versions"]:
        log.warning("Sums may round differently: the run had %s.", before["versions"])


@contextmanager
def _causes() -> Iterator[None]:
    """Raises what an `Abort` carries."""
    try:
        yield
    except Abort as abort:
        raise abort.__cause__ or abort from None
