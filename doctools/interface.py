"""Describes public Python names: their signatures, docstrings and members."""

import inspect
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

import griffe

from doctools import docstrings

_WIDTH = 88
_SHOWN = ("__len__", "__getitem__", "__iter__")
_INTERNAL = ("Rows.add_to", "Rows.cancelling")
"""Methods that only the engines and the aggregators call."""


def describe(path: str, value: Any) -> Iterator[str]:
    """Yields the paragraphs about a class or a function, under the name that users import."""
    node = docstrings.definition(value)
    yield f"## `{path}`"
    if isinstance(node, griffe.Function):
        yield from _function(node)
    else:
        yield from _class(value)
    yield docstrings.source_link(value.__module__)


def constant(path: str, module: str) -> Iterator[str]:
    """Yields the paragraphs about a constant or a type's alias, which this module defines."""
    node = docstrings.module(module)[path.rpartition(".")[2]]
    yield from (f"## `{path}`", f"```python\n{node.name} = {node.value}\n```")
    yield docstrings.text(node)


def _class(kind: type) -> Iterator[str]:
    node = docstrings.definition(kind)
    package = kind.__module__.partition(".")[0] + "."
    bases = [docstrings.definition(b) for b in kind.__mro__ if b.__module__.startswith(package)]
    members = {name: member for base in reversed(bases) for name, member in base.members.items()}
    parts = docstrings.parse(node)
    if parts.arguments:
        yield _signature(node.name, members["__init__"])
    elif is_dataclass(kind) and not any(name[0] == "_" for name in kind.__dataclass_fields__):
        yield _code(node.name, [*_fields(kind, node)], "")
    yield docstrings.text(node)
    yield _named(parts.arguments)
    public = {n: m for n, m in members.items() if m.docstring and (n[0] != "_" or n in _SHOWN)}
    if not hasattr(kind, "model_fields"):  # an experiment's keys have a page of their own
        values = {n: docstrings.text(m) for n, m in public.items() if m.is_attribute}
        yield _named(parts.attributes | values)
    for name, method in public.items():
        if method.is_function and f"{node.name}.{name}" not in _INTERNAL:
            yield f"### `{node.name}.{name}`"
            yield from _function(method)


def _fields(kind: type, node: griffe.Class) -> Iterator[str]:
    """Yields a dataclass's parameters, as its source spells them."""
    is_keyword = False
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY and not is_keyword:
            is_keyword = True
            yield "*"
        yield _parameter(name, node[name].annotation, node[name].value)


def _function(node: griffe.Function) -> Iterator[str]:
    parts = docstrings.parse(node)
    yield from (_signature(node.name, node), docstrings.text(node), _named(parts.arguments))
    if parts.errors:
        yield from ("It may raise:", _named(parts.errors))


def _signature(name: str, function: griffe.Function) -> str:
    kinds = griffe.ParameterKind
    stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}
    words: list[str] = []
    for each in function.parameters:
        if each.kind == kinds.keyword_only and not any(word[0] == "*" for word in words):
            words.append("*")
        if each.kind in stars:
            words.append(_parameter(stars[each.kind] + each.name, each.annotation, None))
        elif each.name not in ("self", "cls"):
            words.append(_parameter(each.name, each.annotation, each.default))
    has_result = function.returns is not None and function.name != "__init__"
    return _code(name, words, f" -> {function.returns}" if has_result else "")


def _parameter(name: str, annotation: object, default: object) -> str:
    return f"{name}: {annotation}" + ("" if default is None else f" = {default}")


def _code(name: str, parameters: list[str], result: str) -> str:
    line = f"{name}({', '.join(parameters)}){result}"
    if len(line) > _WIDTH:
        line = "\n".join([f"{name}(", *(f"    {each}," for each in parameters), f"){result}"])
    return f"```python\n{line}\n```"


def _named(entries: dict[str, str]) -> str:
    return docstrings.bullets({f"`{name}`": said for name, said in entries.items()})
