"""How many clients make a chunk. It depends on the experiment, never on the workers or timing."""

import math

import numpy as np
from numpy.typing import NDArray

from auxfed.backends.sums import halved
from auxfed_client.data.partition import Indices
from auxfed_client.data.sampling import Sampler
from auxfed_client.privacy.batches import piece_size
from auxfed_client.workers.plan import Plan
from auxfed_client.workers.problem import Problem
from auxfed_client.workers.states import PROBE_RESIDUALS, declared_sizes
from auxfed_client.workers.trial import Trial

# Costs are in multiplications of a forward pass.
_STEP_COST = {"loop": 3e6, "batched": 1e5}
"""What each client's step costs besides its arithmetic."""
_WORK = {"cpu": 4e8, "cuda": 2e11}
"""What a chunk must cost for its own overhead to be slight."""
_TURN, _MOST_WORK = 1e8, 2e9
"""On auxfed's kernels: what a chunk's Python costs, and the most that a chunk should."""
_CACHE = 32e6
"""The bytes that a chunk may hold on a CPU. On a GPU, it has a quarter of the worker's share."""
_GPU_CLIENTS = 128
"""More in a chunk make a GPU no busier, and leave a large cohort too few chunks for many GPUs."""


def chunk_count(cohort: int, size: int) -> int:
    """Returns how many chunks of at most `size` clients a round usually has."""
    return sum(1 for _ in halved(np.ones(cohort), size, range).items())


def client_costs(
    plan: Plan, sampler: Sampler, sizes: Indices, clients: Indices | None = None
) -> NDArray[np.float64]:
    """Returns what the batches of clients with these many examples cost."""
    examples, steps = sampler.totals(sizes, clients)
    return examples * float(plan.info.work) + np.maximum(steps, 1) * _STEP_COST[plan.engine]


def client_bytes(problem: Problem, plan: Plan, trial: Trial, on_gpu: bool) -> int:
    """Returns about the most that each client of a chunk takes on its device at once."""
    stored, word = declared_sizes(problem, trial), problem.model.dtype.itemsize
    if not trial.probes_with_steps:
        stored = {name: n for name, n in stored.items() if not name.startswith(PROBE_RESIDUALS)}
    numbers, probe = sum(stored.values()) // word, trial.algorithm.probe
    if plan.engine == "batched":
        moments = sum(trial.optimizer.state_widths(problem.layout.size).values())
        vectors = 1 + bool(probe) + 2 * bool(moments or trial.local.clip)
        vectors += 2 * (trial.has_personal_models or trial.takes_own_steps)
        numbers += vectors * problem.layout.size + (0 if trial.stores_optimizer else moments)
    if plan.engine == "batched" and not plan.kernels:  # kernels hold one client's activations
        widths = [trial.step_sampler.pass_width(int(problem.helper.partition.sizes.max()))]
        if probe:
            widths.append(trial.probe_sampler.pass_width(int(problem.target.partition.sizes.max())))
        numbers += min(max(widths), plan.info.largest_batch()) * plan.info.activations
    if on_gpu and plan.engine == "batched":  # the weights and the gradient, in parts and whole
        examples = min(2 * max(widths), piece_size(plan, problem.layout.size))
        numbers += 3 * problem.layout.size * (1 + examples if trial.pipeline.examples else 1)
    # A GPU's kernels also hold gradients and workspaces, which a CPU takes a client at a time.
    return max(1, numbers * word * (3 if on_gpu else 1))


def choose_chunk_size(problem: Problem, plan: Plan, trial: Trial, cohort: int, device: str) -> int:
    """Returns a size that fits and spreads over many workers, yet repays a chunk's overhead."""
    typical = np.array([math.ceil(problem.helper.partition.sizes.mean())])
    cost, on_gpu = client_costs(plan, trial.step_sampler, typical)[0], device == "cuda"
    room = plan.device_bytes / 4 if on_gpu else _CACHE
    fitting = room / client_bytes(problem, plan, trial, on_gpu)
    if plan.kernels:
        most = min(_MOST_WORK / cost, math.ceil(cohort / _quickest_count(cost * cohort)))
        # Only one client need fit in the cache. But the allocator doesn't reuse larger tensors.
        fitting = min(3 * fitting, room / problem.layout.size / problem.model.dtype.itemsize)
    else:
        work = _WORK[device if plan.engine == "batched" else "cpu"]  # one at a time fills no device
        most = min(work / cost, _GPU_CLIENTS if on_gpu else (cohort + 1) // 2)
    return max(1, int(min(most, fitting, cohort)))


def _quickest_count(work: float) -> int:
    """Returns how many chunks end soonest, rounded down to a power of two.

    Threads take turns at Python, so n chunks on as many cores take n·turn + work / n.
    """
    return 1 << max(0, int(math.log2(math.sqrt(work / _TURN))))
