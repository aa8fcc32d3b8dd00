"""Finds the caches that an app fills by drawing from a global random generator.

The first task on a worker would draw other numbers than the same task on a worker whose cache is
full, so the result would depend on the workers. Such a cache is emptied before each task.
"""

import linecache
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

from auxfed.flower.imports import Imports
from auxfed_client.randomness import global_state

_MOST_CALLS, _MOST_LINES = 8, 200
"""How much of each function is followed. A cache is filled early, and a training loop is long."""

Caches = dict[str, Callable[[], object] | None]
"""By name, what empties each. None means that only importing the app anew is known to."""


@contextmanager
def watching(imports: Imports) -> Iterator[Caches]:
    """Traces the app's own functions meanwhile, and gives a dictionary that gains such caches."""
    watch, before = _Watch(imports), sys.gettrace()
    sys.settrace(watch.call)
    try:
        yield watch.found
    finally:
        sys.settrace(before)


class _Watch:
    def __init__(self, imports: Imports) -> None:
        self.found: Caches = {}
        self._imports, self._calls = imports, Counter[CodeType]()
        self._sizes: dict[str, dict[str, int]] = {}
        """Each module's globals that weren't None at the last look, with dictionaries' lengths."""
        modules = imports.loaded().values()
        self._packages = {module.__name__.partition(".")[0] for module in modules}
        values = (value for module in modules for value in vars(module).values())
        cached = (value for value in values if hasattr(type(value), "cache_clear"))
        self._cached = {getattr(each.__wrapped__, "__code__", None): each for each in cached}

    def call(self, frame: FrameType, event: str, argument: Any) -> Any:
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        package = module.partition(".")[0]
        is_import = code.co_name == "<module>" and code.co_filename.startswith(
            str(self._imports.folder / package)
        )
        if is_import:
            self._packages.add(package)
        if package not in self._packages:
            return None
        self._calls[code] += 1
        if self._calls[code] > _MOST_CALLS:
            return None
        if is_import:
            return self._whole(frame, module, None)
        if code in self._cached:
            return self._whole(frame, f"{module}.{code.co_name}", self._cached[code].cache_clear)
        self.filled(frame, module)
        return _Function(self, module).trace

    def _whole(self, frame: FrameType, name: str, empty: Callable[[], object] | None) -> Any:
        """Follows code that runs only once: an import, or a function under `functools.cache`."""
        frame.f_trace_lines, first = False, global_state()

        def trace(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "return" and global_state() != first:
                self.found[name] = empty
            return trace

        return trace

    def filled(self, frame: FrameType, module: str) -> dict[str, int | None]:
        """Returns the globals that have been set or have grown, with the lengths that they had."""
        now = {
            name: len(value) if isinstance(value, dict) else 0
            for name, value in frame.f_globals.items()
            if value is not None and not name.startswith("__")
        }
        before, self._sizes[module] = self._sizes.get(module, now), now
        return {name: before.get(name) for name, size in now.items() if size > before.get(name, -1)}


class _Function:
    """Follows one call, which may set a global or add to a global dictionary.

    Under an `if`, only the draws since that `if` count. Elsewhere all the call's do, since it may
    return early once the cache is full.
    """

    def __init__(self, watch: _Watch, module: str) -> None:
        self._watch, self._module, self._lines = watch, module, list[str]()
        self._at_entry = self._at_statement = self._since = global_state()

    def trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        filled = self._watch.filled(frame, self._module)
        if filled and global_state() != self._since:
            for name, length in filled.items():
                self._found(frame.f_globals, name, length)
        self._lines.append(line := linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0))
        if _indent(line) > _indent(self._lines[0]):
            self._since = self._at_statement
        else:
            self._since = self._at_entry
            self._at_statement = global_state() if _is_condition(line) else self._at_entry
        frame.f_trace_lines = len(self._lines) < _MOST_LINES
        return self.trace

    def _found(self, variables: dict[str, Any], name: str, length: int | None) -> None:
        """Empties a global by itself only if this function has asked what it holds."""
        uses = {line for line in self._lines if re.search(rf"\b{name}\b", line)}
        key = f"{self._module}.{name}"
        if length is None:
            is_asked = any(_is_condition(line) and "globals()" not in line for line in uses)
            self._watch.found[key] = partial(variables.update, {name: None}) if is_asked else None
        elif len(uses) > 1:  # a dictionary that is only written to is a log
            self._watch.found.setdefault(key, partial(_shorten, variables, name, length))


def _shorten(variables: dict[str, Any], name: str, length: int) -> None:
    while len(variables[name] or ()) > length:
        variables[name].popitem()


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_condition(line: str) -> bool:
    return line.lstrip().startswith("if ")
