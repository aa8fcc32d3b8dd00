"""What a sweep checks first: that each of its runs can start, and is like those already stored."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from auxfed.config.experiment import Experiment
from auxfed.config.reading import flatten
from auxfed.preparation.checks import check_auto_lr, check_factors
from auxfed.preparation.data import Datasets, Objects
from auxfed.preparation.setup import prepare
from auxfed.runs import metadata
from auxfed.storage.folder import RunFolder
from auxfed_client.data.examples import Data, digest
from auxfed_client.workers.job import Job
from auxfed_common.errors import InputError
from auxfed_common.settings.base import Affects

_INPUTS = {"data", "partition", "model", "loss", "dtype", "target", "system"}
"""The settings that decide what a run makes of its files."""
_FACTORS: Any = {"outer": True, "local": {"lr"}, "algorithm": {"a", "mu", "beta", "form"}}
"""Runs that differ only in these need preparing only once."""
_FIXED = {"data": "The data, or who holds it,", "weights": "model.weights", "trace": "system.trace"}
_ALLOWABLE = {
    **dict.fromkeys(("model", "frozen"), "The model's shape or a frozen weight"),
    "layers": "A layer of the model",
    "start": "The first model, which a function would make from the seed,",
    "loss": "The loss",
    "algorithm": "An attribute of the algorithm",
}
"""Fingerprints that may differ from a stored run's, if that is allowed."""


def check_sweep(
    experiments: list[Experiment],
    stored: Iterable[RunFolder],
    datasets: Datasets,
    allow_changes: bool,
) -> dict[str, str]:
    """Refuses a bad value now, and not in its run's turn, and inputs unlike the stored runs'.

    Returns the fingerprints of the user's code.
    """
    code: dict[str, str] = {}
    for experiment in experiments:
        check_auto_lr(experiment, datasets.objects.algorithm is not None)
        check_factors(experiment)
    for experiment in {e.model_dump_json(exclude=_FACTORS): e for e in experiments}.values():
        code |= metadata.code_fingerprints(*_prepared(experiment, datasets))
    in_use, checked = {_sources(experiment) for experiment in experiments}, set()
    for folder in stored:
        metadata.check_objects(about := folder.metadata(), datasets.objects, "sweep")
        before, experiment = about["fingerprints"], folder.experiment_as_run()
        edited = metadata.edited_modules(before["code"], code)
        changed = [name if name.startswith("__main__.") else f"{name}.py" for name in edited]
        inputs = experiment.model_dump_json(include=_INPUTS, exclude={"partition": {"seed"}})
        if _sources(experiment) in in_use and inputs not in checked:
            checked.add(inputs)  # one stored run stands for all that read the same
            changed += _changed_inputs(folder, before, experiment, datasets)
        if changed and not allow_changes:
            raise InputError(
                f"{changed[0]} has changed since {folder.path} was run. To mix their results, "
                "pass --allow-changes"
            )
    return code


def settings_fingerprint(experiment: Experiment, data: Data) -> str:
    """Returns what sweep.json keeps of a run: not the defaults, to which a release may add."""
    idle = {leaf.key for leaf in experiment.leaves() if leaf.affects is Affects.NOTHING}
    idle.remove("data.memory_gb")  # stored sweeps have it in theirs
    given = flatten(experiment.model_dump(mode="json", exclude_defaults=True))
    settings = {key: value for key, value in given if key not in idle}
    return digest(settings, *(split.fingerprint() for split in data.splits().values()))


def _sources(experiment: Experiment) -> tuple[object, ...]:
    """Returns the files and the code that it needs. A dropped arm's may be gone."""
    data, model = experiment.data, experiment.model
    files = (
        data.path,
        data.test_path,
        experiment.partition.path,
        model.weights,
        experiment.system.trace,
    )
    return *files, data.source, model.name, experiment.loss


def _changed_inputs(
    folder: RunFolder, before: dict[str, Any], experiment: Experiment, datasets: Datasets
) -> list[str]:
    """Prepares a stored run from today's files, and compares it with what it began with.

    Refuses other data or first weights, and returns the changes that may be allowed.
    """
    quick = {
        "algorithm": {"name": "fedavg"},
        "cohort.sampling": None,
        "cohort.args": {},
        "local.lr": experiment.local.nominal_lr,
        "evaluation": {"by_client": experiment.evaluation.by_client},
        "execution.engine": "loop",
    }
    now = metadata.fingerprints(*_prepared(experiment.override(quick), datasets))
    for key, what in _FIXED.items():
        if before[key] not in (now[key], "unknown"):
            raise InputError(
                f"{what} has changed since {folder.path} was run. For other settings or data, "
                "choose another --out"
            )
    return [what for key, what in _ALLOWABLE.items() if before[key] not in (now[key], "unknown")]


def _prepared(
    experiment: Experiment, datasets: Datasets
) -> tuple[Experiment, Job, nn.Module, Objects]:
    """Prepares a run, and returns what its fingerprints are taken of."""
    setup = prepare(experiment, datasets.objects, datasets.read(experiment))
    return setup.experiment, setup.job, setup.network.module, datasets.objects
