"""Describes sections of settings: each key's type, default and meaning."""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AfterValidator
from pydantic.fields import FieldInfo

from auxfed_common.settings.base import Affects, Settings
from doctools import docstrings

_NOUNS = {
    bool: ("boolean", "booleans"),
    int: ("integer", "integers"),
    float: ("number", "numbers"),
    str: ("string", "strings"),
    Path: ("path", "paths"),
    dict: ("mapping", "mappings"),
}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_EMPTY: tuple[Any, ...] = (None, [], {})
_NO_REAL_LIMIT = 10**6
"""Upper bounds from here on only guard against overflow, and aren't worth a reader's time."""


def type_of(kind: Any, notes: Sequence[Any] = (), plural: bool = False) -> str:
    """Returns a type in words, with the range or the names that its `Annotated` notes allow."""
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin is Annotated:
        return type_of(parts[0], [*notes, *parts[1:]], plural)
    if origin in (Union, UnionType):
        return " or ".join(type_of(part, notes, plural) for part in parts if part is not NoneType)
    if origin is Literal:
        return _choices(parts)
    if origin in (list, tuple):
        noun = "pair" if len(parts) == 2 and parts[1] is not ... else "list"
        return f"{noun}{'s' * plural} of {type_of(parts[0], plural=True)}"
    if names := _built_in_names(notes):
        return _choices([*names, "module:name"])
    noun = _NOUNS.get(origin, ("any value", "any values"))[plural]
    return f"{noun} {_range(notes)}".strip()


def label(key: str, kind: Any, notes: Sequence[Any], default: Any) -> str:
    """Returns a key with its type and its default, for an item in a list."""
    facts = type_of(kind, notes) + ("" if default in _EMPTY else f"; default {as_yaml(default)}")
    return f"`{key}` ({facts})"


def as_yaml(value: Any) -> str:
    """Returns a default as one would write it in a file."""
    if isinstance(value, float):
        return f"`{value:.4g}`"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def section_in(kind: Any) -> type[Settings] | None:
    """Returns the section that a type is, or is a list of."""
    kind = get_args(kind)[0] if get_origin(kind) is list else kind
    is_class = isinstance(kind, type) and get_origin(kind) is None
    return kind if is_class and issubclass(kind, Settings) else None


def meaning(section: type[Settings], name: str) -> str:
    """Returns a field's docstring. A field that is a section may leave that to its class."""
    if found := docstrings.attribute(section, name):
        return found
    if inner := section_in(section.model_fields[name].annotation):
        return docstrings.text(docstrings.definition(inner))
    raise docstrings.UndocumentedError(
        f"{section.__name__}.{name} has no docstring. Write one on the line below the field"
    )


def key(section: type[Settings], name: str, prefix: str) -> Iterator[str]:
    """Yields the paragraphs about one key."""
    field = section.model_fields[name]
    facts = [f"Type: {type_of(field.annotation, field.metadata)}."]
    if field.is_required():
        facts.append("Required.")
    elif field.default not in _EMPTY:
        facts.append(f"Default: {as_yaml(field.default)}.")
    if Affects.ROUNDING in field.metadata:
        facts.append("It changes how sums round.")
    yield from (f"### `{prefix}{name}`", " ".join(facts), meaning(section, name))


class Sections:
    """Describes sections within one page. A class that comes again refers to its first place.

    Args:
        homes: Where to describe a class, if that isn't its first place.
    """

    def __init__(self, homes: Mapping[type[Settings], str] = {}) -> None:
        self._first = dict(homes)

    def describe(self, section: type[Settings], path: str, *introduction: str) -> Iterator[str]:
        """Yields the paragraphs about a section, and then about those inside it."""
        yield f"## `{path}`"
        yield from introduction
        if (first := self._first.setdefault(section, path)) != path:
            yield f"It has the same keys as [`{first}`](#{first.replace('.', '')})."
            return
        yield docstrings.text(docstrings.definition(section))
        yield from self.fields(section, f"{path}.")

    def fields(self, section: type[Settings], prefix: str) -> Iterator[str]:
        """Yields the paragraphs about a section's own keys, and then about its sections."""
        inner = {name: section_in(field.annotation) for name, field in section.model_fields.items()}
        for name in (name for name, kind in inner.items() if not kind):
            yield from key(section, name, prefix)
        for name, kind in inner.items():
            if kind:
                yield from self.describe(kind, prefix + name, *_introduction(section, name))


def _introduction(section: type[Settings], name: str) -> Iterator[str]:
    """Yields what a field adds to the docstring of the section that it holds."""
    node = docstrings.definition(section)
    if name in node.members and node[name].docstring:
        yield docstrings.text(node[name])
    if get_origin(section.model_fields[name].annotation) is list:
        yield "It is a list, and the keys below are those of each entry."


def _choices(names: Sequence[Any]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} or {last}" if others else last


def _built_in_names(notes: Sequence[Any]) -> Sequence[str]:
    """Returns the names that were given to `one_of`, if that is among the notes."""
    checks = (note.func for note in notes if isinstance(note, AfterValidator))
    found = (inspect.getclosurevars(check).nonlocals.get("names") for check in checks)
    return next(filter(None, found), ())


def _range(notes: Sequence[Any]) -> str:
    limits = [x for note in notes for x in (note.metadata if type(note) is FieldInfo else [note])]
    return " and ".join(
        f"{sign} {bound:,g}"
        for name, sign in _BOUNDS.items()
        for bound in (getattr(limit, name) for limit in limits if hasattr(limit, name))
        if bound < _NO_REAL_LIMIT
    )
