"""The sums that a hierarchy's edge servers receive."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from aux_opt import Rows, Vectors
from auxfed_client.aggregators.base import Aggregator, Receiver, Senders, Sent, TooFewAnswers
from auxfed_client.data.partition import Indices


@dataclass(frozen=True, eq=False)
class ByGroup(Aggregator):
    """A mean for each group, by p_i if it is `weighted`. `groups` has each client's."""

    groups: Indices
    weighted: bool = True

    linear = False

    def encode(self, rows: Rows, senders: Senders) -> Sent:
        groups = self.groups[[client for client, _ in senders.visits]]
        weights = senders.weights if self.weighted else torch.ones_like(senders.weights)
        senders.delivered, dense, sums = rows, rows.dense(), Vectors()
        for group in np.unique(groups).tolist():  # apart, since one group's NaN isn't another's
            name, own = _name(senders.channel, group), np.flatnonzero(groups == group).tolist()
            sums |= {name: weights[own] @ dense[own], f"{name}/divisor": weights[own].sum()}
        return Sent(sums)

    def decode(self, sent: Sent, receiver: Receiver) -> Tensor:
        return mean_over(sent, receiver.channel, range(self.groups.max() + 1))


def mean_over(sent: Sent, channel: str, groups: Iterable[int]) -> Tensor:
    """Returns a channel's mean over those of these groups' clients that sent."""
    names = [name for group in groups if (name := _name(channel, group)) in sent.sums]
    if not names:
        raise TooFewAnswers
    total, weight = (reduce(add, (sent.sums[n + end] for n in names)) for end in ("", "/divisor"))
    return total / weight


def _name(channel: str, group: int) -> str:
    return f"{channel}/group {group}"
