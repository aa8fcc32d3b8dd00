"""The result of a stored run. It takes no lock, starts no worker, and writes nothing."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load as load_tensors

from auxfed.backends.opening import coordinating
from auxfed.coordinator.selection import Selection
from auxfed.coordinator.state import State
from auxfed.coordinator.store import ClientStore
from auxfed.preparation.data import Objects
from auxfed.preparation.export import Exporter
from auxfed.preparation.setup import Setup, prepare, state_of
from auxfed.preparation.store import memory_budget
from auxfed.runs import metadata
from auxfed.runs.models import model_rows
from auxfed.runs.result import Lines, Result, result_of
from auxfed.storage import files
from auxfed.storage.checkpoints import Checkpoints
from auxfed.storage.folder import RunFolder
from auxfed_client.model.personal import ClientModels
from auxfed_common.errors import InputError, reading


def load(folder: RunFolder, objects: Objects) -> Result:
    """Returns a run as of its last checkpoint, or of its model's file if that is later."""
    about, experiment = folder.metadata(), folder.experiment_as_run()
    metadata.check_objects(about, objects, "load")
    with coordinating(experiment):
        setup = prepare(experiment.override({"execution.engine": "loop"}), objects)
        job, budget = setup.job, memory_budget(experiment)
        was = about["fingerprints"]
        now = metadata.fingerprints(experiment, job, setup.network.module, objects)
        metadata.check_inputs(was, now, "loaded")
        if was["frozen"] != now["frozen"]:
            raise InputError("The model's frozen weights aren't those that this run began with")
        records, rows, best = [*folder.records()], None, None
        with closing(ClientStore(job.state_width, job.model.dtype, budget)) as store:
            checkpoints, personal = Checkpoints(folder.checkpoints, store), job.has_personal_models
            state = checkpoints.load(lambda round: round <= len(records), clients=personal)
            if state and state.round >= about["round"]:
                selection = Selection.of(setup.goal, records[: state.round])
                state = selection.kept_in(state, state, store if personal else None)
                store.commit(state.round)
                rows = model_rows(store, job.models_width, budget) if personal else None
            else:
                state = _read_model(setup, folder.model_file, about["round"])
                if about.get("best_round"):
                    best = _read_model(setup, folder.best_file, about["best_round"])
        return result_of(
            experiment,
            job,
            Exporter(setup.network, job, experiment.model.save == "all"),
            state,
            status=about["status"],
            out=folder.path,
            records=records[: state.round].copy,
            client_scores=partial(_until, state.round, folder.client_scores()),
            rows=rows,
            best=best,
        )


def _until(round: int, lines: Lines) -> Iterable[dict[str, Any]]:
    return (line for line in lines() if line["round"] <= round)


def _read_model(setup: Setup, path: Path, round: int) -> State:
    network, job = setup.network, setup.job
    network.load_buffers(job.first_buffers)
    with reading(path):
        saved = load_tensors(path.read_bytes())
        trained = {
            name: saved[name] for name in (*network.names, *saved.keys() & job.first_buffers)
        }
        network.module.load_state_dict(trained, strict=False)
    whole = ClientModels(network.weights(), network.buffers())
    return state_of(job, whole, round)


def export_clients(result: Result, out: Path, clients: list[str], best: bool) -> int:
    """Writes a file for each of the named clients, or for all. Returns how many."""
    roster, models = result._roster, result._models
    if models is None or not models.personal:
        raise InputError(f"{result.out}: all its clients have the model in model.safetensors")
    numbers = [roster.number(name) for name in clients] or range(len(roster.sizes))
    RunFolder(out).check_unused()
    for number in numbers:
        content = models.file(number, best)
        out.mkdir(parents=True, exist_ok=True)
        files.write_bytes(out / f"client-{number}.safetensors", content)
    return len(numbers)
