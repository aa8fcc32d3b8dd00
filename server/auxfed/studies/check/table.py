"""Runs the checks, and prints a row for each job as it ends."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeVar

import torch

from auxfed.backends.resources import choose_device, this_machine
from auxfed.preparation.kernels import native_width
from auxfed.studies.check import measuring
from auxfed.studies.check.jobs import JOBS, Job
from auxfed_client.randomness import preserved_globals
from auxfed_common.errors import DivergedError, InputError, suggestion
from auxfed_common.settings.operation import ExecutionSettings
from auxfed_common.terminal import say

TOLERANCE = 1e-7

Found = TypeVar("Found")


def check(names: Sequence[str], asked: Literal["auto", "cpu", "cuda"], rounds: int) -> list[str]:
    """Checks these jobs, or else all of them. Returns what failed."""
    for name in sorted(set(names) - JOBS.keys()):
        raise InputError(f"{name!r} isn't a job. {suggestion(name, JOBS)}")
    settings = ExecutionSettings(device=asked)
    machine = this_machine(settings)
    if asked == "cuda" and not machine.gpus:
        raise InputError(f"--device: cuda was asked for, but {machine}")
    device, failures = choose_device(settings, machine), list[str]()
    engines = _engines(device)
    where = torch.cuda.get_device_name() if device == "cuda" else "one core of the CPU"
    say(f"torch {torch.__version__}, on {where}.")
    say(f"An engine's error is its distance from plain PyTorch, and must be below {TOLERANCE:g}.\n")
    _row("", [*["error of"] * len(engines), "a round of", "a round of", "", "operations"])
    _row("job", [*engines, "bare loop", "auxfed", "speed-up", "batched"])
    with preserved_globals():
        for name in names or JOBS:
            _row(name, _cells(name, JOBS[name], device, rounds, failures))
    say("" if failures else "\nAll passed.")
    return failures


def _engines(device: str) -> dict[str, dict[str, str]]:
    kinds = {"loop": ("loop", "pytorch"), "batched": ("batched", "pytorch")}
    if device == "cpu" and (width := native_width()) != "pytorch":
        kinds["kernels"] = "batched", width
    return {n: {"execution.engine": e, "execution.kernels": k} for n, (e, k) in kinds.items()}


def _cells(name: str, job: Job, device: str, rounds: int, failures: list[str]) -> list[str]:
    def tried(what: str, measure: Callable[[], Found]) -> Found | None:
        try:
            return measure()
        except (InputError, DivergedError, RuntimeError) as error:
            failures.append(f"{name}, {what}: {error}")
            return None

    cells = []
    for engine, execution in _engines(device).items():
        error = tried(engine, partial(measuring.error, job, device, execution))
        if error is not None and not error < TOLERANCE:
            failures.append(f"{name}, {engine}: it is {error:.1e} from plain PyTorch")
        cells.append("failed" if error is None else f"{error:.0e}")
    if not (found := tried("timing", partial(measuring.timing, job, device, rounds))):
        return [*cells, "failed"]
    times = (f"{1000 * seconds:,.1f} ms" for seconds in (found.bare, found.ours))
    return [*cells, *times, f"{found.bare / found.ours:.1f}×", f"{found.batched_share:.0%}"]


def _row(name: str, cells: Sequence[str]) -> None:
    say(f"{name:<18}" + "".join(f"{cell:>12}" for cell in cells))
