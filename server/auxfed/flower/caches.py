"""Finds the caches that an app fills by drawing from a global random generator.

If filling a cache draws random numbers, the first task on a worker would draw other numbers than
the same task on a worker whose cache is full, so the result would depend on the workers. Such a
cache is emptied before each task. Running a task twice would tell more surely, but would also
repeat whatever it writes to files.

The run says when it finds such a cache. It traces each worker's first message of each type, and
looks in the globals, classes and functions of the app's own modules and under `functools.cache`. It
misses a cache that is in a closure or deeper inside an object, or that is first filled later.
"""

import linecache
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from auxfed.flower.imports import Imports
from auxfed_client.randomness import global_state

_MOST_CALLS, _MOST_LINES, _MOST_ENTRIES = 8, 200, 64
"""How much of a function or a dictionary is followed. A cache is filled early."""
_MOST_LOOKS = 3 * 10**6
"""How many looks at a variable one task may take, which is a few seconds' worth."""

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


class _Size(NamedTuple):
    """How much a variable that isn't None holds."""

    length: int
    values: int
    """How many of a dictionary's values aren't None."""

    @classmethod
    def of(cls, value: Any) -> "_Size":
        if not issubclass(type(value), dict):
            return cls(len(value) if issubclass(type(value), list | set | tuple) else 0, 0)
        values = islice(dict.values(value), _MOST_ENTRIES)
        return cls(len(value), sum(each is not None for each in values))


class _Watch:
    def __init__(self, imports: Imports) -> None:
        self.found: Caches = {}
        self._imports, self._calls = imports, Counter[CodeType]()
        self.lines: set[str] = set()
        """The text of the lines that have run."""
        self._sizes: dict[tuple[str, str], _Size] = {}
        self._left = _MOST_LOOKS
        self._survey()

    def call(self, frame: FrameType, event: str, argument: Any) -> Any:
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        package = module.partition(".")[0]
        if code.co_name == "<module>":
            is_apps = code.co_filename.startswith(str(self._imports.folder / package))
            return self._whole(frame, module, None) if is_apps else None
        if package not in self._packages:
            return None
        self._calls[code] += 1
        if self._calls[code] > _MOST_CALLS:
            return None
        if code in self._cached:
            name = f"{module}.{code.co_qualname}"
            return self._whole(frame, name, self._cached[code].cache_clear)
        return _Call(self).trace

    def look(self, since: object) -> None:
        """Notes the variables that have been filled, if there has been a draw `since` a state."""
        if self._left < 0:
            return
        before, self._sizes = self._sizes, self._measure()
        self._left -= len(before)
        grown = [
            key for key, size in self._sizes.items() if key not in before or size > before[key]
        ]
        if grown and global_state() != since:
            for owner, name in grown:
                self._note(owner, name, before.get((owner, name)))

    def _note(self, owner: str, name: str, was: _Size | None) -> None:
        """Empties a global by itself only where the app is seen to ask what it holds."""
        uses = [line for line in self.lines if re.search(rf"\b{re.escape(name)}\b", line)]
        if was and len(uses) < 2:  # a container that is only added to is a log
            return
        variables, empty = vars(self._owners[owner]), None
        if isinstance(self._owners[owner], ModuleType):
            if was is None and any(_is_condition(n) and "globals()" not in n for n in uses):
                empty = partial(variables.update, {name: None})
            elif was and isinstance(variables[name], dict) and len(variables[name]) > was.length:
                empty = partial(_shorten, variables, name, was.length)
        self.found.setdefault(f"{owner}.{name}", empty)

    def _survey(self) -> None:
        """Finds what may keep a cache: the modules, and their classes, functions and objects."""
        modules = self._imports.loaded()
        self._packages = {name.partition(".")[0] for name in modules}
        self._owners: dict[str, Any] = dict(modules)
        for name, module in modules.items():
            for key, value in vars(module).items():
                home = getattr(value if callable(value) else type(value), "__module__", None)
                is_own = home == name or (home in modules and not callable(value))
                if (
                    is_own and hasattr(value, "__dict__") and not isinstance(value, nn.Module)
                ):  # a layer notes its last output
                    self._owners[f"{name}.{key}"] = value
        values = (value for owner in self._owners.values() for value in vars(owner).values())
        values = (v.__func__ if isinstance(v, staticmethod | classmethod) else v for v in values)
        cached = (value for value in values if hasattr(type(value), "cache_clear"))
        self._cached = {getattr(each.__wrapped__, "__code__", None): each for each in cached}
        self._sizes = self._measure()

    def _measure(self) -> dict[tuple[str, str], _Size]:
        return {
            (key, name): _Size.of(value)
            for key, owner in self._owners.items()
            for name, value in [*vars(owner).items()]
            if not (value is None or name.startswith("__") or isinstance(value, ModuleType))
        }

    def _whole(self, frame: FrameType, name: str, empty: Callable[[], object] | None) -> Any:
        """Follows code that runs only once: an import, or a function under `functools.cache`."""
        frame.f_trace_lines, first = False, global_state()

        def trace(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "return" and global_state() != first:
                self.found[name] = empty
            if event == "return" and empty is None:
                self._survey()
            return trace

        return trace


class _Call:
    """Follows one call of the app's, line by line.

    Under an `if`, only the draws since that `if` count. Elsewhere all the call's do, since it may
    return early once the cache is full.
    """

    def __init__(self, watch: _Watch) -> None:
        self._watch, self._indents = watch, list[int]()
        self._at_entry = self._at_statement = self._since = global_state()

    def trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._watch.look(self._since)
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        self._watch.lines.add(line)
        self._indents.append(len(line) - len(line.lstrip()))
        if self._indents[-1] > self._indents[0]:
            self._since = self._at_statement
        else:
            self._since = self._at_entry
            self._at_statement = global_state() if _is_condition(line) else self._at_entry
        frame.f_trace_lines = len(self._indents) < _MOST_LINES
        return self.trace


def _shorten(variables: dict[str, Any], name: str, length: int) -> None:
    while len(variables[name] or ()) > length:
        variables[name].popitem()


def _is_condition(line: str) -> bool:
    return line.lstrip().startswith("if ")
