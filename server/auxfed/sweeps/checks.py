"""What a sweep checks first: that each of its runs can start, and is like those already stored."""

from collections.abc import Iterable
from typing import Any

from auxfed.config.experiment import Experiment
from auxfed.config.reading import flatten
from auxfed.preparation.data import Datasets, Objects
from auxfed.preparation.setup import prepare
from auxfed.runs import metadata
from auxfed.storage.folder import RunFolder
from auxfed_client.data.examples import Data, digest
from auxfed_common.errors import InputError
from auxfed_common.settings.base import Affects

_HARMLESS: Any = {"outer": True, "local": {"lr"}, "algorithm": {"a", "mu", "beta", "form"}}
"""No value of these can make preparing a run fail."""


def check_sweep(
    experiments: list[Experiment],
    stored: Iterable[RunFolder],
    datasets: Datasets,
    allow_changes: bool,
) -> None:
    """Refuses a bad value now, and not in its run's turn, and inputs unlike the stored runs'."""
    code: dict[str, str] = {}
    for experiment in {e.model_dump_json(exclude=_HARMLESS): e for e in experiments}.values():
        code |= _fingerprints(experiment, datasets)["code"]
    unchecked = {_inputs(experiment) for experiment in experiments}
    for folder in stored:
        before, experiment = folder.metadata()["fingerprints"], folder.experiment_as_run()
        if not allow_changes and (edited := metadata.edited_modules(before["code"], code)):
            raise InputError(
                f"{edited[0]}.py has changed since {folder.path} was run. To mix their results, "
                "pass --allow-changes"
            )
        if _inputs(experiment) in unchecked:  # one stored run stands for all that read the same
            unchecked.remove(_inputs(experiment))
            _check_inputs(folder, before, experiment, datasets)


def settings_fingerprint(experiment: Experiment, data: Data) -> str:
    """Returns what sweep.json keeps of a run: not the defaults, to which a release may add."""
    idle = {leaf.key for leaf in experiment.leaves() if leaf.affects is Affects.NOTHING}
    idle.remove("data.memory_gb")  # stored sweeps have it in theirs
    given = flatten(experiment.model_dump(mode="json", exclude_defaults=True))
    settings = {key: value for key, value in given if key not in idle}
    return digest(settings, *(split.fingerprint() for split in data.splits().values()))


def _inputs(experiment: Experiment) -> tuple[object, ...]:
    data, model = experiment.data, experiment.model
    return data.source, data.path, data.test_path, model.name, model.weights, experiment.loss


def _check_inputs(
    folder: RunFolder, before: dict[str, Any], experiment: Experiment, datasets: Datasets
) -> None:
    """Prepares a stored run from today's files, and compares it with what it began with."""
    quick = {"algorithm": {"name": "fedavg"}, "evaluation.metrics": [], "execution.engine": "loop"}
    now = _fingerprints(experiment.override(quick), datasets)
    for key, what in {"data": "The data, or who holds it,", "weights": "model.weights"}.items():
        if before.get(key, now[key]) != now[key]:
            raise InputError(
                f"{what} has changed since {folder.path} was run. For other settings or data, "
                "choose another --out"
            )


def _fingerprints(experiment: Experiment, datasets: Datasets) -> dict[str, Any]:
    setup = prepare(experiment, Objects(), datasets.read(experiment))
    return metadata.fingerprints(setup.experiment, setup.job, setup.network.module, Objects())
