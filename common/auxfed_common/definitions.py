"""The user's definitions that some objects depend on, and a fingerprint of each.

They tell which of a sweep's arms an edit concerns. The walk follows the live objects: a class to
its bases and members, and a function to the globals, closures and modules that its code names. So
it sees a notebook's code, which has no file, and a value however it was set.
"""

import dis
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from auxfed_common import statements

_VALUE = " (its value)"
_PYTHON = f" (in Python {sys.version_info.major}.{sys.version_info.minor})"
_PLAIN = (bool, int, float, complex, str, bytes, type(None), Enum, PurePath, range)
_MOST_DEPTH, _MOST_ENTRIES = 6, 10_000
_MUTATORS = {"append", "appendleft", "extend", "add", "update", "setdefault", "pop", "clear"}
_ANY_NAME = {"globals", "getattr", "vars", "getmembers", "eval", "exec"}
_ANY_MODULE = {"import_module", "__import__", "resolve_name", "__subclasses__"}


def edited(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Returns the names that two sets of fingerprints share, and differ in."""
    return [name for name, value in before.items() if now.get(name, value) != value]


def first_edit(was: Mapping[str, Any], now: Mapping[str, Any], values: bool = True) -> str | None:
    """Names a change between two runs' fingerprints, in the code that those runs depend on.

    Without `values`, a variable may differ, as one that holds the seed does.
    """
    if {} in (was["definitions"], now["definitions"]):  # it uses none of the user's code
        return None
    if was["definitions"] is None or now["definitions"] is None:
        return next((f"module {name}" for name in edited(was["code"], now["code"])), None)
    for key, before in was["definitions"].items():
        for name in edited(before, now["definitions"].get(key, {})):
            if values or not name.endswith(_VALUE):
                return f"{key} ({name.partition(' (')[0]})"
    return None


def fingerprints(
    roots: Iterable[object], is_users: Callable[[str], bool], of_array: Callable[[Any], str | None]
) -> dict[str, str]:
    """Returns a fingerprint of each definition that the roots depend on, by `module:name`.

    Args:
        roots: Functions, classes and instances. Of an instance, only the code counts.
        is_users: Says whether a module, by its name, is the user's.
        of_array: Fingerprints a tensor or the like, and gives None for anything else.
    """
    walk = _Walk(is_users, of_array)
    for root in roots:
        walk.follow(root)
    return dict(sorted(walk.finished().items()))


class _Walk:
    def __init__(self, is_users: Callable[[str], bool], of_array: Callable[[Any], str | None]):
        self._is_users, self._of_array = is_users, of_array
        self._found: dict[str, str] = {}
        self._variables: dict[tuple[str, str], list[Any]] = {}
        self._seen: dict[int, object] = {}
        self._modules: list[ModuleType] = []
        self._names: set[str] = set()
        """Every name and attribute in the code so far."""
        self._written: set[str] = set()
        """Those that it writes to. They are logs or caches, whose contents don't count."""

    def follow(self, value: Any, depth: int = 0) -> None:
        """Finds the code in a value."""
        if isinstance(value, _PLAIN) or id(value) in self._seen or depth > _MOST_DEPTH:
            return
        self._seen[id(value)] = value
        if isinstance(value, ModuleType):
            self._modules += [value] if self._is_users(value.__name__) else []
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        else:
            self.follow(type(value))
            for part in _parts(value)[:_MOST_ENTRIES]:
                self.follow(part, depth + 1)

    def finished(self) -> dict[str, str]:
        """Returns the fingerprints, once the modules that were reached have been searched."""
        size = -1
        while size != (size := len(self._variables)):
            if self._names & _ANY_MODULE:
                for name in filter(self._is_users, [*sys.modules]):
                    self.follow(sys.modules[name] if name != "__main__" else None)
            for module in [*self._modules]:
                everything = self._names & (_ANY_NAME | _ANY_MODULE)
                self._globals(vars(module), None if everything else self._names)
        for (owner, name), values in self._variables.items():
            if name not in self._written:
                self._found[f"{owner}{name}{_VALUE}"] = statements.hashed(
                    [*map(self._text, values)]
                )
        return self._found

    def _function(self, function: FunctionType) -> None:
        module, code = function.__globals__.get("__name__", ""), function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closed = {name: cell.cell_contents for name, cell in cells if _is_filled(cell)}
        if not self._is_users(module):  # a library's decorator holds the user's function
            for each in filter(inspect.isfunction, closed.values()):
                self.follow(each)
            return
        name, steps = f"{module}:{code.co_qualname}", [*_instructions(code)]
        text = [(step.opname, step.argrepr) for step in steps if step.opname != "NOP"]
        self._found[name + _PYTHON] = statements.hashed([self._found.get(name + _PYTHON), text])
        self._source(module, code.co_qualname.partition(".")[0])
        names = {step.argval for step in steps if isinstance(step.argval, str)}
        self._names |= names
        self._written.update(_written(steps))
        defaults = {"defaults": [function.__defaults__, function.__kwdefaults__]}
        for variable, value in (closed | defaults).items():
            self._variable(f"{name}.", variable, value)
        read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        self._globals(function.__globals__, None if read & {"globals", "eval", "exec"} else read)
        if any(step.opname == "IMPORT_NAME" for step in steps):
            self._imports(function, steps)

    def _imports(self, function: FunctionType, steps: list[dis.Instruction]) -> None:
        """Follows the user's modules that a function imports when it is called."""
        package = function.__globals__.get("__package__")
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                level, members = (each.argval for each in steps[at - 2 : at])
                name = importlib.util.resolve_name("." * level + step.argval, package)
                for each in (name, *(f"{name}.{member}" for member in members or ())):
                    if self._is_users(each):
                        self.follow(importlib.import_module(each))

    def _class(self, kind: type) -> None:
        for base in (each for each in kind.__mro__ if self._is_users(each.__module__)):
            name = f"{base.__module__}:{base.__qualname__}"
            members = {k: v for k, v in vars(base).items() if callable(v) or k[:2] != "__"}
            members.pop("_abc_impl", None)
            self._found[name + _PYTHON] = statements.hashed(
                [[b.__name__ for b in base.__mro__], sorted(members)]
            )
            self._source(base.__module__, base.__qualname__.partition(".")[0])
            for key, member in members.items():
                self._variable(f"{name}.", key, member)

    def _globals(self, holder: dict[str, Any], names: Iterable[str] | None) -> None:
        module = holder["__name__"]
        public = [name for name in holder if not name.startswith("__")]
        for name in sorted(public if names is None else holder.keys() & names):
            if (f"{module}:", name) not in self._variables and not name.startswith("__"):
                self._source(module, name)
                self._variable(f"{module}:", name, holder[name])

    def _variable(self, owner: str, name: str, value: Any) -> None:
        self._variables.setdefault((owner, name), []).append(value)
        self.follow(value)

    def _source(self, module: str, name: str) -> None:
        """Notes a definition as its file has it now. Workers import that, even if we haven't."""
        file = getattr(sys.modules.get(module), "__file__", None)
        if module != "__main__" and file and Path(file).is_file():
            self._found[f"{module}:{name}"] = statements.by_name(Path(file).read_bytes()).get(
                name, ""
            )

    def _text(self, value: Any, depth: int = 0) -> Any:
        """Returns what a value holds, in a form that is the same in every process."""
        inner = partial(self._text, depth=depth + 1)
        if isinstance(value, _PLAIN):
            return repr(value)
        if (array := self._of_array(value)) is not None:
            return array
        if inspect.isroutine(value) or isinstance(value, type | ModuleType):
            return getattr(value, "__name__", "")
        if depth > _MOST_DEPTH:
            return ""
        if isinstance(value, set | frozenset):
            return sorted(str(inner(each)) for each in value)
        if isinstance(value, list | tuple | dict | partial):
            return [inner(each) for each in _parts(value)[:_MOST_ENTRIES]]
        is_settings = self._is_users(type(value).__module__) or "Namespace" in type(value).__name__
        attributes = getattr(value, "__dict__", {}) if is_settings else {}
        read = attributes.keys() & self._names - self._written
        return type(value).__name__, [(name, inner(attributes[name])) for name in sorted(read)]


def _parts(value: Any) -> list[Any]:
    match value:
        case list() | tuple() | set() | frozenset():
            return [*value]
        case dict():
            return [part for entry in value.items() for part in entry]
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
    attributes = getattr(value, "__dict__", None)
    return [*attributes.values()] if isinstance(attributes, dict) else []


def _is_filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of some code and of the code within it, without any address."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
        elif isinstance(step.argval, frozenset):
            yield step._replace(argrepr=str(sorted(map(repr, step.argval))))
        elif step.opname != "EXTENDED_ARG":
            yield step


def _written(steps: list[dis.Instruction]) -> Iterator[str]:
    """Yields the variables that the code assigns to, or changes in place."""
    for at, step in enumerate(steps):
        if step.opname in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"):
            target = step
        elif step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _MUTATORS:
            target = steps[at - 1]
        elif step.opname == "STORE_SUBSCR":
            target = steps[at - 2]
        else:
            continue
        if isinstance(target.argval, str):
            yield target.argval
