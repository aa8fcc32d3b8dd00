"""Workers that each play whole runs, for studies that need many small ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from auxfed import signals
from auxfed.backends.base import Backend, open_backend
from auxfed.config.experiment import Experiment
from auxfed_client.randomness import preserved_globals
from auxfed_client.workers.worker import numerics
from auxfed_common import usercode

_FOR_EVER = 1e9


@contextmanager
def coordinating(experiment: Experiment) -> Iterator[Path]:
    """Sets this process up to prepare and coordinate runs. Gives the folder of the user's code."""
    code = experiment.code or Path.cwd()
    with (
        signals.handled(),
        preserved_globals(),
        numerics("cpu", threads=1, deterministic=True),
        usercode.importable(code),
    ):
        yield code


@contextmanager
def open_pool(experiment: Experiment, code: Path, runs: int) -> Iterator[Backend]:
    """A task's host is the name of its device."""
    settings = experiment.execution
    patient = settings.model_copy(update={"timeout_seconds": settings.timeout_seconds or _FOR_EVER})
    with open_backend(patient, queue=1) as backend:
        backend.start(str, code, runs)
        yield backend


def on_one_worker(experiment: Experiment, device: str) -> Experiment:
    where = {"backend": "inline", "address": None, "device": device}
    return experiment.override({f"execution.{key}": value for key, value in where.items()})
