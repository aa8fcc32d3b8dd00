"""Failures that are the input's or the user's code's, and so are never retried."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A setting, a file or a model can't be used as it is. The message says which and why."""


class UserCodeError(RuntimeError):
    """A model, loss, dataset or algorithm raised. The message has its traceback and the place."""


@contextmanager
def blame(place: str) -> Iterator[None]:
    """Turns any exception into one that names `place` and survives the trip between machines."""
    try:
        yield
    except (InputError, UserCodeError):
        raise
    except Exception as error:
        trace = "".join(traceback.format_exception(error)).rstrip()
        raise UserCodeError(f"{trace}\nThis was raised {place}.") from None


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Reports a library's failure to read a file as bad input. Each has its own exceptions."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{what}: can't be read: {str(error).strip()}") from error


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest known name, or else the known names."""
    by_lower_case = {option.lower(): option for option in known}
    if close := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    options = list(by_lower_case.values())
    return f"Choose from {', '.join(options[:20])}{', …' if len(options) > 20 else '.'}"
