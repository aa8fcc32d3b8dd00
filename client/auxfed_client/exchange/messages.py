"""What goes to the workers in an exchange, and what comes back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from aux_opt import Vectors
from auxfed_client.aggregators.base import Attackers, Sent, Visit, added
from auxfed_client.aggregators.pipeline import Route
from auxfed_client.engines.passes import Passes
from auxfed_client.model.buffers import MergedBuffers
from auxfed_client.randomness import Purpose, derive
from auxfed_common.errors import InputError


class Message(NamedTuple):
    """All that one client is sent."""

    x: Tensor | None
    buffers: Vectors
    """Those that no longer have their first values, which every worker holds."""
    values: Vectors
    """What its hooks get as `message`."""
    lr: float
    points: Vectors | None = None
    """Where to probe, if not at x alone."""

    def tensors(self) -> list[Tensor]:
        x = [] if self.x is None else [self.x]
        return [*x, *self.buffers.values(), *(self.points or {}).values(), *self.values.values()]


@dataclass(frozen=True)
class Task:
    """What clients are to do."""

    function: str | Callable[..., Mapping[str, Any]]
    """The name of one of the algorithm's methods, or a like function of auxfed's."""
    routes: Mapping[str, Route] | None = field(default=None, compare=False)
    """The channels that such a function sends on."""

    @property
    def probes(self) -> bool:
        """Whether it is the probe, whose clients are those who hold f."""
        return self.function == "gradient"


@dataclass(frozen=True)
class Request:
    """What all the clients of one exchange have in common."""

    task: Task
    round: int
    seed: int
    """The run's, or one that follows from it if the round has asked for this task before."""
    messages: dict[int, Message]
    """The distinct ones, by number. Number 0 has the round's buffers."""
    first_personal: Tensor | None = None
    """The personal part of a model, as it is before a client's first visit."""
    clip: float | None = None
    """The updates' clip, if it adapts."""
    measure: bool = False
    """Whether the sizes of the clients' moves and corrections are wanted."""
    attackers: Attackers = field(default_factory=Attackers)
    changed_attributes: frozenset[str] = frozenset()
    """What the coordinator's hooks have changed on the algorithm, which no client may read."""
    global_x: Tensor | None = None
    """The global weights, if a message has them. They never change, so a GPU keeps its copy."""
    steps: range | None = None
    """Which of the round's local steps the task takes, if the algorithm splits them."""

    @property
    def attacking(self) -> bool:
        return self.attackers.honest is not None


class Seat(NamedTuple):
    """One client's place in an exchange."""

    client: int
    number: int
    """Which of its visits it is."""
    message: int = 0
    weight: float = 0.0
    """p_i. This and the next three are as in `aux_opt.Clients`."""
    share: float = 0.0
    last_seen: int = 0
    staleness: int = 0


@dataclass(frozen=True)
class Chunk:
    """Clients that are advanced together, the largest first."""

    seats: list[Seat]
    resident: bool = field(default=False, kw_only=True)
    """Whether their new states stay on the worker's device."""

    @property
    def ids(self) -> list[int]:
        return [seat.client for seat in self.seats]


class Cost(IntEnum):
    """The columns of a table with a row for each client. Most are keys of a round's record."""

    bytes_down = 0
    saved_down = 1
    """How many more bytes it would have received without compression."""
    bytes_up = 2
    saved_up = 3
    f_calls = 4
    f_examples = 5
    h_calls = 6
    h_examples = 7
    loss_examples = 8
    """Examples that took a forward pass alone."""


Costs = NDArray[np.float64]


class Training(NamedTuple):
    """How one client's local steps went."""

    visit: Visit
    weight: float
    steps: float
    loss: float
    squared_move: float
    """‖y_i − x‖², if it was to be measured."""
    squared_offset: float


@dataclass(frozen=True)
class Answers:
    """What some clients send back."""

    visits: list[Visit] = field(default_factory=list)
    costs: Costs = field(default_factory=lambda: np.zeros((0, len(Cost))))
    """What each of the visits has measured."""
    channels: tuple[str, ...] = ()
    sent: Sent = field(default_factory=Sent)
    training: list[Training] = field(default_factory=list)
    buffers: MergedBuffers = field(default_factory=MergedBuffers)
    own_buffers: dict[Visit, Vectors] = field(default_factory=dict)
    """Each visit's changed buffers, if they are collected."""
    recorded: Vectors = field(default_factory=dict)
    """Σ p_i·value and Σ p_i, for each number that a hook has added to the record."""
    changed_attributes: frozenset[str] = frozenset()
    """What the client hooks have changed on the algorithm, which the coordinator may not read."""
    passes: Passes = field(default_factory=Passes)

    def __add__(self, other: "Answers") -> "Answers":
        if not (self.visits and other.visits):
            return self if self.visits else other
        if self.channels != other.channels:
            raise InputError(
                f"algorithm: some clients send {list(self.channels)}, and others "
                f"{list(other.channels)}. For values that only some have, give the Channel keys"
            )
        return Answers(
            visits=self.visits + other.visits,
            costs=np.concatenate([self.costs, other.costs]),
            channels=self.channels,
            sent=self.sent + other.sent,
            training=self.training + other.training,
            buffers=self.buffers + other.buffers,
            own_buffers=self.own_buffers | other.own_buffers,
            recorded=added(self.recorded, other.recorded),
            changed_attributes=self.changed_attributes | other.changed_attributes,
            passes=self.passes + other.passes,
        )

    def on_host(self) -> "Answers":
        """Returns them without a tensor on a GPU. Until then, a worker adds them up there."""
        buffers = MergedBuffers(*map(to_host, vars(self.buffers).values()))
        sent = Sent(to_host(self.sent.sums), self.sent.rows)
        return replace(self, sent=sent, buffers=buffers, recorded=to_host(self.recorded))

    def with_sums(self, sums: Vectors) -> "Answers":
        return replace(self, sent=Sent(sums, self.sent.rows))


def to_host(vectors: Vectors) -> Vectors:
    return {name: value.cpu() for name, value in vectors.items()}


def visit_seeds(
    seed: int, purpose: Purpose, visits: Iterable[Visit], *keys: int | str
) -> list[int]:
    """Returns a seed for each visit, which no other visit has."""
    return [derive(seed, purpose, number, *keys, client) for client, number in visits]
