"""The files in a run's folder that are made from its records: the report, and TensorBoard's."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

from auxfed.monitor.observer import Observer, Watched
from auxfed.monitor.trackers import numbers
from auxfed.state.run_state import Record
from auxfed.storage.folder import RunFolder
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")


class ReportObserver(Observer[Watched]):
    """Writes report.html when the run ends."""

    @contextmanager
    def watching(self, run: Watched) -> Iterator[None]:
        try:
            yield
        finally:
            if run.out and run.status not in ("running", "failed"):
                from auxfed.reports.page import write_report
                from auxfed.reports.study import Study

                try:
                    write_report(Study.read([run.out]), RunFolder(run.out).report_file)
                except (OSError, InputError) as error:
                    log.warning("The run is saved, but its report isn't: %s", error)

    def started(self, run: Watched) -> None:
        if run.out and run.backend.is_remote:
            import_module("auxfed.reports.page")  # while the workers may be starting


class TensorBoardObserver(Observer[Watched]):
    """Writes every number of every record as a scalar."""

    def __init__(self) -> None:
        if not find_spec("tensorboard"):
            raise InputError("monitor.tensorboard: it needs `pip install tensorboard`")

    @contextmanager
    def watching(self, run: Watched) -> Iterator[None]:
        if run.out is None:
            raise InputError("monitor.tensorboard: it needs a run folder to write in")
        try:
            yield
        finally:
            if hasattr(self, "_writer"):
                self._writer.close()

    def started(self, run: Watched) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        assert run.out is not None
        for stale in (run.out / "tensorboard").glob("events.out.tfevents.*"):
            stale.unlink()  # a crash may have left it short of the records, or ahead of them
        self._writer: SummaryWriter = SummaryWriter(run.out / "tensorboard", flush_secs=10)
        for record in run.journal.records():
            self.round_done(run, record)

    def round_done(self, run: Watched, record: Record) -> None:
        for name, value in numbers(record).items():
            self._writer.add_scalar(name, value, record["round"])

    def evaluated_late(self, run: Watched, scores: Record) -> None:
        self.round_done(run, {"round": run.journal.rounds, **scores})
