"""The contents of objects that can be changed in place, kept to notice a change and to undo it."""

import copy
import pickle
import random
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from auxfed_client.data.examples import digest

PRIMITIVES = (bool, int, float, complex, str, bytes, type(None))
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
MOST_ENTRIES = 500
"""Larger containers, such as vocabularies, are watched by their length alone."""
_SMALL = 2**16
"""Larger arrays aren't watched by their values."""


@dataclass(frozen=True)
class Contents:
    """What a container, an array or a random generator held."""

    value: Any
    fingerprint: Any
    copy: Any
    """None if a change can't be undone."""

    @classmethod
    def of(cls, value: Any) -> "Contents | None":
        """Returns None for a value whose changes in place aren't watched here."""
        if (fingerprint := _fingerprint(value)) is None:
            return None
        if isinstance(value, list | deque):
            return cls(value, fingerprint, list(value))
        if isinstance(value, set | dict | np.ndarray):
            return cls(value, fingerprint, copy.copy(value))
        return cls(value, fingerprint, value.detach().clone() if _is_small(value) else None)

    def unchanged(self) -> bool:
        return same(_fingerprint(self.value), self.fingerprint)

    def put_back(self) -> None:
        if self.copy is None or self.unchanged():
            return
        if isinstance(self.value, Tensor) and self.value.shape == self.copy.shape:
            self.value.data.copy_(self.copy)
        elif isinstance(self.value, Tensor):
            self.value.data = self.copy.clone()
        elif isinstance(self.value, np.ndarray):
            self.value[...] = self.copy
        else:
            self.value.clear()
            refill = "update" if isinstance(self.value, set | dict) else "extend"
            getattr(self.value, refill)(self.copy)


def same(a: Any, b: Any) -> bool:
    """Returns whether a value is unchanged.

    A list rebuilt from the same objects, as torchvision's anchors are, is the same list.
    """
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (list, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, PRIMITIVES) and bool(a == b)


def summary(value: Any) -> str:
    """Returns a text that tells values apart. It says little of a large or an unknown one."""
    if isinstance(value, PRIMITIVES):
        return repr(value)
    if isinstance(value, Tensor | np.ndarray):
        return str(_fingerprint(value)) if _is_small(value) else str(value.shape)
    if isinstance(value, list | tuple | deque | set | dict) and len(value) <= MOST_ENTRIES:
        parts = value.values() if isinstance(value, dict) else value
        return digest(*(summary(part) for part in parts if part is not value))
    return type(value).__name__


def _is_small(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size <= _SMALL
    plain = type(value) is Tensor and value.layout == torch.strided and value.is_cpu
    return plain and value.numel() <= _SMALL


def _fingerprint(value: Any) -> Any:
    """Returns something that changes when the object is changed in place, or None."""
    if isinstance(value, Tensor):
        if _is_small(value):  # writes to its `data` leave its version alone
            return digest(value.resolve_conj())
        return None if isinstance(value, nn.Parameter) or value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return value.tobytes() if _is_small(value) else None
    if isinstance(value, list | deque) and len(value) <= MOST_ENTRIES:
        return list(value)
    if isinstance(value, list | deque | set) or (type(value) is dict and len(value) > MOST_ENTRIES):
        return len(value)
    if isinstance(value, torch.Generator):
        return digest(value.get_state())
    return pickle.dumps(value) if isinstance(value, GENERATORS) else None
