"""Choosing clients: what a selector is shown, and the built-in ones."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from aux_opt import Vectors
from auxfed.network.trace import Numbers
from auxfed_client.data.partition import Indices
from auxfed_client.hooks.memory import copied
from auxfed_client.hooks.outside import Outside
from auxfed_client.randomness import seed_globals
from auxfed_common.errors import InputError, UserCodeError, user_errors


@dataclass(frozen=True)
class Candidates:
    """What the function that `cohort.sampling` names is given. It returns some of `clients`.

    Attributes:
        round: The round, from 1.
        size: The most clients that it may return.
        clients: The numbers of those that are online and idle, as a sorted NumPy array.
        examples: How many training examples each of them holds.
        generator: A NumPy generator, seeded from the run's seed and the round.
        state: Tensors that last from one call to the next, and through a crash. It starts empty.
    """

    round: int
    size: int
    clients: Indices
    examples: Indices
    generator: np.random.Generator
    state: Vectors
    _losses: Callable[[Indices], Numbers]
    _speeds: Callable[[Indices], Numbers]

    def losses(self, clients: ArrayLike) -> Numbers:
        """Asks clients for their mean loss at the global model. It is NaN for an absent one.

        Each call is an exchange, and is counted in the costs and on the clock.
        """
        return self._losses(self._among(clients, "asks for the loss of"))

    def speeds(self, clients: ArrayLike) -> Numbers:
        """Returns how many examples each client takes in a second."""
        return self._speeds(self._among(clients, "asks for the speed of"))[:, 0]

    def _among(self, given: ArrayLike, does: str) -> Indices:
        clients = np.asarray(given if hasattr(given, "shape") else [*given])  # type: ignore[misc]
        if clients.ndim != 1 or (len(clients) and clients.dtype.kind not in "iu"):
            raise InputError(f"cohort.sampling: it {does} {given!r}, and not a list of numbers")
        known, counts = np.unique(clients, return_counts=True)
        wrong = {
            "twice": known[counts > 1],
            "who isn't among the candidates": np.setdiff1d(known, self.clients, True),
        }
        for fault, some in wrong.items():
            if len(some):
                where = f"in round {self.round}"
                raise InputError(f"cohort.sampling: {where} it {does} client {some[0]}, {fault}")
        return clients.astype(np.int64)


Selector = Callable[[Candidates], Sequence[int] | Indices]


def chosen(selector: Selector, candidates: Candidates) -> Indices:
    """Returns the selector's choice, checked and sorted."""
    answers: list[Numbers] = []

    def asking(clients: Indices) -> Numbers:
        answers.append(candidates._losses(clients))
        return answers[-1].copy()

    def call(given: Candidates) -> Indices:
        seed_globals(int(given.generator.integers(2**63)))
        with user_errors(f"by cohort.sampling, in round {given.round}"):
            return given._among(selector(given), "returns")

    def repeats() -> bool:
        again = replace(candidates, **first, _losses=lambda _: answers.pop(0))
        with suppress(UserCodeError):
            return np.array_equal(call(again), clients)
        return False

    first: Any = copied({"generator": candidates.generator, "state": candidates.state})
    outside, clients = Outside(selector), call(replace(candidates, _losses=asking))
    if names := outside.read_back(repeats):
        raise InputError(
            f"cohort.sampling: its choice depends on what it left in {', '.join(names)}, which no "
            "resumed run would see. Keep that in candidates.state"
        )
    if len(clients) > candidates.size:
        raise InputError(
            f"cohort.sampling: in round {candidates.round} it returns {len(clients):,} clients, "
            f"and was asked for {candidates.size:,} at most"
        )
    for name, value in candidates.state.items():
        if not (isinstance(name, str) and isinstance(value, Tensor)):
            raise InputError(f"cohort.sampling: its state[{name!r}] must be a tensor, under a name")
    return np.sort(clients)


def by_size(candidates: Candidates, count: int | None = None) -> Indices:
    """Draws clients one after another, each in proportion to its examples among those left.

    That is the order in which clocks ring that tick at those rates (Efraimidis and Spirakis).
    """
    rings = candidates.generator.exponential(size=len(candidates.clients)) / candidates.examples
    count = min(count or candidates.size, len(rings))
    first = np.argpartition(rings, count - 1)[:count]
    return candidates.clients[first[np.argsort(rings[first])]]


def power_of_choice(candidates: Candidates, count: int) -> Indices:
    """Draws `count` clients by size, and keeps those with the highest loss (Cho et al.)."""
    drawn = by_size(candidates, count)
    losses = candidates.losses(drawn)
    order = np.argsort(-losses, kind="stable")[: min(candidates.size, (~np.isnan(losses)).sum())]
    return drawn[order]
