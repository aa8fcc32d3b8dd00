"""Reads docstrings from the source, and turns them into Markdown."""

import re
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import griffe

from doctools import ROOT

_DOCTEST = re.compile(r"^>>>.*(?:\n.+)*", re.MULTILINE)


class UndocumentedError(LookupError):
    """Something that the reference lists has no docstring."""


class Docstring(NamedTuple):
    """A docstring's parts, each in Markdown. The last three are by name."""

    text: str
    arguments: dict[str, str]
    attributes: dict[str, str]
    errors: dict[str, str]


@cache
def module(name: str) -> griffe.Module:
    """Returns a module as its source has it, with the docstrings of its attributes."""
    file = Path(str(import_module(name).__file__))
    return griffe.visit(name, filepath=file, code=file.read_text(encoding="utf-8"))


def definition(kind: Any) -> Any:
    """Returns the source's definition of a class or a function."""
    return module(kind.__module__)[kind.__qualname__]


def parse(node: Any) -> Docstring:
    """Splits a definition's docstring, which is in Google's style."""
    texts: list[str] = []
    lists: dict[str, dict[str, str]] = {"parameters": {}, "attributes": {}, "raises": {}}
    for section in node.docstring.parse("google", warnings=False) if node.docstring else []:
        if section.kind.value == "text":
            texts.append(_DOCTEST.sub(r"```pycon\n\g<0>\n```", section.value))
        else:
            lists[section.kind.value] |= {
                str(getattr(entry, "name", entry.annotation)): one_line(entry.description)
                for entry in section.value
            }
    return Docstring("\n\n".join(texts), *lists.values())


def text(node: Any) -> str:
    """Returns a docstring without its lists of arguments and attributes."""
    if not (found := parse(node).text):
        raise UndocumentedError(f"{node.path} has no docstring, and the reference needs one")
    return found


def details(name: str) -> str:
    """Returns a module's docstring without its first paragraph, which is about the file."""
    if not (found := text(module(name)).partition("\n\n")[2]):
        raise UndocumentedError(f"{name}'s docstring has nothing after its first paragraph")
    return found


def attribute(kind: type, name: str) -> str | None:
    """Returns what a class or a base says of an attribute, under it or in its own docstring."""
    for base in (base for base in kind.__mro__ if is_ours(base)):
        node = definition(base)
        if name in node.members and node[name].docstring:
            return text(node[name])
        if found := parse(node).attributes.get(name):
            return found
    return None


def is_ours(kind: Any) -> bool:
    """Returns whether one of auxfed's packages defines a class or a function."""
    return str(kind.__module__).startswith(("auxfed", "aux_opt"))


def source_link(name: str) -> str:
    """Returns a link from a page of the reference to a module's file."""
    import_module(name)
    path = Path(str(sys.modules[name].__file__)).relative_to(ROOT).as_posix()
    return f"Source: [`{path}`](../../{path})"


def one_line(text: str) -> str:
    return " ".join(text.split())


def bullets(entries: dict[str, str]) -> str:
    """Returns a list with an item for each label, whose text may have several paragraphs."""
    indented = (re.sub(r"\n(?=.)", "\n  ", f"{label}: {said}") for label, said in entries.items())
    return "\n".join(f"- {item}" for item in indented)
