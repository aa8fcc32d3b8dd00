"""Opening a backend: for one run's tasks, or as a pool whose workers each take whole runs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from auxfed import signals
from auxfed.backends.allocator import keeping_freed_memory
from auxfed.backends.automatic import AutomaticBackend, needs_ray
from auxfed.backends.base import Backend
from auxfed.backends.inline import InlineBackend
from auxfed.config.experiment import Experiment
from auxfed_client.numerics import numerics
from auxfed_client.randomness import preserved_globals
from auxfed_common import usercode
from auxfed_common.settings.operation import ExecutionSettings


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
def open_backend(
    settings: ExecutionSettings, queue: int = 2, whole_runs: bool = False
) -> Iterator[Backend]:
    """Checks that the machines can do what is asked. Whatever then starts is ended on leaving.

    A worker is sent `queue` tasks at a time. With two it never waits for the coordinator, and with
    one no task waits behind a long one.
    """
    with keeping_freed_memory(), ExitStack() as stack:
        if settings.backend == "inline":
            yield InlineBackend(settings, stack)
        elif not (whole_runs or needs_ray(settings)):
            yield AutomaticBackend(settings, stack)
        else:
            from auxfed.backends.ray_backend import RayBackend

            yield RayBackend(settings, stack, queue, whole_runs)


@contextmanager
def open_pool(
    settings: ExecutionSettings,
    code: usercode.Bundle,
    runs: int,
    make_host: Callable[[str], Any] = str,
) -> Iterator[Backend]:
    """Starts workers whose tasks are whole runs. By default a host is the name of its device.

    A task may take any time, if it calls `heartbeat.beat` after each round.
    """
    with open_backend(settings, queue=1, whole_runs=True) as backend:
        backend.start(make_host, code, runs)
        yield backend


def one_worker(device: str) -> dict[str, Any]:
    """Returns the overrides under which a pool's worker runs an experiment."""
    return {"execution.backend": "inline", "execution.address": None, "execution.device": device}
