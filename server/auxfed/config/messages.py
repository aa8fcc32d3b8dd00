"""pydantic's errors, said in the experiment file's terms."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from auxfed_common.errors import InputError, suggestion
from auxfed_common.settings.base import Settings

Section = TypeVar("Section", bound=BaseModel)


def validated(kind: type[Section], values: Any) -> Section:
    """Builds settings, or raises an `InputError` that names each wrong key."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError(explain(error, kind)) from None


def section(name: str, kind: type[Section], values: Any) -> Section:
    """Validates a section that a command reads beside the experiment."""
    if not isinstance(values, dict | None):
        raise InputError(f"{name}: expected a section of keys, not {_brief(values)}")
    try:
        return kind.model_validate(values or {})
    except ValidationError as error:
        lines = explain(error, kind).splitlines()
        raise InputError("\n".join(f"{name}.{line}" for line in lines)) from None


def explain(error: ValidationError, root: type[BaseModel]) -> str:
    """Returns one line for each wrong key."""
    lines: dict[str, str] = {}
    expected: dict[str, list[str]] = {}
    for problem in error.errors():
        path, section = _locate(problem["loc"], root)
        key, message = ".".join(path), problem["msg"].removeprefix("Value error, ")
        if problem["type"] in ("extra_forbidden", "invalid_key"):
            lines[key] = f"{key}: there is no such key. {_nearest(path[-1], section, root)}"
        elif problem["type"] == "value_error":
            lines[key] = message if message.startswith(key) else f"{key}: {message}"
        elif problem["type"] == "missing":
            lines[key] = f"{key}: it must be given"
        elif problem["type"] == "model_type":
            lines[key] = f"{key}: expected a section of keys, not {_brief(problem['input'])}"
        else:  # a key that takes several types has a problem for each
            wanted = message.removeprefix("Input should be ").partition(", unable")[0]
            expected.setdefault(key, []).append(wanted)
            lines[key] = f"{key}: expected {' or '.join(dict.fromkeys(expected[key]))}"
            lines[key] += f", not {_brief(problem['input'])}"
    return "\n".join(list(lines.values())[:10])


def _brief(value: Any) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:60]}…"


def _section(field: Any) -> type[BaseModel] | None:
    kind = field and field.annotation
    return kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None


def _listed_section(field: Any) -> type[BaseModel] | None:
    """Returns the section of which a field is a list, if it is one."""
    kinds = get_args(field.annotation) if field and get_origin(field.annotation) is list else ()
    return next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None)


def _locate(place: tuple[int | str, ...], section: type[BaseModel]) -> tuple[list[str], Any]:
    """Returns the key, without pydantic's names for a union's members, and its section."""
    path, parts = [], map(str, place)
    for part in parts:
        path.append(part)
        inner = _section(field := section.model_fields.get(part))
        if inner is None and (inner := _listed_section(field)):
            path[-1] += "".join(f"[{index}]" for index in islice(parts, 1))
        if inner is None:
            break
        section = inner
    return path, section


def all_keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        inner = _section(field)
        yield from all_keys(inner, f"{prefix}{name}.") if inner else [f"{prefix}{name}"]


def _nearest(name: str, section: type[Settings], root: type[BaseModel]) -> str:
    if "." in name and name in all_keys(root):
        return "In a file, write each part of the name on a line of its own, indented."
    elsewhere = [key for key in all_keys(root) if key.rpartition(".")[2] == name]
    if elsewhere:
        return f"Did you mean {' or '.join(elsewhere)}?"
    return suggestion(name, section.known_keys())
