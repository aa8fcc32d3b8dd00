"""Aggregators: each encodes rows on the clients, and decodes an estimate on the coordinator.

They nest. A `Stage` changes the rows and hands them to the aggregator inside it, and the innermost
adds them up or keeps them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from aux_opt import Rows, Vectors
from auxfed_client.data.names import Names

Visit = tuple[int, int]
"""A client, and which of its visits it is. Without asynchrony, that is the round."""
ClientRows = dict[str, dict[Visit, Tensor]]
"""For each channel, each visit's row."""
Kind = TypeVar("Kind", bound="Aggregator")


class TooFewAnswers(Exception):
    """The round can't go on with the clients that answered, and so changes nothing."""


@dataclass(frozen=True)
class Sent:
    """What some clients put on the channels of one exchange."""

    sums: Vectors = field(default_factory=dict)
    rows: ClientRows = field(default_factory=dict)

    def __add__(self, other: "Sent") -> "Sent":
        names = self.rows | other.rows
        rows = {name: self.rows.get(name, {}) | other.rows.get(name, {}) for name in names}
        return Sent(added(self.sums, other.sums), rows)

    def stacked(self, name: str) -> Tensor:
        """Returns a channel's rows as one tensor, in the order of the clients' ids."""
        if name not in self.rows:
            raise TooFewAnswers
        return torch.stack([row for _, row in sorted(self.rows[name].items())])


def added(first: Vectors, second: Vectors) -> Vectors:
    """Returns the sum of two dictionaries, name by name."""
    return first | second | {name: first[name] + second[name] for name in first if name in second}


class Attackers(NamedTuple):
    """The dishonest clients of an exchange. They run after the honest ones."""

    count: int = 0  # type: ignore[assignment]
    honest: Vectors | None = None
    """Given to the attackers alone: on each channel, the honest rows that they may read."""


@dataclass
class Senders:
    """Some clients that are sending on one channel."""

    channel: str
    seed: int
    round: int
    visits: list[Visit]
    names: Names
    weights: Tensor
    """p_i."""
    shares: list[float]
    """q_i."""
    discounts: Tensor | None
    """By which their updates are scaled on arrival, for being late."""
    clip: float | None
    """The updates' clip, once it has adapted."""
    attackers: Attackers
    residual: Callable[[int, Tensor], Tensor]
    """From a client's place and a first value, gives what it keeps for this channel."""
    delivered: Rows | None = None
    """The rows as they left the clients."""

    def by_visit(self, rows: Rows) -> dict[Visit, Tensor]:
        return dict(zip(self.visits, rows.dense().cpu(), strict=True))


class Receiver(NamedTuple):
    """The coordinator's end of one channel, in one exchange."""

    channel: str
    seed: int
    round: int
    noise: Callable[[], Tensor]
    """Draws a row of noise for a multiplier of 1."""
    expected: int
    """How many rows there are on average."""
    clip: float | None
    kept: Vectors
    """What lasts from round to round, which it may add to."""


class Aggregator(ABC):
    """One way from the clients' rows to the coordinator's estimate of their mean."""

    linear: ClassVar[bool] = True
    """Whether it needs no more than the rows' norms and a weighted sum, so none need be formed."""
    needs_rows: ClassVar[bool] = False
    """Whether anyone but its sender reads a single row."""
    hides_rows: ClassVar[bool] = False
    """Whether it keeps each row secret from the coordinator."""
    bounds_sensitivity: ClassVar[bool] = False
    """Whether it limits how far one client can move the result, and adds noise to match."""

    @abstractmethod
    def encode(self, rows: Rows, senders: Senders) -> Sent: ...

    @abstractmethod
    def decode(self, sent: Sent, receiver: Receiver) -> Tensor:
        """Returns the estimate, which may not be written to."""

    def bytes(self, size: int, dtype: torch.dtype) -> tuple[int, int]:
        """Returns the bytes that a row of `size` numbers travels in, and those that it saves."""
        return size * dtype.itemsize, 0

    def stages(self) -> Iterator["Aggregator"]:
        """Yields itself, and each aggregator inside it."""
        yield self

    def find(self, kind: type[Kind]) -> Kind | None:
        return next((stage for stage in self.stages() if isinstance(stage, kind)), None)


@dataclass(frozen=True)
class Stage(Aggregator):
    """An aggregator around another. As it stands, it changes nothing."""

    inner: Aggregator

    def encode(self, rows: Rows, senders: Senders) -> Sent:
        return self.inner.encode(rows, senders)

    def decode(self, sent: Sent, receiver: Receiver) -> Tensor:
        return self.inner.decode(sent, receiver)

    def bytes(self, size: int, dtype: torch.dtype) -> tuple[int, int]:
        return self.inner.bytes(size, dtype)

    def stages(self) -> Iterator[Aggregator]:
        yield self
        yield from self.inner.stages()


def arrived(rows: Rows, senders: Senders) -> Rows:
    """Notes the rows as delivered, and returns them with any discount for being late."""
    senders.delivered = rows
    return rows if senders.discounts is None else rows.scaled(senders.discounts)


@dataclass(frozen=True)
class Mean(Aggregator):
    """Σ p_i·row_i. If it is `partial` or not `weighted`, it divides by the senders' weights."""

    weighted: bool = True
    partial: bool = False

    def encode(self, rows: Rows, senders: Senders) -> Sent:
        weights = senders.weights if self.weighted else torch.ones_like(senders.weights)
        sums = {senders.channel: arrived(rows, senders).weighted_sum(weights)}
        if self.partial or not self.weighted:
            sums[f"{senders.channel}/divisor"] = weights.sum()
        return Sent(sums)

    def decode(self, sent: Sent, receiver: Receiver) -> Tensor:
        if receiver.channel not in sent.sums:
            raise TooFewAnswers
        total, divisor = sent.sums[receiver.channel], sent.sums.get(f"{receiver.channel}/divisor")
        return total if divisor is None else total / divisor


class Collected(Aggregator):
    """All the rows, in the order of the clients' ids."""

    linear, needs_rows = False, True

    def encode(self, rows: Rows, senders: Senders) -> Sent:
        return Sent(rows={senders.channel: senders.by_visit(arrived(rows, senders))})

    def decode(self, sent: Sent, receiver: Receiver) -> Tensor:
        return sent.stacked(receiver.channel)
