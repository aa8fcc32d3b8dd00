"""Chooses between auxfed's kernels and PyTorch's, once for a whole run.

The rule reads the work of one round and this machine's processor. It never reads the number of
rounds, the workers or the cache, since the choice decides how sums round.
"""

import logging
import platform
from dataclasses import replace

import torch

from auxfed.preparation.setup import Setup
from auxfed_client.kernels.library import library
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.workers import trial

log = logging.getLogger("auxfed")

_VECTORS = {"256-bit": (32, 16), "512-bit": (64, 32)}
"""A vector's bytes, and how many fit in the registers. ARM holds each in two of its 32."""
_LEAST_WORK = 5e7
"""Multiplications in a round's forward passes. With fewer, a round is over in milliseconds."""
_MOST_WEIGHTS = 2e7
_MOST_USED_ONCE = 1e6
"""Where an example uses each weight about once, as in a perceptron, reading the weights takes the
time. Beyond these, PyTorch's kernels do better, since a chunk's clients share one copy."""


def with_kernels(setup: Setup, device: str, older: bool) -> Setup:
    """`older` says that the run began in a release that had only PyTorch's kernels."""
    job, asked = setup.job, setup.experiment.execution.kernels
    chosen, obstacle = _native_width() if asked == "auto" else asked, None
    if asked == "auto":
        obstacle = "the run began with them" if older else _poor_fit(setup, chosen)
    if chosen != "pytorch" and not (obstacle := _impossible(setup, device) or obstacle):
        size, registers = _VECTORS[chosen]
        target = VectorUnit(
            size // job.model.dtype.itemsize, registers, job.model.dtype == torch.float64
        )
        job = replace(job, kernels=target)
        if not (obstacle := _unavailable()):
            job = replace(job, traits=trial.try_kernels(job, setup.network, setup.population.ids))
            obstacle = job.traits.kernel_obstacle
    if obstacle:
        if asked != "auto":
            log.warning("execution.kernels: the run takes PyTorch's instead, since %s.", obstacle)
        chosen, job = (
            "pytorch",
            replace(setup.job, traits=replace(job.traits, kernel_obstacle=obstacle)),
        )
    return replace(
        setup, job=job, experiment=setup.experiment.override({"execution.kernels": chosen})
    )


def _native_width() -> str:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "256-bit"
    widths = {"AVX2": "256-bit", "AVX512": "512-bit"}
    return widths.get(torch.backends.cpu.get_cpu_capability(), "pytorch")


def _impossible(setup: Setup, device: str) -> str | None:
    job = setup.job
    if device != "cpu":
        return "auxfed's are for CPUs"
    if job.engine != "batched":
        return "the loop engine has no others"
    if job.precision != "full":
        return f"auxfed's don't compute in {job.precision}"
    return None if job.traits.compiled_shapes else "no shape of batch is common"


def _poor_fit(setup: Setup, width: str) -> str | None:
    job = setup.job
    examples = job.step_sampler.totals(job.helper.partition.sizes[setup.population.ids])[0]
    if width == "pytorch":
        return "this processor has neither AVX2 nor NEON"
    if setup.cohort_size * examples.mean() * job.traits.work < _LEAST_WORK:
        return "a round is too short to repay compiling"
    weights = job.size + sum(tensor.numel() for tensor in job.frozen.values())
    if weights > (_MOST_USED_ONCE if job.traits.work < 2 * weights else _MOST_WEIGHTS):
        return "they are as fast for so large a model"
    return "auxfed's use one thread" if setup.experiment.execution.threads > 1 else None


def _unavailable() -> str | None:
    try:
        library()
    except (ImportError, OSError, RuntimeError) as error:
        return f"llvmlite can't be used here ({error})"
    return None
