"""Printing that leaves names and labels as text, whatever they hold and whatever the terminal."""

import re
import sys
from typing import IO

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""All but the tab and the line feed."""


def printable(text: str, stream: IO[str] | None = None) -> str:
    """Escapes control characters, and those that the stream can't encode. It defaults to stdout."""
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    text = _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str, stream: IO[str] | None = None) -> None:
    """Prints a line at once."""
    print(printable(text, stream), file=stream, flush=True)
