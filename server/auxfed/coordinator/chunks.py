"""How many clients make a chunk. It depends on the experiment, never on the workers or timing."""

import math
from dataclasses import replace

from auxfed.preparation.setup import Setup
from auxfed_client.job import Job

# For each device type: the multiplications in a chunk's forward passes, and the bytes it may hold.
_LIMITS = {"cpu": (4e8, 24e6), "cuda": (2e11, 2e9)}
# What a step costs a CPU besides its arithmetic, in multiplications.
_STEP_OVERHEAD = {"loop": 3e6, "batched": 1e5}


def chunked(setup: Setup, device: str) -> Setup:
    """The set-up with its chunk size filled in."""
    size = setup.experiment.execution.chunk_size
    size = size or _chunk_size(setup.job, setup.cohort_size, device)
    return replace(setup, experiment=setup.experiment.override({"execution.chunk_size": size}))


def _chunk_size(job: Job, cohort: int, device: str) -> int:
    """Small enough to spread over workers and to stay in cache, large enough to repay a message.

    The number of chunks is a power of two where it can be, as most pools share that evenly.
    """
    work_limit, memory_limit = _LIMITS[device]
    batches = job.step_sampler.sizes(math.ceil(job.helper.partition.sizes.mean()))
    work = sum(batches) * job.traits.work + len(batches) * _STEP_OVERHEAD[job.engine]
    numbers = sum(job.stored_widths.values())
    if job.engine == "batched":
        numbers = max(numbers, job.size) + max(batches) * job.traits.activations
    else:
        work_limit = _LIMITS["cpu"][0]  # one client at a time fills no device
    fits = max(1, min(work_limit / work, memory_limit / max(1, numbers * job.model.dtype.itemsize)))
    chunks: int = 2 ** math.ceil(math.log2(max(2 if device == "cpu" else 1, cohort / fits)))
    size = math.ceil(cohort / chunks)
    return size if math.ceil(cohort / size) == chunks else max(1, size - 1)
