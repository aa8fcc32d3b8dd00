"""What a hook can ask about the run, besides its arguments."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from aux_opt.layout import Layout


@dataclass
class Context:
    """A hook's `self.context`, on the coordinator and on the clients.

    Attributes:
        round: The round, from 1. It is 0 in `start`.
        layout: The model's `Layout`.
    """

    round: int
    layout: Layout
    _seed: int
    _losses: Callable[[], dict[int, float]] | None = None
    _recorded: dict[str, Tensor] = field(default_factory=dict)
    _seed_used: bool = False

    @property
    def seed(self) -> int:
        """A seed that follows from the run's, the hook, the round and a client hook's client."""
        self._seed_used = True
        return self._seed

    @cached_property
    def generator(self) -> torch.Generator:
        """A generator on the CPU, with that seed."""
        return torch.Generator().manual_seed(self.seed)

    @property
    def losses(self) -> dict[int, float]:
        """In `aggregate`: each client's mean loss over this round's steps, in the order of ids."""
        if self._losses is None:
            raise RuntimeError("only aggregate has context.losses. On the clients, use steps.loss")
        return self._losses()

    def record(self, name: str, value: Tensor | float) -> None:
        """Adds a number to the round's record.

        A client hook gives one for each client or one for all, and the record has their mean,
        weighted by p_i.
        """
        self._recorded[name] = torch.as_tensor(value, dtype=torch.float64).detach().clone()


running: ContextVar[Context] = ContextVar("context")


class CurrentContext:
    """An attribute that gives the running hook's `Context`. A subclass may assign another."""

    def __get__(self, algorithm: object, kind: type | None = None) -> Context:
        if (context := running.get(None)) is None:
            raise AttributeError("self.context exists only while a hook runs")
        return context
