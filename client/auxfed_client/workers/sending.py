"""The clients' end of a channel: attack, clip, compress, clip again, and then sum or keep."""

from dataclasses import dataclass

import torch
from torch import Tensor

from aux_opt import Attack, Rows
from aux_opt.rows import DenseRows
from auxfed_client.data.names import Names
from auxfed_client.randomness import Purpose, seed_globals
from auxfed_client.workers.hook_memory import Attributes, checked_call
from auxfed_client.workers.hooks import checked_vector, describe_place, errors_of
from auxfed_client.workers.messages import Broadcast, Sent, Sums, Visit, visit_seeds
from auxfed_client.workers.pipeline import Route


@dataclass(frozen=True)
class Sender:
    """A group of clients in one exchange, each with its p_i."""

    seed: int
    broadcast: Broadcast
    visits: list[Visit]
    weights: Tensor
    names: Names
    discounts: Tensor | None = None
    """By which their updates are scaled on arrival, for being late."""

    def send(self, name: str, route: Route, rows: Rows, residuals: Tensor | None = None) -> Sent:
        """Takes the rows along their route. It updates `residuals`, which has a row for each."""
        broadcast, seen, within = self.broadcast, {}, torch.zeros(0)
        if route.attack and broadcast.attacking:
            rows = self._corrupted(name, route.attack, route.attack_attributes, rows.dense())
        elif route.attack and route.attack.omniscient and broadcast.attackers:
            rows = DenseRows(rows.dense())
            seen = {name: self._by_visit(rows)}
        if clip := route.clip(broadcast.clip):
            rows, within = rows.clipped(clip)
        if compression := route.compression:
            kept = [None] * len(self.visits) if residuals is None else residuals
            each = zip(rows.dense(), kept, self.visits, strict=True)
            sent = [compression(v, e, self.seed, number, name, c) for v, e, (c, number) in each]
            rows = DenseRows(torch.stack(sent))
            rows = rows.clipped(clip)[0] if clip else rows  # compressing can lengthen a row
        if self.discounts is not None and route.kind == "update":
            rows = rows.scaled(self.discounts)
        if route.defence or route.collected:
            return Sent(rows={name: self._by_visit(rows)}, seen=seen)
        counts = (int(within.sum()), len(within)) if route.counted else (0, 0)
        return Sent(Sums({name: rows.weighted_sum(self.weights)}), {}, seen, *counts)

    def _corrupted(self, name: str, attack: Attack, attributes: Attributes, rows: Tensor) -> Rows:
        broadcast, sent = self.broadcast, []
        honest = (broadcast.honest or {}).get(name, rows[:0]).to(rows.device, copy=True)
        if attack.omniscient and not len(honest):
            return DenseRows(rows)
        seeds = visit_seeds(self.seed, Purpose.ATTACK, self.visits, name)
        for (client, _), seed, own in zip(self.visits, seeds, rows.clone(), strict=True):
            seed_globals(seed, rows.device)
            place = describe_place([client], broadcast.round, self.names)
            with errors_of(attack, f"by the attack, {place}"):
                row = checked_call(
                    attack, attributes, attack.corrupt, own, honest, broadcast.attackers
                )
                sent.append(checked_vector(row, own))
        return DenseRows(torch.stack(sent))

    def _by_visit(self, rows: Rows) -> dict[Visit, Tensor]:
        return dict(zip(self.visits, rows.dense().cpu(), strict=True))
