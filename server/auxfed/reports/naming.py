"""Settings as text, for the names of rows, scenarios and folders."""

import json
import re
from collections.abc import Mapping
from typing import Any

from auxfed.config.reading import flatten

_BREAKS = re.compile(r"(?<=[=_/,:])(?=\S)|(?<=\.)(?=[^\W\d])")


def describe(settings: Mapping[str, Any], separator: str = ", ") -> str:
    """Returns settings as the overrides that would set them."""
    return separator.join(f"{key}={as_override(value)}" for key, value in flatten(settings))


def as_override(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def pieces(word: str) -> list[str]:
    """Cuts a word such as `local.lr=0.1` where a line may break."""
    return _BREAKS.split(word)


def on_one_line(text: str) -> str:
    """Puts a space in the place of each character that can't be printed."""
    return "".join(character if character.isprintable() else " " for character in text)
