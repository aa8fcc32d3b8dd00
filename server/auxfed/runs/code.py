"""Fingerprints of the user's code: of each module, and of what each setting depends on."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

from auxfed.preparation.data import Objects
from auxfed.preparation.setup import Setup
from auxfed_client.data.examples import digest
from auxfed_common import usercode
from auxfed_common.definitions import Definitions, Name
from auxfed_common.errors import OUR_PACKAGES
from auxfed_common.settings.base import is_reference

_REFERENCES = (
    *("data.source", "data.collate", "model.name", "loss", "algorithm.name", "cohort.sampling"),
    *(f"compression.{message}.kind" for message in ("update", "probe", "broadcast")),
    *("aggregation.rule", "attack.kind", "evaluation.metrics"),
)
_ANY = "what a module does on import"


def fingerprints(setup: Setup, objects: Objects) -> dict[str, Any]:
    """Returns the `code` and the `definitions` of a run.json."""
    job, settings = setup.job, {leaf.key: leaf.value for leaf in setup.experiment.leaves()}
    used: dict[str, list[Any]] = {
        "model.name": [*setup.network.module.modules(), objects.model],
        "loss": [job.loss.load()],
        "algorithm.name": [job.algorithm],
        "data.collate": [objects.collate_function(setup.experiment)],
        "data.source": [objects.train],
    }
    everything = [*(each for objects in used.values() for each in objects), *job.pipeline.parts()]
    for key, given in {"model.name": objects.model, "data.source": objects.train}.items():
        if given is None and is_reference(settings[key]):
            everything.append(usercode.Reference(key, settings[key]).load())
    sources = dict(sorted(usercode.sources(everything).items()))
    definitions = Definitions(sources)
    by_key = {_ANY: definitions.effects()}
    for key in _REFERENCES:
        values = settings[key] if isinstance(settings[key], list) else [settings[key] or ""]
        roots = {Name(*value.split(":", 1)) for value in values if is_reference(value)}
        roots |= {name for each in used.get(key, ()) for name in _names(each)}
        by_key[key] = definitions.fingerprints(roots)
    return {
        "code": {name: digest(text) for name, text in sources.items()},
        "definitions": {key: found for key, found in by_key.items() if found},
    }


def _names(value: Any) -> Iterator[Name]:
    """Yields the top-level definitions that an object comes from."""
    if isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _names(each)
    elif isinstance(value, partial):
        yield from _names([value.func, value.args, value.keywords])
    else:
        kind = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
        module = getattr(kind, "__module__", None) or ""
        if module.partition(".")[0] not in (*OUR_PACKAGES, "builtins", "torch"):
            yield Name(module, kind.__qualname__.partition(".")[0])
