"""The Python state that a model or a loss can reach: attributes, closures and globals.

A pass must be a function of its batch, weights, buffers and seed, or else the result would depend
on which worker ran what. So whatever a pass changes is watched, and put back.
"""

import contextlib
import dis
import logging
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from operator import call, is_
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from auxfed_client.caching import cached_property
from auxfed_client.model.contents import GENERATORS, MOST_ENTRIES, PRIMITIVES, Contents, same

_ABSENT = object()
_MOST_DEPTH = 8
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_CLASS_PLUMBING = {"__dict__", "__slotnames__", "__annotations__"}
_MODULE_PLUMBING = set(vars(nn.Module())) - {"_modules", *_HOOKS}


@dataclass(frozen=True, eq=False)
class Slot:
    """One place that holds a value: an attribute, a global, a closure's cell or an entry."""

    name: str
    holder: Any
    key: Any
    outside: bool
    """Whether it is outside the model and the loss object, so that other code may use it too."""

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, _ABSENT)
        if isinstance(self.holder, list):
            return self.holder[self.key] if self.key < len(self.holder) else _ABSENT
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.key, _ABSENT)
        try:
            return getattr(self.holder, self.key or "cell_contents")
        except (ValueError, AttributeError):
            return _ABSENT

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict) and value is _ABSENT:
            self.holder.pop(self.key, None)
        elif isinstance(self.holder, dict | list):
            with contextlib.suppress(IndexError):  # the list has been emptied
                self.holder[self.key] = value
        elif value is not _ABSENT:
            setattr(self.holder, self.key or "cell_contents", value)
        elif self.get() is not _ABSENT:
            delattr(self.holder, self.key or "cell_contents")


class _Found(NamedTuple):
    """What a slot held, and what that contained if it can be changed in place."""

    slot: Slot
    value: Any
    contents: Contents | None

    def holds(self) -> bool:
        now, contents = self.slot.get(), self.contents
        if contents and type(self.value) is list and len(contents.copy) <= MOST_ENTRIES:
            return same(now, contents.copy)  # even if the pass has filled it and begun another
        return same(now, self.value) and (contents is None or contents.unchanged())


class _Namespace(NamedTuple):
    """A dictionary or a class, in which new slots may appear."""

    name: str
    holder: Any
    entries: Mapping[Any, Any]
    keys: set[Any]
    outside: bool


