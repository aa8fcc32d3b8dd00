"""Attacks on a channel, and the robust rules that take the place of its mean."""

from dataclasses import dataclass

import torch
from torch import Tensor

from aux_opt import Attack, Rows
from aux_opt.pipeline.rules import Defence
from aux_opt.rows import DenseRows
from auxfed_client.aggregators.base import Collected, Receiver, Senders, Sent, Stage, TooFewAnswers
from auxfed_client.hooks.memory import Attributes, checked_call
from auxfed_client.hooks.running import checked_vector, describe_place, errors_of
from auxfed_client.randomness import (
    Purpose,
    derive,
    preserved_globals,
    seed_globals,
    torch_generator,
)

SEEN = "/seen/"
"""Marks the honest rows that an omniscient attack reads."""


@dataclass(frozen=True)
class Attacked(Stage):
    """Lets each attacker send what it likes in place of its row."""

    attack: Attack
    attributes: Attributes

    def encode(self, rows: Rows, senders: Senders) -> Sent:
        count, honest = senders.attackers
        if honest is None:
            return self.inner.encode(rows, senders)
        own, attack, corrupted = rows.dense().clone(), self.attack, []
        seen = honest.get(senders.channel, own[:0]).to(own.device, copy=True)
        if attack.omniscient and not len(seen):
            return self.inner.encode(DenseRows(own), senders)
        for (client, number), row in zip(senders.visits, own, strict=True):
            keys = number, senders.channel, client
            seed_globals(derive(senders.seed, Purpose.ATTACK, *keys), own.device)
            place = describe_place([client], senders.round, senders.names)
            with errors_of(attack, f"the attack's corrupt, {place}"):
                lie = checked_call(attack, self.attributes, attack.corrupt, row, seen, count)
                corrupted.append(checked_vector(lie, row))
        return self.inner.encode(DenseRows(torch.stack(corrupted)), senders)


class Watched(Attacked):
    """An attack that first reads the honest clients' rows."""

    linear, needs_rows = False, True

    def encode(self, rows: Rows, senders: Senders) -> Sent:
        if senders.attackers.honest is not None or not senders.attackers.count:
            return super().encode(rows, senders)
        rows = DenseRows(rows.dense())
        seen = Sent(rows={SEEN + senders.channel: senders.by_visit(rows)})
        return self.inner.encode(rows, senders) + seen


@dataclass(frozen=True)
class Robust(Collected):
    """A rule over all the rows. One that `remembers` is given its last result."""

    defence: Defence
    attributes: Attributes
    remembers: bool

    def decode(self, sent: Sent, receiver: Receiver) -> Tensor:
        rows, rule, key = sent.stacked(receiver.channel), self.defence.rule, receiver.channel
        previous = receiver.kept.get(f"previous/{key}", torch.zeros_like(rows[0])).clone()
        seed = derive(receiver.seed, Purpose.RULE, receiver.round)
        found = None
        with preserved_globals(), errors_of(rule, f"the rule's combine, in round {receiver.round}"):
            seed_globals(derive(seed, key))
            if len(rows) >= (defence := self.defence).least_rows(defence.f):
                arguments = rows, previous, torch_generator(seed)
                found = checked_call(rule, self.attributes, defence.combine, *arguments)
        if found is None:
            raise TooFewAnswers
        found = found.to(previous, copy=True)
        if self.remembers:
            receiver.kept[f"previous/{key}"] = found.clone()
        return found
