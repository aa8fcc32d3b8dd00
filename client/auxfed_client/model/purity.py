"""Keeps each pass independent of the passes before it, or says what makes that impossible."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from auxfed_client.model.attributes import Slot, Snapshot
from auxfed_common.errors import InputError

log = logging.getLogger("auxfed")

_ADDS = {"append", "extend", "add", "update", "add_", "mul_", "lerp_"}
_REPLACES = {"clear", "copy_", "zero_", "fill_", "normal_", "uniform_", "bernoulli_", "resize_"}


class Uncapturable(Exception):
    """The error for a pass that no graph can stand for.

    The message says why, as a clause about the model.
    """


class StateError(InputError):
    """The error for a model or loss that remembers passes, outside its parameters and buffers."""

    @classmethod
    def naming(cls, names: Collection[str]) -> "StateError":
        return cls(
            f"{', '.join(sorted(names)[:3])}: one pass changes it and a later one reads it, so the "
            "result would depend on the workers and on crashes. Keep such state in a buffer of the "
            "model, with register_buffer, and draw from torch's global generator. A loss that has "
            "state belongs in the model, under loss: model"
        )


class _Unreadable:
    """A stand-in for what an earlier pass left. It can be added to or replaced, but not read."""

    def __init__(self, slot: Slot, real: Any, muted: bool) -> None:
        self.__dict__.update(_slot=slot, _real=real, _muted=muted)

    def __getattr__(self, name: str) -> Any:
        if name == "data":
            return self
        if name in _REPLACES:
            self._slot.set(self._real)
            return getattr(self._real, name)
        if name not in _ADDS:
            self._refuse()
        return getattr(self._real, name) if not self._muted else self._absorb

    def __delitem__(self, index: Any) -> None:
        self.clear() if index == slice(None) else self._refuse()

    def _absorb(self, *args: Any, **kwargs: Any) -> "_Unreadable":
        return self

    def _refuse(self, *args: Any) -> NoReturn:
        raise StateError.naming([self._slot.name])

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _absorb
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __mod__ = _refuse
    __bool__ = __len__ = __iter__ = __getitem__ = __index__ = __float__ = __hash__ = _refuse


@dataclass(frozen=True)
class Scratch:
    """The slots that a pass writes to, by name."""

    notes: frozenset[str] = frozenset()
    """Each pass changes these again, as it does a count of calls. None may be read."""
    caches: frozenset[str] = frozenset()
    """The first pass fills these, and later ones leave them. Each pass finds them empty."""


class Purity:
    """A guard that keeps each pass independent of those before it.

    `roots` are the model and the loss, by the names that messages give them.
    """

    def __init__(self, roots: dict[str, Any], scratch: Scratch) -> None:
        self._roots, self._scratch = roots, scratch
        self._start = Snapshot(roots)
        self._warned: set[str] = set()
        self._written: dict[str, Slot] = {}
        for name in scratch.notes | scratch.caches:
            if slot := self._start.find(name):
                self._written[name] = slot

    @contextmanager
    def guarded(self, outside_too: bool = False, muted: bool = False) -> Iterator[None]:
        """Runs one pass. `muted`: what it adds to its notes is dropped."""
        slots = [s for s in self._written.values() if outside_too or not s.outside]
        before = [slot.get() for slot in slots]
        lists = []
        for slot, value in zip(slots, before, strict=True):
            if slot.name in self._scratch.notes:
                slot.set(_Unreadable(slot, value, muted))
            elif type(value) is list:
                lists.append((value, list(value)))
        try:
            yield
        finally:
            for slot, value in zip(slots, before, strict=True):
                slot.set(value)
            for value, entries in lists:
                value[:] = entries

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Runs a pass that must leave no trace, and that may change nothing unforeseen."""
        self._start.restore(s for s in self._start.changes().values() if not s.outside)
        before = Snapshot(self._roots)
        try:
            with self.guarded(outside_too=True, muted=True):
                yield
        finally:
            changed = before.changes()
            before.restore(changed.values())
        if changed:
            raise Uncapturable(f"it changes {min(changed)}")

    def reset(self, warn: bool) -> bool:
        """Undoes what passes have changed unforeseen. Returns whether a global has changed."""
        changed = {n: s for n, s in self._start.changes().items() if n not in self._written}
        own = [slot for slot in changed.values() if not slot.outside]
        self._start.restore(own)
        for name in sorted({slot.name for slot in own if warn} - self._warned):
            self._warned.add(name)
            log.warning(
                "%s changed in training, and is put back after each chunk. That is right for a "
                "cache. Anything that should last belongs in a buffer (register_buffer).",
                name,
            )
        if outside := len(own) < len(changed):
            self._start = Snapshot(self._roots)
        return outside


def find_scratch(roots: dict[str, Any], *passes: Callable[[], Any]) -> Scratch:
    """Runs the passes, to see what they write to, and then undoes that."""
    start = Snapshot(roots)
    passes[0]()
    after_one = Snapshot(roots)
    for later in passes[1:]:
        later()
    notes, written = after_one.changes(), start.changes()
    start.restore(slot for slot in written.values() if not slot.outside)
    return Scratch(frozenset(notes), frozenset(written.keys() - notes.keys()))


@contextmanager
def untouched(module: nn.Module, loss: Any = None) -> Iterator[None]:
    """Undoes what a pass does to the attributes, weights and buffers of the model and the loss."""
    start = Snapshot({"model": module, "loss": loss})
    values = {
        name: tensor.detach().clone()
        for name, tensor in _writable(module).items()
        if not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    }
    try:
        yield
    finally:
        start.restore(slot for slot in start.changes().values() if not slot.outside)
        for name, tensor in _writable(module).items():
            if name in values and tensor.shape == values[name].shape:
                tensor.data.copy_(values[name])


def _writable(module: nn.Module) -> dict[str, Tensor]:
    """Returns the tensors that a pass may write to. A lookup renormalises even a frozen table."""
    tables = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    renormalised = {id(p) for m in tables if m.max_norm is not None for p in m.parameters()}
    weights = {
        n: p for n, p in module.named_parameters() if p.requires_grad or id(p) in renormalised
    }
    return {**weights, **dict(module.named_buffers())}
