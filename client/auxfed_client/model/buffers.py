"""Clients' buffers, such as BatchNorm's statistics, and how they become the global model's."""

from collections.abc import Collection
from dataclasses import dataclass, field
from operator import or_

import torch
from torch import Tensor

from aux_opt import Vectors


class ClientBuffers:
    """The buffers of a group of clients. Each has the round's until it stores its own."""

    def __init__(self, start: Vectors, clients: int) -> None:
        self.start, self.clients = start, clients
        self.own: Vectors = {}
        """[C, ...], for the buffers that some client has stored."""
        self._as_first: bool | None = None

    def as_first(self, first: Vectors, moving: Collection[str]) -> bool:
        """Returns whether the round began with the `first` values, but for the `moving` buffers."""
        if self._as_first is None:
            fixed = (name for name in first if name not in moving)
            self._as_first = all(self.start[name].equal(first[name]) for name in fixed)
        return self._as_first

    def rows(self, name: str, clients: slice) -> Tensor:
        if name in self.own:
            return self.own[name][clients]
        return self.start[name].expand(clients.stop - clients.start, *self.start[name].shape)

    def of(self, client: int) -> Vectors:
        return self.start | {name: rows[client] for name, rows in self.own.items()}

    def only(self, names: Collection[str]) -> "ClientBuffers":
        """Returns the buffers of these names, without copying them."""
        some = ClientBuffers({name: self.start[name] for name in names}, self.clients)
        some.own = {name: rows for name, rows in self.own.items() if name in names}
        return some

    def store(self, values: Vectors, clients: slice) -> None:
        """Takes a row of each of some buffers for each of these clients."""
        by_type: dict[torch.dtype, list[str]] = {}
        for name in values:
            if name not in self.own:
                self.own[name] = self.rows(name, slice(0, self.clients)).clone()
            by_type.setdefault(self.own[name].dtype, []).append(name)
        for names in by_type.values():  # a GPU copies a list of one type in one kernel
            rows = [self.own[name][clients] for name in names]
            torch._foreach_copy_(rows, [values[name] for name in names])


@dataclass
class MergedBuffers:
    """The weighted mean of float buffers and the maximum of the others, built up in parts."""

    values: Vectors = field(default_factory=dict)
    changed: Vectors = field(default_factory=dict)
    untouched: Vectors = field(default_factory=dict)
    """For each buffer, Σ p_i over the clients that never wrote to it, and so aren't in `values`."""

    @classmethod
    def of(cls, buffers: ClientBuffers, weights: Tensor) -> "MergedBuffers":
        """Returns the part of a group of clients, each with its weight."""
        merged = cls()
        for name, before in buffers.start.items():
            if name not in buffers.own:
                merged.untouched[name] = weights.sum()
                continue
            rows = buffers.own[name]
            merged.changed[name] = (rows != before).any()
            if _averaged(before):
                merged.values[name] = (rows * weights.view(-1, *[1] * before.ndim)).sum(0)
            else:
                merged.values[name] = rows.amax(0)
        return merged

    def __add__(self, other: "MergedBuffers") -> "MergedBuffers":
        merged = MergedBuffers(*map(or_, vars(self).values(), vars(other).values()))
        for name in self.values.keys() & other.values.keys():
            merge = torch.add if _averaged(self.values[name]) else torch.maximum
            merged.values[name] = merge(self.values[name], other.values[name])
            merged.changed[name] = self.changed[name] | other.changed[name]
        for name in self.untouched.keys() & other.untouched.keys():
            merged.untouched[name] = self.untouched[name] + other.untouched[name]
        return merged

    def changed_names(self) -> set[str]:
        """Returns the buffers that some client has changed."""
        return {name for name, changed in self.changed.items() if changed}

    def result(self, before: Vectors) -> Vectors:
        """Returns the global model's new buffers.

        A buffer that no client changed stays as it was: a mean of equal values would round.
        """
        after = dict(before)
        for name in self.changed_names():
            value, old = self.values[name], before[name]
            if name in self.untouched:
                value = value + self.untouched[name] * old if _averaged(old) else value.maximum(old)
            after[name] = value.to(old.dtype, copy=True)
        return after


def changed_since(first: Vectors, now: Vectors) -> Vectors:
    """Returns the buffers that no longer have their `first` values."""
    return {name: b for name, b in now.items() if not (b is first[name] or b.equal(first[name]))}


def discounted(buffers: ClientBuffers, late: Tensor, discounts: Tensor | None) -> ClientBuffers:
    """Returns late clients' buffers, drawn towards the round's by their discounts.

    Adding their changes instead, as for weights, could leave a variance negative.
    """
    drawn = ClientBuffers(buffers.start, buffers.clients)
    for name, rows in buffers.own.items():
        now, shape = buffers.start[name], (-1, *[1] * buffers.start[name].ndim)
        if not _averaged(now):
            rows = rows.maximum(now).where(late.view(shape), rows)
        elif discounts is not None:
            between = now + discounts.view(shape).to(now.dtype) * (rows - now)
            rows = between.where(late.view(shape) & rows.isfinite() & now.isfinite(), rows)
        drawn.own[name] = rows
    return drawn


def float_changes(buffers: ClientBuffers, dtype: torch.dtype) -> Tensor:
    """Returns how each client has changed the float buffers, as one row."""
    everyone, parts = slice(0, buffers.clients), []
    for name, before in float_buffers(buffers.start).items():
        rows = buffers.rows(name, everyone)
        change = (rows - _origin(before)).masked_fill(rows == before, 0)
        parts.append(change.reshape(buffers.clients, -1).to(dtype))
    return torch.cat(parts, 1)


def with_changes(buffers: Vectors, changes: Tensor) -> Vectors:
    """Returns the float buffers, after such a row of changes."""
    floats, changed = float_buffers(buffers), {}
    parts = changes.split([before.numel() for before in floats.values()])
    for (name, before), part in zip(floats.items(), parts, strict=True):
        change = part.view(before.shape).to(before.dtype)
        changed[name] = before.where(change == 0, _origin(before) + change)
    return changed


def float_buffers(buffers: Vectors) -> Vectors:
    return {name: buffers[name] for name in sorted(buffers) if buffers[name].is_floating_point()}


def _origin(buffer: Tensor) -> Tensor:
    """Returns what changes are measured from. A mask or a running minimum may be infinite."""
    return buffer.nan_to_num(0, 0, 0)


def _averaged(buffer: torch.Tensor) -> bool:
    return buffer.is_floating_point() or buffer.is_complex()
