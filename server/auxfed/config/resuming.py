"""Which settings may change when a run is resumed."""

from typing import Any

from auxfed.config.defaults import with_defaults
from auxfed.config.experiment import Experiment, Overrides
from auxfed.config.reading import flatten
from auxfed_common.errors import InputError

_ROUNDING = tuple(
    f"execution.{key}" for key in ("engine", "kernels", "chunk_size", "threads", "deterministic")
)
_FIXED = ("execution.precision",)
# The data and the code may move, since their fingerprints are checked. So is the device's type.
_FREE = (
    *("rounds", "code", "data.path", "data.test_path", "data.memory_gb"),
    *("model.weights", "model.save"),
)
_FREE_SECTIONS = ("execution.", "monitor.", "checkpoint.")
# Unless they are given, a run settles these when it starts.
_SETTLED = (
    *("data.normalize", "partition.kind", "partition.clients"),
    *("local.schedule.rounds", "outer.schedule.rounds", "execution.engine", "execution.kernels"),
    "execution.chunk_size",
)


def resumed(stored: Experiment, overrides: Overrides, done: int, allow_changes: bool) -> Experiment:
    experiment = stored.override(overrides)
    before, after = (dict(flatten(e.model_dump(mode="json"))) for e in (stored, experiment))
    for key in sorted(before.keys() | after.keys()):
        if before.get(key) == after.get(key):
            continue
        if key in _ROUNDING and not allow_changes:
            raise InputError(
                f"{key}: changing it alters how sums round, and so the weights. To go on "
                "regardless, pass --allow-changes"
            )
        if not _is_free(key):
            raise InputError(
                f"{key}: a resumed run can't change it. To start a new run from this one's "
                "weights, set model.weights to its model.safetensors"
            )
    if experiment.rounds < done:
        raise InputError(f"rounds: this run has already finished {done} rounds")
    return experiment


def _is_free(key: str) -> bool:
    return key not in _FIXED and (key in _FREE or key.startswith(_FREE_SECTIONS))


def decisive(experiment: Experiment) -> dict[str, Any]:
    """The settings that decide a run's result, less the defaults, to which a release may add."""
    values = flatten(experiment.model_dump(mode="json", exclude_defaults=True))
    free = "code", "model.save", *_FREE_SECTIONS
    return {k: v for k, v in values if k in (*_ROUNDING, *_FIXED) or not k.startswith(free)}


def differences(stored: Experiment, asked: Experiment) -> dict[str, Any]:
    """The overrides that make a stored run the one asked for, whose defaults aren't filled in."""
    before, after = (dict(flatten(e.model_dump(mode="json"))) for e in (stored, asked))
    settled = {key: before[key] for key in _SETTLED if after[key] in (None, "auto")}
    return with_defaults(asked.override(settled)).model_dump(mode="json")
