"""Describes the built-in algorithms, compressors, rules, attacks and metrics."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from aux_opt import algorithms
from auxfed_common.settings.algorithm import OTHER_SECTIONS, AlgorithmSettings
from doctools import docstrings, settings


def arguments(kind: Any, prefix: str, shared: Mapping[str, Any] = {}) -> str:
    """Returns a list of the settings that a class or a function takes, from its `Args`.

    Args:
        kind: The class or the function.
        prefix: What makes a parameter's name into its key.
        shared: Fields that give the default and the meaning of a parameter that has none.
    """
    said = docstrings.parse(docstrings.definition(kind)).arguments
    entries = {}
    for name, parameter in _parameters(kind).items():
        if name not in said and name not in shared:
            raise docstrings.UndocumentedError(f"{kind.__name__}: explain {name} under Args")
        default = parameter.default
        if default is parameter.empty:
            default = shared[name].default if name in shared else None
        label = settings.label(prefix + name, parameter.annotation, (), default)
        entries[label] = said.get(name) or settings.meaning(AlgorithmSettings, name)
    return docstrings.bullets(entries)


def algorithm(heading: str, kind: type, listed: bool = True) -> Iterator[str]:
    """Yields the paragraphs about an algorithm: its paper, its equations and its settings."""
    yield f"## {heading}"
    yield docstrings.text(docstrings.module(kind.__module__))
    yield docstrings.text(docstrings.definition(kind))
    if listed:
        yield arguments(kind, "algorithm.", AlgorithmSettings.model_fields)
    yield docstrings.source_link(kind.__module__)


def built_in_algorithms() -> Iterator[str]:
    for entry in algorithms.ALGORITHMS:
        yield from algorithm(_heading(entry), algorithms.load(entry))


def algorithm_keys() -> Iterator[str]:
    """Yields a table of the keys that constructors declare, with the algorithms that take each."""
    users = defaultdict(list)
    for entry in algorithms.ALGORITHMS:
        anchor = entry.replace("/", "-form-")
        for name in _parameters(algorithms.load(entry)).keys() - AlgorithmSettings.model_fields:
            users[name].append(f"[`{entry}`](algorithms.md#{anchor})")
    rows = (f"| `algorithm.{name}` | {', '.join(users[name])} |" for name in sorted(users))
    yield "\n".join(["| key | explained under |", "|---|---|", *rows])


def family(
    title: str, module: ModuleType, names: Mapping[str, str], prefix: str = ""
) -> Iterator[str]:
    """Yields the paragraphs about a module's classes, given the name of each in a file."""
    yield from (f"## {title}", docstrings.text(docstrings.module(module.__name__)))
    yield docstrings.source_link(module.__name__)
    for name, class_name in names.items():
        kind = getattr(module, class_name)
        yield from (f"### `{name}`", docstrings.text(docstrings.definition(kind)))
        yield arguments(kind, prefix)


def _heading(entry: str) -> str:
    name, _, form = entry.partition("/")
    return f"`{name}`, form `{form}`" if form else f"`{name}`"


def _parameters(kind: Any) -> dict[str, inspect.Parameter]:
    """Returns the parameters that a user sets by their own names."""
    return {
        name: parameter
        for name, parameter in inspect.signature(kind, eval_str=True).parameters.items()
        if not name.startswith(OTHER_SECTIONS) and parameter.kind != parameter.POSITIONAL_ONLY
    }
