"""Keeps each pass independent of the passes before it, or says what makes that impossible.

What a model or a loss does decides which engine takes it, or whether it is refused:

- The fast engine, `batched`, takes BatchNorm, dropout, recurrent and attention layers, hooks,
  operations across the batch, branches on the batch's shape, and parameters that are used directly,
  shared, frozen or lazy.
- A branch on the batch's whole numbers, such as Hugging Face's on whether an attention mask has
  padding, is batched if three batches in four go the same way. Each of the others goes to `loop`.
- Any other branch or shape that depends on values goes to `loop`. Examples are `x[mask]`, packed
  sequences and the checks of `torch.distributions`.
- So do gradient checkpointing, sparse tensors, `Embedding(max_norm=...)`, spectral norm, BatchNorm
  with `momentum=None`, NumPy's or Python's random numbers, and another library's operators.
- An attribute or a global that one pass changes and a later one reads, such as `self.t += 1` or a
  running maximum, is refused in whichever round it is seen. So is a loss's own buffer. Make it a
  buffer of the model. A cache, or an attribute that is only written, is fine.
- A `train()` or `eval()` that rewrites weights is refused.
- So are complex parameters, sparse buffers, writes to frozen weights, and buffers that appear,
  change shape or become views of parameters.

With BatchNorm, a client of fewer than two examples is left out, with a warning.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from auxfed_client.data.examples import digest
from auxfed_client.model.attributes import Slot, Snapshot
from auxfed_client.model.contents import summary
from auxfed_client.model.unreadable import unreadable

_ALWAYS_EXAMINED = 64
"""After this many new values of some slots, only the 128th, the 256th and so on are examined."""


class Uncapturable(Exception):
    """The error for a pass that no graph can stand for.

    The message says why, as a clause about the model.
    """


@dataclass(frozen=True)
class Scratch:
    """The slots that the preflight's passes write to, by name."""

    notes: frozenset[str] = frozenset()
    """Each pass changes these again, as it does a count of calls. None may be read."""
    caches: frozenset[str] = frozenset()
    """The first pass fills these, and later ones leave them."""


@dataclass(frozen=True)
class Move:
    """A change that one pass made to slots that aren't notes, with the states on either side."""

    slots: dict[str, Slot]
    before: Snapshot
    after: Snapshot


class Purity:
    """A guard that keeps each pass independent of those before it.

    Notes are unreadable. Any other change to the model or the loss is undone after the pass, and
    kept as a `Move` for the worker to examine. `roots` are the model and the loss, by the names
    that messages give them.
    """

    def __init__(self, roots: dict[str, Any], scratch: Scratch) -> None:
        self._roots, everything = roots, Snapshot(roots)
        self._preflight_notes = {n: slot for n in scratch.notes if (slot := everything.find(n))}
        self._preflight_writes = scratch.notes | scratch.caches
        self._notes = dict(self._preflight_notes)
        self._start = self.snapshot() if self._notes else everything
        self._latest, self._examining = self._start, False
        self._moves: dict[frozenset[str], Move] = {}
        self._known_moves: set[str] = set()
        self._move_counts = Counter[str]()

    def snapshot(self) -> Snapshot:
        """Returns a record of everything but the notes."""
        return Snapshot(self._roots, frozenset(self._notes))

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Runs one pass."""
        if self._changes():  # between passes, as by a callback or a switch of mode
            self._latest = self.snapshot()
        with unreadable(self._notes, muted=self._examining):
            yield
        if changed := self._changes():
            self._undo(changed)

    def _changes(self) -> dict[str, Slot]:
        return {} if self._examining or self._latest.is_current() else self._latest.changes()

    def _undo(self, slots: dict[str, Slot]) -> None:
        """Undoes a pass's changes. Those outside the model stay, since other code may use them."""
        if self._is_due(slots):
            earlier = self._moves.get(frozenset(slots))
            before = earlier.before if earlier else self._latest
            self._moves[frozenset(slots)] = Move(slots, before, self.snapshot())
        self._latest.restore(_own(slots))

    def _is_due(self, slots: dict[str, Slot]) -> bool:
        """Returns whether a change is to be examined. A cache is filled alike again and again."""
        values = digest(*sorted((name, summary(slot.get())) for name, slot in slots.items()))
        if values in self._known_moves:
            return False
        self._known_moves.add(values)
        kind = re.sub(r"\d+", "", " ".join(sorted(slots)))  # the entries of one table count as one
        self._move_counts[kind] += 1
        count = self._move_counts[kind]
        return count <= _ALWAYS_EXAMINED or count.bit_count() == 1

    def take_moves(self) -> list[Move]:
        """Returns the new moves since the last call."""
        moves, self._moves = self._moves, {}
        return [*moves.values()]

    def add_notes(self, slots: dict[str, Slot]) -> None:
        """Makes these slots unreadable in every later pass."""
        self._notes |= slots
        self._latest = self.snapshot()

    @contextmanager
    def examining(self) -> Iterator[Snapshot]:
        """Gives the present state, and goes back to it afterwards. Until then, changes last."""
        now, self._examining = self.snapshot(), True
        try:
            yield now
        finally:
            self._examining = False
            now.restore(now.changes().values())

    def find_scratch(self, first: Callable[[], Any], *later: Callable[[], Any]) -> Scratch:
        """Runs the passes, to see what they write to, and then undoes that."""
        with self.examining() as start:
            first()
            after_one = self.snapshot()
            for each in later:
                each()
            notes, written = after_one.changes().keys(), start.changes().keys()
        return Scratch(frozenset([*notes, *start.iterators()]), frozenset(written - notes))

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Runs a pass that must leave no trace, and that may change only what the preflight's did.

        Notes that were found later don't count, since every worker must record the same graphs.
        """
        before = Snapshot(self._roots, frozenset(self._preflight_notes))
        try:
            with unreadable(self._preflight_notes, muted=True):
                yield
        finally:
            changed = before.changes()
            before.restore(changed.values())
        if not self._examining and (unforeseen := changed.keys() - self._preflight_writes):
            raise Uncapturable(f"it changes {min(unforeseen)}")

    def reset(self) -> bool:
        """Puts the model and the loss back as they began. Returns whether a global has changed."""
        if self._start.is_current():
            return False
        changed = {n: s for n, s in self._start.changes().items() if n not in self._notes}
        self._start.restore(_own(changed))
        if outside := any(slot.outside for slot in changed.values()):
            self._start = self.snapshot()
        return outside


def _own(slots: dict[str, Slot]) -> Iterable[Slot]:
    return (slot for slot in slots.values() if not slot.outside)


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
        start.restore(_own(start.changes()))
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
