"""The Python state that a model or a loss can reach: attributes, closures and globals.

A pass must be a function of its batch, weights, buffers and seed, or else the result would depend
on which worker ran what. So whatever a pass changes is watched, and put back.
"""

import collections
import contextlib
import itertools
import logging
import pickle
import random
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from auxfed_client.data.examples import digest

_ABSENT = object()
_MOST_ENTRIES, _MOST_DEPTH = 500, 8
"""Larger containers, such as vocabularies, are watched by their length alone."""
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PRIMITIVES = (bool, int, float, complex, str, bytes, type(None))
_OPAQUE = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_OPAQUE_TOO = (itertools.count, collections.deque, set, np.ndarray)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_MODULE_PLUMBING = set(vars(nn.Module())) - {"_modules", *_HOOKS}
_SMALL = 2**16
"""Larger arrays aren't watched by their values."""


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


class Snapshot:
    """A record of all that these objects can reach, as it is now, but for the model's buffers."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._found: dict[str, tuple[Slot, Any, Any]] = {}
        self._dictionaries: list[tuple[str, dict[Any, Any], set[Any], bool]] = []
        self._seen: set[int] = set()
        self._model = {id(part) for part in roots["model"].modules()}
        for name, root in roots.items():
            self._walk(root, name, False, 0)

    def changes(self) -> dict[str, Slot]:
        """Returns the slots that have changed or appeared since, by name."""
        found = {}
        for name, (slot, value, fingerprint) in self._found.items():
            now = slot.get()
            if isinstance(fingerprint, list):
                same = _same(now, fingerprint)
            else:
                same = _same(now, value) and _fingerprint(now) == fingerprint
            if not same:
                found[name] = slot
        for name, holder, keys, outside in self._dictionaries:
            for key in holder.keys() - keys:
                found[f"{name}.{key}"] = Slot(f"{name}.{key}", holder, key, outside)
        return found

    def restore(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            _, value, fingerprint = self._found.get(slot.name, (slot, _ABSENT, None))
            if isinstance(fingerprint, list):
                value[:] = fingerprint
            slot.set(value)

    def find(self, name: str) -> Slot | None:
        """Returns the slot of this name, which may still be absent from its dictionary."""
        if name in self._found:
            return self._found[name][0]
        parent, _, key = name.rpartition(".")
        holders = (each for each in self._dictionaries if each[0] == parent)
        return next((Slot(name, holder, key, outside) for _, holder, _, outside in holders), None)

    def _add(self, name: str, holder: Any, key: Any, outside: bool, depth: int) -> None:
        slot = Slot(name, holder, key, outside)
        value = slot.get()
        self._found[name] = slot, value, _fingerprint(value)
        self._walk(value, name, outside, depth + 1)

    def _entries(
        self, name: str, holder: dict[Any, Any], outside: bool, depth: int, skip: Any = ()
    ) -> None:
        if len(holder) <= _MOST_ENTRIES:
            self._dictionaries.append((name, holder, set(holder), outside))
            for key in [key for key in holder if key not in skip]:
                if key in ("_modules", "_buffers"):
                    self._walk(holder[key], name, outside, depth)
                else:
                    self._add(f"{name}.{key}", holder, key, outside, depth)

    def _walk(self, value: Any, name: str, outside: bool, depth: int) -> None:
        if isinstance(value, Tensor):
            self._hooks(value, _TENSOR_HOOKS, name, outside)
        dull = isinstance(value, (*_PRIMITIVES, *_OPAQUE, Tensor, ModuleType, logging.Logger))
        if dull or id(value) in self._seen or depth > _MOST_DEPTH:
            return
        self._seen.add(id(value))
        if isinstance(value, dict):
            self._entries(name, value, outside, depth)
        elif isinstance(value, list) and len(value) <= _MOST_ENTRIES:
            for place in range(len(value)):
                self._add(f"{name}[{place}]", value, place, outside, depth)
        elif isinstance(value, FunctionType):
            self._function(value, depth)
        elif isinstance(value, type):
            for kind in filter(_is_users, value.__mro__):
                for key in vars(kind).keys() - {"__dict__", "__slotnames__", "__annotations__"}:
                    self._add(f"{kind.__name__}.{key}", kind, key, True, depth)
        elif parts := _parts(value):
            for place, part in enumerate(parts[:_MOST_ENTRIES]):
                self._walk(part, f"{name}[{place}]", outside, depth + 1)
        else:
            self._object(value, name, outside, depth)

    def _object(self, value: Any, name: str, outside: bool, depth: int) -> None:
        if isinstance(value, nn.Module):
            self._hooks(value, _HOOKS, name, outside)
            skip = _MODULE_PLUMBING - (set() if id(value) in self._model else {"_buffers"})
            self._entries(name, vars(value), outside, 0, skip)
            for key, parameter in value.named_parameters(recurse=False):
                self._hooks(parameter, _TENSOR_HOOKS, f"{name}.{key}", outside)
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
            self._walk(function.__defaults__, function.__qualname__, True, depth)
            self._globals(function.__globals__, _names(code), depth)

    def _globals(self, holder: dict[str, Any], names: set[str], depth: int) -> None:
        for key in sorted(names & holder.keys()):
            name, value = f"{holder.get('__name__')}.{key}", holder[key]
            if name not in self._found:
                self._add(name, holder, key, True, depth)
                if isinstance(value, ModuleType) and _is_users(value):
                    self._globals(vars(value), names, depth)


def _same(a: Any, b: Any) -> bool:
    """Returns whether a value is unchanged.

    A list rebuilt from the same objects, as torchvision's anchors are, is the same list.
    """
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (list, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, _PRIMITIVES) and bool(a == b)


def _parts(value: Any) -> tuple[Any, ...]:
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, staticmethod | classmethod | property):
        return (value.fget if isinstance(value, property) else value.__func__,)
    return value if isinstance(value, tuple) else ()


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _is_users(thing: Any) -> bool:
    """Returns whether it is from a script or a notebook, and not from an installed library."""
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__ or ""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top in ("auxfed", "auxfed_client", "aux_opt"):
        return False
    return not str(getattr(sys.modules.get(top), "__file__", "")).startswith(_LIBRARIES)


def _fingerprint(value: Any) -> Any:
    """Returns something that changes when the object is changed in place."""
    plain = type(value) is Tensor and value.layout == torch.strided and value.is_cpu
    if plain and value.numel() <= _SMALL:  # writes to its `data` leave its version alone
        return digest(value.resolve_conj())
    if isinstance(value, Tensor):
        return None if isinstance(value, nn.Parameter) or value.is_inference() else value._version
    if isinstance(value, list):
        return list(value) if type(value) is list and len(value) <= _MOST_ENTRIES else len(value)
    if isinstance(value, torch.Generator):
        return digest(value.get_state())
    if isinstance(value, _OPAQUE):
        return pickle.dumps(value)
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.size <= _SMALL else None
    if isinstance(value, _OPAQUE_TOO):
        return len(value) if isinstance(value, set) else repr(value)
    return None
