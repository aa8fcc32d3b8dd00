"""Fingerprints of the user's objects, which may have been made in a notebook and have no source."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from auxfed.config.experiment import Experiment
from auxfed_client.data.examples import Data, Examples, digest, digest_each
from auxfed_client.randomness import seed_globals
from auxfed_client.trees import leaves
from auxfed_common.settings.base import is_reference

_DEPTH, _SAMPLED = 8, 128
_READ = Tensor, np.ndarray, np.generic, int, float, str, list, tuple, dict, FunctionType, partial
"""What counts of all that a function reads, besides modules. A logger, say, doesn't."""


def of_object(value: Any) -> str:
    return digest_each(_parts(value, _DEPTH))


def of_loss(loss: Any) -> str | None:
    """Fingerprints a module by its class and settings, and a function by what it is made of."""
    if not isinstance(loss, nn.Module):
        return None if loss is None else of_object(loss)
    settings = {k: v for k, v in vars(loss).items() if isinstance(v, int | float | str | None)}
    settings.pop("training")
    return digest(type(loss).__name__, settings, *(t.cpu() for t in loss.state_dict().values()))


def of_layers(model: nn.Module) -> str:
    """Fingerprints the kinds and settings of torch's own layers. The others have source."""
    layers = (m for m in model.modules() if type(m).__module__.startswith("torch.nn."))
    return digest([(type(layer).__name__, layer.extra_repr()) for layer in layers])


def of_attributes(model: nn.Module) -> str:
    """Fingerprints each layer's class and plain attributes, such as a temperature or a rate."""
    plain = int, float, str, tuple
    each = ((type(m).__name__, sorted(vars(m).items())) for m in model.modules())
    return of_object([
        (kind, [(k, v) for k, v in own if isinstance(v, plain) and k != "training" and k[0] != "_"])
        for kind, own in each
    ])  # fmt: skip


def _parts(value: Any, depth: int) -> Iterator[Any]:
    """Yields the numbers, text, tensors and code within an object, with their names."""
    if isinstance(value, Tensor):
        yield value.detach().cpu()
    elif isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype != object):
        yield value.tolist()
    elif isinstance(value, int | float | str | None):
        yield value
    elif depth:
        yield getattr(value, "__name__", type(value).__name__)
        for part in _contents(value):
            yield from _parts(part, depth - 1)


def _contents(value: Any) -> list[Any]:
    match value:
        case list() | tuple():
            return [*value]
        case dict():
            return [*value.items()]
        case nn.Module():
            return [of_loss(value)]
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case CodeType():
            return [value.co_code.hex(), *value.co_names, *value.co_consts]
        case FunctionType() if value.__module__ == "__main__" or "<" in value.__qualname__:
            read = (value.__globals__[n] for n in _names(value.__code__) if n in value.__globals__)
            closed = (cell.cell_contents for cell in value.__closure__ or ())
            used = [each for each in (*read, *closed) if isinstance(each, (*_READ, nn.Module))]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *used]
        case FunctionType() | ModuleType() | type():  # a file's source stands for these
            return []
    return [*getattr(value, "__dict__", {}).items()]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def of_reading(experiment: Experiment, data: Data, is_given: bool) -> str | None:
    """Fingerprints the examples as they were read, which is the same for every seed.

    A source that may draw them from the seed has only its file's, if it has a file.
    """
    source, path = experiment.data.source, experiment.data.path
    if not is_given and (source == "synthetic" or is_reference(source)):
        return of_file(path) if path and path.is_file() else None
    owners = (data.clients.starts, data.clients.order) if data.clients else ()
    return digest(*(examples.fingerprint() for examples in data.splits().values()), *owners)


def of_samples(splits: Sequence[Examples]) -> str | None:
    """Fingerprints some evenly spread examples of each split, if there are any splits."""
    seed_globals(0)
    taken = (split.take(torch.linspace(0, len(split) - 1, _SAMPLED).long()) for split in splits)
    return digest_each(leaf for batch in taken for leaf in leaves(batch)) if splits else None


def of_file(path: Path) -> str:
    if path.is_dir():
        return digest(*map(of_file, sorted(path.glob("*.safetensors"))))
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_tables(experiment: Experiment) -> dict[str, str | None]:
    """Returns those of the trace and of the list of edges. Their readers refuse a missing file."""
    edges = experiment.topology.path if experiment.topology.kind == "file" else None
    paths = {"trace": experiment.system.trace, "topology": edges}
    return {key: of_file(p) if p and p.is_file() else None for key, p in paths.items()}
