"""Finding room for the per-client state, or refusing the run before it starts."""

import math
import shutil
import tempfile
from pathlib import Path

from auxfed.config.experiment import Experiment
from auxfed.coordinator.population import Roles
from auxfed.coordinator.store import ClientStore
from auxfed_client.workers.job import Job
from auxfed_common import machine
from auxfed_common.errors import InputError


def memory_budget(experiment: Experiment) -> float:
    """Returns how many bytes of clients' states may stay in memory."""
    gigabytes = experiment.execution.state_memory_gb
    return machine.memory() / 4 if gigabytes is None else gigabytes * 1e9


def open_store(experiment: Experiment, job: Job, roles: Roles, out: Path | None) -> ClientStore:
    """Returns an empty store, if the states that the run will make fit in memory and on disk."""
    budget = memory_budget(experiment)
    store = ClientStore(job.state_width, job.model.dtype, budget, out)
    if not store.width:
        return store
    # A probe's residuals are a state of their own, and so is a client's model at the best round.
    clients, sizes = len(roles.population), [roles.cohort_size] if job.stored_widths else []
    sizes += [roles.probe_size] if job.probe_residuals else []
    selects = experiment.evaluation.select or experiment.evaluation.patience
    sizes += [roles.cohort_size] if selects and job.has_personal_models else []
    cohort = sum(sizes)
    visited = sum(clients * (1 - max(0, 1 - size / clients) ** experiment.rounds) for size in sizes)
    store.most_states = math.ceil(visited) + cohort
    state = visited * store.state_bytes
    needed = max(0, state + cohort * store.state_bytes - budget)
    place = Path(tempfile.gettempdir())
    if out:  # two checkpoints are kept, less what a resumed run has already written
        place = next(folder for folder in (out, *out.parents) if folder.exists())
        needed += 2 * state - sum(file.stat().st_size for file in out.glob("checkpoint/*"))
    if needed > (free := shutil.disk_usage(place).free):
        raise InputError(
            f"This run would store state for about {visited:,.0f} clients, which needs "
            f"{needed / 1e9:,.1f} GB of disk, and {place} has {free / 1e9:,.1f} GB. AuxMOM stores "
            "none with algorithm.form: shared, and a local optimizer none with local.state: reset"
        )
    return store
