"""Fingerprints of the user's code: of each module, and of what each setting depends on."""

from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from auxfed.preparation.data import Objects
from auxfed.preparation.setup import Setup
from auxfed_client.data.examples import digest, digest_each
from auxfed_client.data.shifts import FUNCTION
from auxfed_common import definitions, statements, usercode
from auxfed_common.settings.base import is_reference

_REFERENCES = (
    *("data.source", "data.collate", "model.name", "loss", "algorithm.name", "cohort.sampling"),
    *(f"compression.{message}.kind" for message in ("update", "probe", "broadcast")),
    *("aggregation.rule", "attack.kind", "evaluation.metrics", "local.optimizer"),
)
_PATCHES = "what a module patches on import"


def fingerprints(setup: Setup, objects: Objects) -> dict[str, Any]:
    """Returns the `code` and the `definitions` of a run.json."""
    used = _used(setup, objects)
    everything = [*(each for own in used.values() for each in own), *setup.trial.pipeline.parts()]
    is_users = cache(partial(usercode.is_users, defining=usercode.defining(everything)))
    found = {key: definitions.fingerprints(own, is_users, _of_array) for key, own in used.items()}
    sources = dict(sorted(usercode.sources(everything).items()))
    found[_PATCHES] = statements.patches(sources)
    return {
        "code": {name: digest(text) for name, text in sources.items()},
        "definitions": {key: own for key, own in found.items() if own},
    }


def _used(setup: Setup, objects: Objects) -> dict[str, list[Any]]:
    """Returns the objects that each setting stands for."""
    settings = {leaf.key: leaf.value for leaf in setup.experiment.leaves()}
    given = {
        "model.name": objects.model,
        "data.source": objects.train,
        "data.collate": objects.collate,
        "loss": objects.loss,
        "algorithm.name": objects.algorithm,
    }
    used: dict[str, list[Any]] = {}
    for key in _REFERENCES:
        names = settings[key] if isinstance(settings[key], list) else [settings[key] or ""]
        named = (usercode.Reference(key, name).load() for name in names if is_reference(name))
        used[key] = [*named] if given.get(key) is None else [given[key]]
    shifts = (name for phase in setup.experiment.phases for name in phase.shift.function if name)
    used[FUNCTION] = [usercode.Reference(FUNCTION, name).load() for name in dict.fromkeys(shifts)]
    used["model.name"] += setup.network.module.modules()
    used["loss"].append(setup.problem.loss.load())
    used["algorithm.name"].append(setup.trial.algorithm)
    return used


def _of_array(value: Any) -> str | None:
    if isinstance(value, nn.Module):
        return repr(value)
    if isinstance(value, Tensor):
        return digest_each([value.detach().cpu().to_dense()])
    if isinstance(value, np.generic | np.ndarray) and value.dtype != object:
        return digest(value.tobytes())
    return None
