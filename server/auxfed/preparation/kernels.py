"""Chooses between auxfed's kernels and PyTorch's, once for a whole run.

The rule that chooses the kernels reads the work of one round and this machine's processor. It never
reads the number of rounds, the workers or the cache, since the choice decides how sums round.

The kernels are compiled for AVX2, AVX-512 or ARM's NEON, and need no compiler to be installed. ARM
has been run only in an emulator. Under `execution.kernels: auto`, a run takes them if all of this
holds:

- It is on a CPU, on the `batched` engine, with one thread a worker, and with neither bfloat16 nor
  example-level privacy.
- A round's forward passes make at least 10 million multiplications, since less wouldn't repay
  compiling.
- The model has at most 20 million weights, or one million if an example uses each about once, as in
  a perceptron. Beyond that, reading the weights takes the time, and PyTorch's kernels do as well.

`256-bit` or `512-bit` asks for them whatever the sizes and threads. The run prints its choice and
the reason and stores both, so every worker and every resume uses the same kernels. To resume where
they can't run, set `execution.kernels=pytorch` and allow changes.

Up to six shapes of batch are compiled, each with at least 3% of the examples. Rarer shapes, and
operations that have no kernel, go to PyTorch. Compiled code is kept in your cache folder or in
`AUXFED_KERNEL_CACHE`, and can be deleted at any time. PyTorch's kernels take ordinary 2-D
convolutions with their channels last in memory, which is faster on a CPU. Unusual ones, such as a
strided 1 × 1 layer on three channels, keep them first, since oneDNN has faults there.
"""

import platform
from dataclasses import replace

import torch

from auxfed_client.data.partition import Indices
from auxfed_client.engines.outputs import PIECE
from auxfed_client.kernels.library import library
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.preflight import passes
from auxfed_client.workers.plan import Plan
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError
from auxfed_common.settings.operation import ExecutionSettings

_VECTORS = {"256-bit": (32, 16), "512-bit": (64, 32)}
"""A vector's bytes, and how many fit in the registers. ARM holds each in two of its 32."""
_LEAST_WORK = 1e7
"""Multiplications in a round's forward passes. With fewer, a round is over in milliseconds."""
_SCORED_WORK = 5e8
"""Multiplications in a batch of an evaluation. Each worker records one, at PyTorch's speed."""
_MOST_WEIGHTS = 2e7
_MOST_USED_ONCE = 1e6
"""Where an example uses each weight about once, as in a perceptron, reading the weights takes the
time. Beyond these, PyTorch's kernels do better, since a chunk's clients share one copy."""


def choose_kernels(
    worker: Worker, clients: Indices, cohort: int, settings: ExecutionSettings
) -> tuple[Plan, str]:
    """Returns the worker's plan with its kernels, and their name for `execution.kernels`.

    Kernels that are asked for by name are used, or refused.
    """
    asked, tried = settings.kernels, worker.plan
    chosen, obstacle = native_width() if asked == "auto" else asked, None
    if asked == "auto":
        obstacle = _poor_fit(worker, clients, cohort, settings.threads, chosen)
    if chosen != "pytorch" and not (obstacle := _impossible(worker) or obstacle or _unavailable()):
        (size, registers), dtype = _VECTORS[chosen], worker.problem.model.dtype
        unit = VectorUnit(size // dtype.itemsize, registers, dtype == torch.float64)
        tried = replace(tried, kernels=unit)
        tried = replace(tried, info=passes.try_kernels(worker.with_plan(tried), clients))
        obstacle = tried.info.kernel_obstacle
    if not obstacle:
        if tried.info.scores_with_kernels:
            pieces = max(4, int(_SCORED_WORK / max(1, tried.info.work) / PIECE))
            tried = replace(tried, scoring_size=min(tried.scoring_size, pieces * PIECE))
        return tried, chosen
    if asked != "auto":
        raise InputError(
            f"execution.kernels: {asked} can't be used, since {obstacle}. Set "
            "execution.kernels=pytorch. To resume a stored run with that, also allow changes "
            "(allow_changes), since its sums will round in another way"
        )
    return replace(worker.plan, info=replace(tried.info, kernel_obstacle=obstacle)), "pytorch"


def native_width() -> str:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "256-bit"
    widths = {"AVX2": "256-bit", "AVX512": "512-bit"}
    return widths.get(torch.backends.cpu.get_cpu_capability(), "pytorch")


def _impossible(worker: Worker) -> str | None:
    if worker.device.type != "cpu":
        return "auxfed's are for CPUs"
    if worker.plan.engine != "batched":
        return "the loop engine has no others"
    if worker.trial.pipeline.examples:
        return "auxfed's don't give each example's gradient"
    if worker.problem.precision != "full":
        return f"auxfed's don't compute in {worker.problem.precision}"
    return None if worker.plan.info.compiled_shapes else "no shape of batch is common"


def _poor_fit(
    worker: Worker, clients: Indices, cohort: int, threads: int, width: str
) -> str | None:
    held = worker.problem.helper.partition.sizes[clients]
    examples = worker.trial.step_sampler.totals(held, clients)[0]
    if width == "pytorch":
        return "this processor has neither AVX2 nor NEON"
    if cohort * examples.mean() * worker.plan.info.work < _LEAST_WORK:
        return "a round is too short to repay compiling"
    weights = worker.problem.layout.size + sum(
        tensor.numel() for tensor in worker.problem.frozen.values()
    )
    if weights > (_MOST_USED_ONCE if worker.plan.info.work < 2 * weights else _MOST_WEIGHTS):
        return "they are as fast for so large a model"
    return "auxfed's use one thread" if threads > 1 else None


def _unavailable() -> str | None:
    try:
        library()
    except (ImportError, OSError, RuntimeError) as error:
        return f"llvmlite can't be used here ({error})"
    return None
