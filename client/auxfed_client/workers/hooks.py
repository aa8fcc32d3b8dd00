"""The conditions under which an algorithm's hooks run, on the coordinator and on workers."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from aux_opt import Algorithm, Context, Layout, Vectors
from aux_opt.algorithms.context import running
from auxfed_client.data.names import Names, described
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_client.workers.hook_draws import DrawWatch
from auxfed_common.errors import InputError, attributed_errors, user_errors

_HOOKS = ("start", "probe_at", "broadcast", "correct", "upload", "aggregate", "send", "take_steps")
"""A hook's place here is part of its seed: add new ones at the end."""
CLIENT_HOOKS = ("correct", "take_steps", "send", "upload")
_OUR_RECORDS = re.compile(
    r"round|clients|exchanges|skipped|epsilon|noise_multiplier|clip|clipped_fraction|drift|bytes"
    r"|momentum_norm|grad_norm|attack_success|local_loss|bytes_(up|down|saved)|[fh]_(calls|examples)"
    r"|lr|dissimilarity|smoothness|undone|unmeasured|(most_)?staleness|unused|online|loss_(queries|examples)"
    r"|((probe|steps|evaluation|simulated)_)?seconds|(train|test|validation|personal)_.*"
)


@dataclass
class Hooks:
    """Runs one round's hooks, for the coordinator or for a group of clients."""

    algorithm: Algorithm
    layout: Layout
    seed: int
    round: int
    clients: Sequence[int] = ()
    device: torch.device | None = None
    visit: int = 0
    """Which of the first client's visits it is."""
    names: Names = None
    draws: DrawWatch | None = None
    """Given if their random draws are to be noted."""
    recorded: Vectors = field(default_factory=dict)
    """What they have added to the record, with a value for each client if there are any."""

    @contextmanager
    def running(
        self, hook: str, losses: Callable[[], dict[int, float]] | None = None
    ) -> Iterator[None]:
        """Gives a hook its seeds and its context, and names it in any error.

        Whatever first uses its result belongs inside too, so that a wrong result is the hook's.
        """
        algorithm, place = self.algorithm, describe_place(self.clients, self.round, self.names)
        keys = _HOOKS.index(hook), self.visit or self.round, *self.clients[:1]
        seed = derive(self.seed, Purpose.HOOKS, *keys)
        seed_globals(seed, self.device)
        context = Context(self.round, self.layout, derive(seed), losses)
        token, draws = running.set(context), self.draws if overrides(algorithm, hook) else None
        try:
            with (
                errors_of(algorithm, f"by the algorithm's {hook}, {place}"),
                draws.watching() if draws else nullcontext(),
            ):
                yield
                self._keep(context._recorded)
        finally:
            running.reset(token)
        if draws and context._seed_used:
            draws.drew = True

    def _keep(self, recorded: Vectors) -> None:
        for name, value in recorded.items():
            if not str(name).isidentifier() or _OUR_RECORDS.fullmatch(name):
                raise InputError(
                    f"algorithm: it records {name!r}, which must be an identifier that auxfed's "
                    "own records don't use"
                )
            if value.numel() not in (1, len(self.clients) or 1):
                wanted = "one number, or one for each client" if self.clients else "one number"
                raise ValueError(f"context.record takes {wanted}, not shape {list(value.shape)}")
            self.recorded[name] = value.reshape(-1).cpu().expand(len(self.clients) or 1)


def overrides(algorithm: Algorithm, hook: str) -> bool:
    """Returns whether the algorithm has a hook of its own."""
    return getattr(getattr(algorithm, hook), "__func__", None) is not getattr(Algorithm, hook)


def has_users_client_hooks(algorithm: Algorithm) -> bool:
    """Returns whether any hook that runs on the clients may be the user's code."""
    return not is_built_in(algorithm) and any(overrides(algorithm, h) for h in CLIENT_HOOKS)


def collected_names(algorithm: Algorithm) -> frozenset[str]:
    names = algorithm.collected
    return frozenset([names] if isinstance(names, str) else names)


def errors_of(owner: object, place: str) -> AbstractContextManager[None]:
    """Reports an exception as the user's, unless `owner` is of a built-in class."""
    return attributed_errors(place) if is_built_in(owner) else user_errors(place)


def is_built_in(part: object) -> bool:
    return type(part).__module__.startswith("aux_opt.")


def shaped(what: str, returned: object, *shapes: Sequence[int]) -> Tensor:
    """Returns a hook's result if it has one of these shapes. Broadcasting would hide another."""
    if not isinstance(returned, Tensor) or [*returned.shape] not in map(list, shapes):
        found = list(returned.shape) if isinstance(returned, Tensor) else type(returned).__name__
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{what} a tensor of shape {wanted}, not {found}")
    return returned


def checked_vector(returned: object, like: Tensor) -> Tensor:
    """Returns what a compressor, an attack or a rule returned, if it has the right shape."""
    return shaped("it must return", returned, like.shape).to(like)


def named(what: str, returned: object) -> dict[Any, Any]:
    """Returns a hook's result, if it is a dictionary."""
    if not isinstance(returned, Mapping):
        raise TypeError(f"{what} must be a dictionary, not a {type(returned).__name__}")
    return returned if isinstance(returned, dict) else dict(returned)


def named_tensors(what: str, returned: object) -> Vectors:
    """Returns what a hook is to have sent, if that is a dictionary of tensors."""
    vectors = named(what, returned)
    for name, value in vectors.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"only tensors can be sent, and {name!r} is a {type(value).__name__}")
    return vectors


def describe_place(clients: Sequence[int], round: int, names: Names) -> str:
    """Returns where and when something happened, for an error's message."""
    when = f"in round {round}" if round else "before round 1"
    if not clients:
        return when
    who = ", ".join(described(client, names) for client in sorted(clients))
    return f"on client {who} {when}" if len(clients) == 1 else f"on one of clients [{who}] {when}"
