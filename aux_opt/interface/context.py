"""What a hook can ask about the run, besides its arguments."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor, nn

from aux_opt.interface.clients import Examples
from aux_opt.layout import Layout


class Context(Protocol):
    """A hook's `self.context`. The fields after `generator` exist on the coordinator alone.

    On a graph or in a hierarchy, the hooks of all nodes get the same seed, so combine it with
    `node` for draws that should differ. A number that they record is averaged over the nodes, and
    they have no `losses`, `public` or `validation`.

    Attributes:
        round: The round, from 1. It is 0 in `start`.
        layout: The model's `Layout`.
    """

    round: int
    layout: Layout

    @property
    def seed(self) -> int:
        """A seed that follows from the run's, the hook, the round and a client hook's client."""

    @property
    def generator(self) -> torch.Generator:
        """A generator on the CPU, with that seed."""

    @property
    def model(self) -> nn.Module:
        """The model, for a look at its layers. Its weights aren't the round's."""

    @property
    def population(self) -> int:
        """How many clients there are. Their numbers start at 0."""

    @property
    def node(self) -> int:
        """On a graph or in a hierarchy, the number of the client or the group that it runs for."""

    @property
    def lr(self) -> float:
        """The round's η."""

    @property
    def steps(self) -> float:
        """Σ p_i·K_i, in the latest exchange with local steps."""

    @property
    def losses(self) -> dict[int, float]:
        """Each client's mean loss over its steps in that exchange, in the order of the ids."""

    @property
    def public(self) -> Examples:
        """The examples that the coordinator holds, which `Algorithm.public_fraction` sets aside.

        Their number is rounded up. Privacy refuses to take them from natural clients.
        """

    @property
    def validation(self) -> Examples | None:
        """The validation examples, if the run has any and isn't private."""

    def record(self, name: str, value: Tensor | float) -> None:
        """Adds a number to the round's record.

        A client hook gives one for each client or one for all, and the record has their mean,
        weighted by p_i.
        """

    def hook(self, name: str) -> AbstractContextManager[None]:
        """Marks a call of another hook, which gets its own seeds and is named in any error."""


running: ContextVar[Context] = ContextVar("context")


class CurrentContext:
    """An attribute that gives the running hook's `Context`. A subclass may assign another."""

    def __get__(self, algorithm: object, kind: type | None = None) -> Context:
        if (context := running.get(None)) is None:
            raise AttributeError("self.context exists only while a hook runs")
        return context