class Snapshot:
    """A record of all that these objects can reach, at one moment.

    It leaves out the values of the model's weights and buffers, and the slots that are `skipped`.
    """

    def __init__(self, roots: dict[str, Any], skipped: Collection[str] = ()) -> None:
        self._found: dict[str, _Found] = {}
        self._namespaces: list[_Namespace] = []
        self._seen: set[int] = set()
        self.weights: dict[str, Tensor] = {}
        """The parameters of modules other than the model, whose values aren't watched."""
        self._skipped, self._named = skipped, dict[str, tuple[int, Any]]()
        model = roots["model"]
        self._model = {id(part) for part in model.modules()}
        self._sent = {_memory(tensor) for tensor in (*model.parameters(), *model.buffers())} - {
            None
        }
        for name, root in roots.items():
            self._walk(root, name, False, 0)

    def is_current(self) -> bool:
        """Returns True only if nothing has changed. It is quick enough to ask around every pass."""
        readers, values, contents, entries, sizes = self._quick
        return (
            all(map(is_, map(call, readers), values))
            and list(map(len, entries)) == sizes
            and all(each.unchanged() for each in contents)
        )

    @cached_property
    def _quick(self) -> tuple[list[Any], list[Any], list[Contents], list[Any], list[int]]:
        found = self._found.values()
        return (
            [_reader(each.slot) for each in found],
            [each.value for each in found],
            [each.contents for each in found if each.contents],
            [each.entries for each in self._namespaces],
            [len(each.keys) for each in self._namespaces],
        )

    def changes(self) -> dict[str, Slot]:
        """Returns the slots that have changed or appeared since, by name."""
        changed = {name: each.slot for name, each in self._found.items() if not each.holds()}
        for name, holder, entries, keys, outside in self._namespaces:
            for key in entries.keys() - keys:
                changed[f"{name}.{key}"] = Slot(f"{name}.{key}", holder, key, outside)
        return {name: slot for name, slot in changed.items() if name not in self._skipped}

    def restore(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            _, value, contents = self._found.get(slot.name, (slot, _ABSENT, None))
            if contents:
                contents.put_back()
            slot.set(value)

    def find(self, name: str) -> Slot | None:
        """Returns the slot of this name, which may still be absent from its dictionary."""
        if name in self._found:
            return self._found[name].slot
        parent, _, key = name.rpartition(".")
        parents = (each for each in self._namespaces if each.name == parent and key.isidentifier())
        return next((Slot(name, each.holder, key, each.outside) for each in parents), None)

    def iterators(self) -> list[str]:
        """Returns the names of Python's own iterators, which change unseen when they are read."""
        return [
            name
            for name, (_, value, _) in self._found.items()
            if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")
        ]

    def _add(self, name: str, holder: Any, key: Any, outside: bool, depth: int) -> None:
        while self._named.setdefault(name, (id(holder), key)) != (id(holder), key):
            name += "'"  # two closures of one function, say
        if name not in self._skipped:
            slot = Slot(name, holder, key, outside)
            value = slot.get()
            contents = None if _memory(value) in self._sent else Contents.of(value)
            self._found[name] = _Found(slot, value, contents)
            self._walk(value, name, outside, depth + 1)

    def _expect_new(self, name: str, holder: Any, outside: bool) -> None:
        entries = vars(holder) if isinstance(holder, type) else holder
        self._namespaces.append(_Namespace(name, holder, entries, set(entries), outside))

    def _entries(
        self, name: str, holder: dict[Any, Any], outside: bool, depth: int, skip: Any = ()
    ) -> None:
        if len(holder) <= MOST_ENTRIES:
            self._expect_new(name, holder, outside)
            for key in [key for key in holder if key not in skip]:
                if key in ("_modules", "_buffers"):
                    self._walk(holder[key], name, outside, depth)
                else:
                    self._add(f"{name}.{key}", holder, key, outside, depth)

    def _walk(self, value: Any, name: str, outside: bool, depth: int) -> None:
        if isinstance(value, Tensor):
            self._hooks(value, _TENSOR_HOOKS, name, outside)
        dull = isinstance(value, (*PRIMITIVES, *GENERATORS, Tensor, ModuleType, logging.Logger))
        if dull or id(value) in self._seen or depth > _MOST_DEPTH:
            return
        self._seen.add(id(value))
        if isinstance(value, dict):
            self._entries(name, value, outside, depth)
        elif isinstance(value, list) and len(value) <= MOST_ENTRIES:
            for place in range(len(value)):
                self._add(f"{name}[{place}]", value, place, outside, depth)
        elif isinstance(value, FunctionType):
            self._function(value, depth)
        elif isinstance(value, type):
            for kind in filter(_is_users, value.__mro__):
                self._expect_new(kind.__name__, kind, True)
                for key in sorted(vars(kind).keys() - _CLASS_PLUMBING):
                    self._add(f"{kind.__name__}.{key}", kind, key, True, depth)
        elif parts := _parts(value):
            for place, part in enumerate(parts[:MOST_ENTRIES]):
                self._walk(part, f"{name}[{place}]", outside, depth + 1)
        else:
            self._object(value, name, outside, depth)

    def _object(self, value: Any, name: str, outside: bool, depth: int) -> None:
        if isinstance(value, nn.Module):
            self._hooks(value, _HOOKS, name, outside)
            skip = _MODULE_PLUMBING - (set() if id(value) in self._model else {"_buffers"})
            self._entries(name, vars(value), outside, 0, skip)
            if id(value) in self._model and isinstance(buffers := value._buffers, dict):
                filled = [key for key in buffers if buffers[key] is not None]
                self._entries(name, buffers, outside, 0, filled)  # the others aren't sent
            for key, parameter in value.named_parameters(recurse=False):
                self._hooks(parameter, _TENSOR_HOOKS, f"{name}.{key}", outside)
                if id(value) not in self._model:
                    self.weights[f"{name}.{key}"] = parameter
        elif isinstance(getattr(value, "__dict__", None), dict):
            self._entries(name, vars(value), outside, depth)
        for kind in filter(_is_users, type(value).__mro__):
            for key, member in vars(kind).items():
                if isinstance(member, MemberDescriptorType):  # of __slots__
                    self._add(f"{name}.{key}", value, key, outside, depth)
        self._walk(type(value), name, outside, 0)

    def _hooks(self, owner: Any, kinds: Iterable[str], name: str, outside: bool) -> None:
        """Walks the owner's hooks.

        They are named by their order, since their keys differ from process to process.
        """
        hooks = (hook for kind in kinds for hook in (getattr(owner, kind) or {}).values())
        for place, hook in enumerate(hooks):
            self._walk(hook, f"{name}.hooks[{place}]", outside, 0)

    def _function(self, function: FunctionType, depth: int) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        for name, cell in zip(code.co_freevars, cells, strict=True):
            if _is_users(function) or name in ("func", "fn", "f"):  # a library's decorator
                self._add(f"{function.__qualname__}.{name}", cell, None, True, depth)
        if _is_users(function):
            for part in (function.__defaults__, function.__kwdefaults__, vars(function)):
                self._walk(part, function.__qualname__, True, depth)
            self._globals(function.__globals__, *_names(code), depth)

    def _globals(
        self, holder: dict[str, Any], names: frozenset[str], assigned: frozenset[str], depth: int
    ) -> None:
        for key in sorted(names & holder.keys() | assigned):
            name, value = f"{holder.get('__name__')}.{key}", holder.get(key)
            if name not in self._named:
                self._add(name, holder, key, True, depth)
            if isinstance(value, ModuleType) and _is_users(value) and key in names:
                self._globals(vars(value), names - {key}, frozenset(), depth)


def _memory(value: Any) -> int | None:
    plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage()._cdata if plain else None


def _reader(slot: Slot) -> Any:
    """Returns `slot.get`, or a function that does the same without running any Python."""
    if isinstance(slot.holder, dict):
        return partial(dict.get, slot.holder, slot.key, _ABSENT)
    if isinstance(slot.holder, type):
        return partial(vars(slot.holder).get, slot.key, _ABSENT)
    return slot.get


def _parts(value: Any) -> tuple[Any, ...]:
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, staticmethod | classmethod | property):
        return (value.fget if isinstance(value, property) else value.__func__,)
    return value if isinstance(value, tuple) else ()


@cache
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the names that the code uses, and the globals that it assigns to."""
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    assigned = (i.argval for i in dis.get_instructions(code) if i.opname == "STORE_GLOBAL")
    return (
        frozenset(code.co_names).union(*(used for used, _ in inner)),
        frozenset(assigned).union(*(own for _, own in inner)),
    )


def _is_users(thing: Any) -> bool:
    """Returns whether it is from a script or a notebook, and not from an installed library."""
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__ or ""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top in ("auxfed", "auxfed_client", "aux_opt"):
        return False
    return not str(getattr(sys.modules.get(top), "__file__", "")).startswith(_LIBRARIES)
