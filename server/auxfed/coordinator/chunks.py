"""How many clients make a chunk. It depends on the experiment, never on the workers or timing."""

import math

import numpy as np
from numpy.typing import NDArray

from auxfed.backends.sums import halved
from auxfed_client.data.partition import Indices
from auxfed_client.data.sampling import Sampler
from auxfed_client.engines.optimizers import state_widths
from auxfed_client.workers.hooks import overrides
from auxfed_client.workers.job import Job

# Costs are in multiplications of a forward pass.
_STEP_COST = {"loop": 3e6, "batched": 1e5}
"""What each client's step costs besides its arithmetic."""
_WORK = {"kernels": 2.5e8, "cpu": 4e8, "cuda": 2e11}
"""What a chunk must cost for its own overhead to be slight."""
_BYTES = {"cpu": 32e6, "cuda": 4e9}
"""What a chunk may hold: a CPU's share of its cache, or a part of a small GPU."""
_GPU_CLIENTS = 128
"""More in a chunk make a GPU no busier, and leave a large cohort too few chunks for many GPUs."""


def chunk_count(cohort: int, size: int) -> int:
    """Returns how many chunks of at most `size` clients a round usually has."""
    return sum(1 for _ in halved(np.ones(cohort), size, range).items())


def client_costs(job: Job, sampler: Sampler, sizes: Indices) -> NDArray[np.float64]:
    """Returns what the batches of clients with these many examples cost."""
    examples, steps = sampler.totals(sizes)
    return examples * float(job.traits.work) + np.maximum(steps, 1) * _STEP_COST[job.engine]


def client_bytes(job: Job) -> int:
    """Returns about the most that each client of a chunk takes on its device at once."""
    numbers, probe = sum(job.stored_widths.values()), job.algorithm.probe
    if job.engine == "batched":
        moments = sum(state_widths(job.local, job.layout.size).values())
        vectors = 1 + bool(probe) + 2 * bool(moments or job.local.clip)
        vectors += 2 * (job.has_personal_models or overrides(job.algorithm, "take_steps"))
        numbers += vectors * job.layout.size + (moments if job.local.state == "reset" else 0)
    if job.engine == "batched" and not job.kernels:  # kernels hold one client's activations
        widths = [job.step_sampler.width(int(job.helper.partition.sizes.max()))]
        if probe:
            widths.append(job.probe_sampler.width(int(job.target.partition.sizes.max())))
        numbers += min(max(widths), job.traits.largest_batch()) * job.traits.activations
    return max(1, numbers * job.model.dtype.itemsize)


def choose_chunk_size(job: Job, cohort: int, device: str) -> int:
    """Returns a size that fits and spreads over many workers, yet repays a chunk's overhead."""
    kind = "kernels" if job.kernels else device
    typical = np.array([math.ceil(job.helper.partition.sizes.mean())])
    cost = client_costs(job, job.step_sampler, typical)[0]
    work = _WORK[kind if job.engine == "batched" else "cpu"]  # one at a time fills no device
    on_gpu = device == "cuda"
    # A GPU's kernels also hold gradients and workspaces, which a CPU takes a client at a time.
    fitting = _BYTES[device] / (client_bytes(job) * (3 if on_gpu else 1))
    return max(
        1, int(min(work / cost, fitting, _GPU_CLIENTS if on_gpu else (cohort + 1) // 2, cohort))
    )
