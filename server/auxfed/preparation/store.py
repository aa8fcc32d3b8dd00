"""Finding room for the per-client state, or refusing the run before it starts."""

import shutil
import tempfile
from pathlib import Path

from auxfed.preparation.setup import Setup
from auxfed.state.store import ClientStore
from auxfed_client.workers.states import MODELS, OWN_MODEL, PROBE_RESIDUALS, declared_sizes
from auxfed_common import machine
from auxfed_common.errors import InputError
from auxfed_common.settings.operation import ExecutionSettings


def memory_budget(execution: ExecutionSettings) -> float:
    """Returns how many bytes of clients' states may stay in memory."""
    gigabytes = execution.state_memory_gb
    return machine.memory() / 4 if gigabytes is None else gigabytes * 1e9


def open_store(setup: Setup, out: Path | None) -> ClientStore:
    """Returns an empty store, if the states that the run will make fit in memory and on disk."""
    experiment = setup.experiment
    roles = setup.roles
    declared = declared_sizes(setup.problem, setup.trial)
    store, clients = (
        ClientStore(memory_budget(experiment.execution), declared, out),
        len(roles.population),
    )
    if not declared:
        return store
    selects = experiment.evaluation.select or experiment.evaluation.patience
    state = new = visited = 0.0
    for name, size in declared.items():
        size *= 2 if selects and name.startswith(MODELS) else 1  # it is kept for the best round too
        cohort = roles.probe_size if name.startswith(PROBE_RESIDUALS) else roles.cohort_size
        holders = clients * (1 - max(0, 1 - cohort / clients) ** experiment.rounds)
        holders = clients if setup.trial.is_on_graph and name == OWN_MODEL else holders
        state, new, visited = state + holders * size, new + cohort * size, max(visited, holders)
    if setup.trial.is_on_graph:  # each node also keeps what a coordinator would
        first, visited = setup.first_state, clients
        outer = (experiment.outer.optimizer != "lookahead") + experiment.outer.is_adaptive
        node = (outer + bool(setup.trial.pipeline.links)) * first.x.nbytes
        node += sum(value.nbytes for value in first.algorithm.values())
        state, new = state + clients * node, new + roles.cohort_size * node
    needed = max(0, state + new - store.budget)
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
