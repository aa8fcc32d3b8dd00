"""Runs a Flower app with several seeds, run configs or numbers of clients.

The runs take turns, since an app may write files of its own into the working folder.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from auxfed.config.flower import FlowerExperiment
from auxfed.flower.project import Project
from auxfed.flower.session import open_session
from auxfed.reports.naming import describe
from auxfed.reports.runs import Run
from auxfed.storage.folder import RunFolder
from auxfed.storage.manifest import Manifest, run_name
from auxfed.sweeps.listing import is_over, set_aside
from auxfed.sweeps.runner import outcome_of
from auxfed.sweeps.spec import check_distinct, check_no_ports, stem
from auxfed.sweeps.sweep import write_summary
from auxfed_common.errors import DivergedError, InputError, NoUpdateError, UserCodeError
from auxfed_common.terminal import say

log = logging.getLogger("auxfed")


def run_sweep(
    project: Project,
    experiments: Sequence[FlowerExperiment],
    keys: Sequence[str],
    out: RunFolder,
    allow_changes: bool,
) -> None:
    """Runs whatever `out` doesn't hold yet. `keys` are those of the run config that were given."""
    first, names = experiments[0], [_name(each, keys) for each in experiments]
    check_distinct(names)
    check_no_ports([first.monitor])
    if not Manifest.read(out.path):
        out.check_unused()
    planned, most = dict(zip(names, experiments, strict=True)), max(e.clients for e in experiments)
    with open_session(project, first, most) as session, _quiet():
        session.load(first)
        code, failed = session.fingerprints, []
        with out.locked():
            manifest = Manifest.read(out.path) or Manifest()
            stored = (RunFolder(out.path / name) for name in manifest.runs | dict.fromkeys(names))
            stale = {
                run: why
                for run in stored
                if (why := _change(run, planned.get(run.path.name), code))
            }
            if stale and not allow_changes:
                run, why = next(iter(stale.items()))
                raise InputError(
                    f"{run.path}: it had another {why}. To set all such runs aside, and run those "
                    "that this command names, pass `allow_changes=True`"
                )
            set_aside([*stale], out.path, manifest, say)
            manifest.forget_unbegun(out.path)
            manifest.runs |= dict.fromkeys(names)
            manifest.write(out.path)
            due = [name for name in names if not is_over(out.path / name)]
            say(f"{len(due)} runs to do; {len(names) - len(due)} are done already, in {out.path}")
            for number, name in enumerate(due, 1):
                try:
                    with suppress(DivergedError, NoUpdateError):  # each is a result
                        session.run(planned[name], RunFolder(out.path / name), in_sweep=True)
                except UserCodeError as error:  # as some libraries raise once a model diverges
                    log.warning("%s", error)
                    failed.append(name)
                say(f"{number}/{len(due)}  {outcome_of(Run.read(out.path / name))}")
    if len(failed) < len(names):
        write_summary(out, Run.read)
        say(f"The report is {out.report_file}")
    if failed:
        raise UserCodeError(f"The ServerApp raised in {len(failed)} runs, first in {failed[0]}")


def _name(experiment: FlowerExperiment, keys: Sequence[str]) -> str:
    config = {key: experiment.run_config[key] for key in keys}
    parts = f"clients={experiment.clients}", describe(config, ",")
    return run_name(stem(",".join(filter(None, parts))), experiment.seed)


def _change(folder: RunFolder, asked: FlowerExperiment | None, code: dict[str, str]) -> str | None:
    """Names a setting or a file in which a stored run differs from what is asked."""
    if not folder.metadata_file.exists():
        return None
    stored = folder.flower_experiment()
    was, now = (each.decisive() | each.rounding() for each in (stored, asked or stored))
    was, now = was | folder.metadata()["fingerprints"]["code"], now | code
    return next((key for key in was | now if repr(was.get(key)) != repr(now.get(key))), None)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides Flower's account of each round, unless its own variable asks for a level."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING or "FLWR_LOG_LEVEL" in os.environ

    handlers = [*logging.getLogger("flwr").handlers]
    for handler in handlers:
        handler.addFilter(is_shown)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_shown)
