"""Refuses a user's class whose results depend on what its hooks have left on `self`.

No other machine and no resumed run would see those values. A cache or a log on `self` is harmless,
and looks the same. So once an attribute has changed, each hook runs again with the first
attributes, and the two results must be equal.
"""

import copy
import pickle
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, is_dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

from auxfed_client import baton
from auxfed_client.hooks.outside import Outside
from auxfed_client.model.contents import GENERATORS
from auxfed_client.randomness import preserved_globals
from auxfed_common.errors import InputError, RunError

Value = TypeVar("Value")


@dataclass
class Attributes:
    """What a run knows of the attributes of an algorithm, a compressor, a rule or an attack."""

    key: str = "algorithm"
    advice: str = (
        "Keep it in the message, in clients.state, or in the coordinator's state, which may hold "
        "the modules and optimizers that `start` returns"
    )
    first: dict[str, Any] | None = None
    """A copy of them before round 1. None for a built-in class, which changes none."""
    coordinators: set[str] = field(default_factory=set)
    """The names that the coordinator's hooks have changed."""
    clients: set[str] = field(default_factory=set)
    """Those that client hooks have. In one process, they change the coordinator's object too."""

    def changed_by_coordinator(self, owner: object) -> frozenset[str]:
        if self.first is not None:
            self.coordinators |= _differing(self.first, vars(owner)) - self.clients
        return frozenset(self.coordinators)


def checked_call(
    owner: object, attributes: Attributes, function: Callable[..., Value], *arguments: Any
) -> Value:
    """Calls a function that runs a compressor, a rule or an attack, under a `MemoryCheck`."""
    if attributes.first is None:
        return function(*arguments)

    def call() -> Value:
        with preserved_globals():
            return function(*copied(arguments))

    return MemoryCheck(owner, attributes).run(call)


class MemoryCheck:
    """Runs hooks that always share one process: the coordinator's in a round, or one chunk's."""

    def __init__(self, owner: object, attributes: Attributes) -> None:
        self._live, self._first, self._attributes = vars(owner), attributes.first, attributes
        self._owner = owner
        self._earlier = set[str]() if self._first is None else _differing(self._first, self._live)
        self._fresh = copied(self._first) if self._earlier else None
        self.changed = set[str]()
        """The attributes that these hooks have changed."""

    def run(self, hooks: Callable[[], Value], elsewhere: Collection[str] = ()) -> Value:
        """Returns what `hooks` does. It may not read what other machines change, `elsewhere`."""
        if self._first is None:
            return hooks()
        with baton.kept():  # another thread's hooks would share the object
            return self._checked(hooks, elsewhere)

    def _checked(self, hooks: Callable[[], Value], elsewhere: Collection[str]) -> Value:
        outside = Outside(self._owner)
        before, result = copied(self._live), hooks()
        if names := outside.read_back(lambda: self._repeats(hooks, result, copied(before))):
            self._refuse(names)
        self.changed |= _differing(before, self._live) | outside.attributes
        if self._fresh is not None or elsewhere:
            fresh = before if self._fresh is None else self._fresh
            self._fresh = {name: value for name, value in fresh.items() if name not in elsewhere}
            if not self._repeats(hooks, result, self._fresh):
                self._refuse(f"self.{name}" for name in sorted({*self._earlier, *elsewhere}))
        return result

    def _refuse(self, names: Iterable[str]) -> NoReturn:
        raise InputError(
            f"{self._attributes.key}: its result depends on what a hook left in "
            f"{', '.join(names)}, which no other worker and no resumed run would see. "
            f"{self._attributes.advice}"
        )

    def _repeats(self, hooks: Callable[[], Value], result: Value, fresh: dict[str, Any]) -> bool:
        _swap(self._live, fresh)
        try:
            return same(result, hooks())
        except RunError:
            raise
        except Exception:  # it needed an attribute that it had left
            return False
        finally:
            _swap(self._live, fresh)


def copied(value: Value) -> Value:
    """Returns a copy of nested containers, tensors and generators. It shares other objects."""
    made: Any = value
    if isinstance(value, Tensor):
        made = value.detach().clone().requires_grad_(value.requires_grad)
    elif isinstance(value, GENERATORS):
        made = copy.deepcopy(value)
    elif isinstance(value, np.ndarray | set):
        made = value.copy()
    elif isinstance(value, dict | list | deque):
        made = copy.copy(value)
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            made[key] = copied(each)
    elif type(value) is tuple:
        made = tuple(map(copied, made))
    return made  # type: ignore[no-any-return]


def same(a: Any, b: Any) -> bool:
    """Returns whether two nested values are equal, where NaN equals NaN."""
    if a is b or (type(a) is not type(b) and not isinstance(a, Tensor)):
        return a is b
    if isinstance(a, Tensor):
        alike = isinstance(b, Tensor) and (a.shape, a.dtype, a.device) == (
            b.shape,
            b.dtype,
            b.device,
        )
        return alike and torch.allclose(a.to_dense(), b.to_dense(), 0, 0, equal_nan=True)
    if isinstance(a, torch.Generator):
        return a.get_state().equal(b.get_state())
    if isinstance(a, GENERATORS):
        return pickle.dumps(a) == pickle.dumps(b)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(same, a, b))
    if is_dataclass(a):
        return same(vars(a), vars(b))
    return bool(np.all((a == b) | ((a != a) & (b != b)))) if np.shape(a) == np.shape(b) else False


def _differing(before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    both = before.keys() & after.keys()
    return (before.keys() ^ after.keys()) | {n for n in both if not same(before[n], after[n])}


def _swap(first: dict[str, Any], second: dict[str, Any]) -> None:
    held = dict(first), dict(second)
    for each, values in zip((second, first), held, strict=True):
        each.clear()
        each.update(values)
