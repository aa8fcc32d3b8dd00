"""Puts what a task returned on its channels, and measures the bytes."""

import math
from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from aux_opt import HookError, Rows
from aux_opt.interface.checks import shaped, tensors
from aux_opt.rows import DenseRows, Scaled
from auxfed_client.aggregators.base import Senders, Sent
from auxfed_client.aggregators.pipeline import BUFFERS, Route
from auxfed_client.exchange.groups import Group
from auxfed_client.exchange.messages import Cost
from auxfed_client.workers.states import residual_name

Keyed = dict[Hashable, tuple[list[int], Rows]]
"""For each key, the places of the clients that send it, and their rows."""


def check_declared(values: Mapping[str, Any], routes: Mapping[str, Route]) -> None:
    for name in values.keys() - routes.keys():
        raise HookError(
            f"it gives {name!r}, and the channels are {sorted(routes)}. Declare what it gives in "
            "the algorithm's `channels`"
        )


def keyed_values(name: str, values: object, route: Route) -> dict[Any, Tensor]:
    """Returns one client's values on a channel with keys, if they are as it declares."""
    found, keys = tensors(f"a client's values on {name!r}", values), route.keys or {}
    for key, value in found.items():
        if key not in keys:
            raise HookError(f"it gives the key {key!r}, which the channel {name!r} doesn't declare")
        shaped(f"its {name!r} under the key {key!r} must be", value, keys[key])
    return {route.declared[key]: value.detach() for key, value in found.items()}


def checked_rows(group: Group, name: str, route: Route, value: object) -> Rows | Keyed:
    """Returns a channel's values as rows that share no memory with a hook's, or raises."""
    clients, like = len(group.ids), group.p
    if route.keys:
        if not isinstance(value, list | tuple) or len(value) != clients:
            raise HookError(
                f"{name!r} has keys, so it takes a list with a dictionary for each client"
            )
        each, keyed = [keyed_values(name, own, route) for own in value], Keyed()
        for key in dict.fromkeys(key for own in each for key in own):
            places = [place for place, own in enumerate(each) if key in own]
            rows = torch.stack([each[place][key].to(like).flatten() for place in places])
            keyed[key] = places, DenseRows(rows)
        return keyed
    if isinstance(value, Rows):
        if route.shape == (group.worker.problem.size,):
            return _checked_factors(value, like)
        value = _checked_factors(value, like).dense()  # to see its width
    what = f"its {name!r} must have a row for each client, and so be"
    value = shaped(what, value, [clients, *route.shape]).detach()
    return DenseRows(value.to(like, copy=True).reshape(clients, route.size))


def _checked_factors(rows: Rows, like: Tensor) -> Rows:
    """Returns rows that a hook may have scaled, with their factors in the run's type."""
    if not isinstance(rows, Scaled):
        return rows
    if not isinstance(factors := rows.factors, Real):
        factors = shaped("`scaled` takes a number, or", factors, like.shape, [1]).detach().to(like)
    return Scaled(_checked_factors(rows.rows, like), factors)


class Sending:
    """One group's end of the channels."""

    def __init__(self, group: Group) -> None:
        self._group, self.sent = group, Sent()
        self.delivered: dict[str, Rows] = {}

    def send(self, name: str, route: Route, rows: Rows | Keyed, residual: str = "") -> None:
        """Encodes a channel's rows. `residual` names what its clients keep for it."""
        if isinstance(rows, Rows):
            everyone = [*range(len(self._group.ids))]
            self.delivered[name] = self._encode(name, route, rows, route.size, everyone, residual)
            return
        assert route.keys
        for key, (places, own) in rows.items():
            self._encode(f"{name}/{key}", route, own, math.prod(route.keys[key]), places, "")
            self.sent.sums[f"{name}/{key}/weight"] = self._group.p[places].sum()

    def _encode(
        self, name: str, route: Route, rows: Rows, size: int, places: list[int], residual: str
    ) -> Rows:
        group, request, kept = self._group, self._group.request, residual or residual_name(name)
        chosen: Any = slice(None) if len(places) == len(group.ids) else places
        late = group.discounts if route.kind == "update" else None
        senders = Senders(
            channel=name,
            seed=request.seed,
            round=request.round,
            visits=[group.visits[place] for place in places],
            names=group.worker.problem.data.names,
            weights=group.p if len(places) == len(group.ids) else group.p[places],
            shares=[group.seats[place].share for place in places],
            discounts=None if late is None else late[chosen],
            clip=request.clip,
            attackers=request.attackers,
            residual=lambda place, first: group.states.single(places[place], kept, first),
        )
        encoded = route.aggregator.encode(rows, senders)
        self.sent.sums.update(encoded.sums)  # each name is this channel's alone
        self.sent.rows.update(encoded.rows)
        if name != BUFFERS:  # they are billed as the tensors that they are
            sent, saved = route.aggregator.bytes(size, group.p.dtype)
            group.costs[chosen, Cost.bytes_up] += sent
            group.costs[chosen, Cost.saved_up] += saved
        assert senders.delivered is not None
        return senders.delivered
