"""What goes to the workers in a round's exchanges, and what comes back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from aux_opt import Vectors
from auxfed_client.model.buffers import MergedBuffers
from auxfed_client.randomness import Purpose, derive
from auxfed_common.errors import InputError

Visit = tuple[int, int]
"""A client, and which of its visits it is. Without asynchrony, that is the round."""
ClientRows = dict[str, dict[Visit, Tensor]]
"""For each channel, each visit's row."""


class Version(NamedTuple):
    """What the clients that start in one round are sent."""

    x: Tensor
    buffers: Vectors
    message: Vectors
    lr: float


@dataclass(frozen=True)
class Broadcast:
    """What every client of a round is sent."""

    round: int
    x: Tensor
    buffers: Vectors
    points: Vectors
    """Where to probe."""
    message: Vectors = field(default_factory=dict)
    lr: float = 0.0
    measure: bool = False
    """Whether the sizes of the clients' moves and corrections are wanted."""
    clip: float | None = None
    """The updates' clip, if it adapts."""
    attackers: int = 0
    """How many take part in this exchange."""
    honest: Vectors | None = None
    """Sent to the attackers alone: on each channel, the honest rows that they may read."""
    first_personal: Tensor | None = None
    """The personal part of a model, as it is before a client's first visit."""
    earlier: dict[int, Version] = field(default_factory=dict)
    """What the clients that arrive late started from, by their staleness."""
    gauges: list[int] = field(default_factory=list)
    """Who takes secants for `local.lr: auto`, beside their probe."""
    behind: Tensor | None = None
    """For those: x less the last Δ. Until there is one, they search for a step."""
    changed_attributes: frozenset[str] = frozenset()
    """What the coordinator's hooks have changed on the algorithm, which no client may read."""

    @property
    def attacking(self) -> bool:
        return self.honest is not None

    def version(self, staleness: int = 0) -> Version:
        now = Version(self.x, self.buffers, self.message, self.lr)
        return self.earlier[staleness] if staleness else now

    def without(self, first: Vectors) -> "Broadcast":
        """Leaves out the buffers that have their `first` values, which every worker holds."""
        return self._with_buffers(
            lambda now: {n: b for n, b in now.items() if not (b is first[n] or b.equal(first[n]))}
        )

    def completed(self, first: Vectors) -> "Broadcast":
        """Puts back the buffers that `without` left out."""
        return self._with_buffers(lambda sent: first | sent)

    def _with_buffers(self, change: Callable[[Vectors], Vectors]) -> "Broadcast":
        earlier = {n: v._replace(buffers=change(v.buffers)) for n, v in self.earlier.items()}
        return replace(self, buffers=change(self.buffers), earlier=earlier)


@dataclass(frozen=True)
class Chunk:
    """Clients that are advanced together, the largest first."""

    ids: list[int]
    keys: list[int]
    """Under which their states are stored."""
    weights: list[float]
    """p_i. This and the rest are as in `aux_opt.Clients`."""
    shares: list[float] = field(default_factory=list)
    last_seen: list[int] = field(default_factory=list)
    personal: list[Tensor | None] = field(default_factory=list)
    """For a probe: the personal part of each one's model, if it has trained."""
    numbers: list[int] = field(default_factory=list)
    """Which of its visits each is on, if that isn't the round."""
    staleness: list[int] = field(default_factory=list)
    gauging: bool = False
    """Whether they are to take secants, and not to probe."""

    def visits(self, round: int) -> list[Visit]:
        return [*zip(self.ids, self.numbers or [round] * len(self.ids), strict=True)]


@dataclass(frozen=True)
class Sums:
    """Vectors that add up by name."""

    vectors: Vectors = field(default_factory=dict)

    def __add__(self, other: "Sums") -> "Sums":
        joined = self.vectors | other.vectors
        for name in self.vectors.keys() & other.vectors.keys():
            first, second = self.vectors[name], other.vectors[name]
            if first.shape != second.shape:
                raise InputError(
                    f"algorithm: its uploads of {name!r} have the shapes {list(first.shape)} and "
                    f"{list(second.shape)}, and can't be added. Sum over the clients in upload, or "
                    "list the name in collected"
                )
            joined[name] = first + second
        return Sums(joined)

    def on_host(self) -> "Sums":
        return Sums(to_host(self.vectors))

    def copied(self) -> Vectors:
        return {name: value.clone() for name, value in self.vectors.items()}


@dataclass(frozen=True)
class Sent:
    """What some clients put on the channels of one exchange."""

    sums: Sums = field(default_factory=Sums)
    rows: ClientRows = field(default_factory=dict)
    """For the channels that have a rule or are collected, in place of their sums."""
    seen: ClientRows = field(default_factory=dict)
    """What an omniscient attack reads."""
    rows_within: int = 0
    """How many updates, or examples' gradients, were within their clip."""
    rows_checked: int = 0
    secants: Sums = field(default_factory=Sums)

    def __add__(self, other: "Sent") -> "Sent":
        return Sent(
            self.sums + other.sums,
            _joined(self.rows, other.rows),
            _joined(self.seen, other.seen),
            self.rows_within + other.rows_within,
            self.rows_checked + other.rows_checked,
            self.secants + other.secants,
        )


@dataclass(frozen=True)
class Update:
    """What some clients send back after their steps."""

    sent: Sent = field(default_factory=Sent)
    buffers: MergedBuffers = field(default_factory=MergedBuffers)
    loss: float = 0.0
    """Σ p_i·(client i's mean loss over its steps)."""
    loss_weight: float = 0.0
    """Σ p_i, over the clients in that sum."""
    squared_moves: float = 0.0
    """Σ‖y_i − x‖², if it was to be measured."""
    squared_offsets: float = 0.0
    losses: tuple[tuple[Visit, float], ...] = ()
    """Each visit, with its mean loss."""
    recorded: Sums = field(default_factory=Sums)
    """Σ p_i·value and Σ p_i, for each number that a hook has added to the record."""
    changed_attributes: tuple[str, ...] = ()
    """What the client hooks have changed on the algorithm, which the coordinator may not read."""

    def __add__(self, other: "Update") -> "Update":
        return Update(*map(add, vars(self).values(), vars(other).values()))


def to_host(vectors: Vectors) -> Vectors:
    return {name: value.cpu() for name, value in vectors.items()}


def stacked(rows: dict[Visit, Tensor]) -> Tensor:
    """Returns the clients' rows as one tensor, in the order of their ids."""
    return torch.stack([rows[visit] for visit in sorted(rows)])


def clients_of(visits: Iterable[Visit]) -> list[int]:
    return [client for client, _ in visits]


def visit_seeds(
    seed: int, purpose: Purpose, visits: Iterable[Visit], *keys: int | str
) -> list[int]:
    """Returns a seed for each visit, which no other visit has."""
    return [derive(seed, purpose, number, *keys, client) for client, number in visits]


def _joined(first: ClientRows, second: ClientRows) -> ClientRows:
    return {name: first.get(name, {}) | second.get(name, {}) for name in first | second}
