"""The conditions under which an algorithm's hooks run, on the coordinator and on workers."""

import logging
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from aux_opt import Algorithm, Channel, Context, Layout, Vectors
from aux_opt.algorithms.context import running
from auxfed_client.data.names import Names, described
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_common.errors import InputError, attributed_errors, user_errors

log = logging.getLogger("auxfed")

_warned: set[tuple[type, str]] = set()
_HOOKS = ("start", "probe_at", "broadcast", "correct", "upload", "aggregate", "send", "take_steps")
"""A hook's place here is part of its seed: add new ones at the end."""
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
    recorded: Vectors = field(default_factory=dict)
    """What they have added to the record, with a value for each client if there are any."""

    @contextmanager
    def running(
        self, hook: str, losses: Callable[[], dict[int, float]] | None = None
    ) -> Iterator[None]:
        """Gives a hook its seeds and context, names it in any error, and warns if it keeps state.

        Whatever first uses its result belongs inside too, so that a wrong result is the hook's.
        """
        algorithm, place = self.algorithm, describe_place(self.clients, self.round, self.names)
        keys = _HOOKS.index(hook), self.visit or self.round, *self.clients[:1]
        seed = derive(self.seed, Purpose.HOOKS, *keys)
        seed_globals(seed, self.device)
        context = Context(self.round, self.layout, derive(seed), losses)
        before, token = _attributes(algorithm), running.set(context)
        try:
            with errors_of(algorithm, f"by the algorithm's {hook}, {place}"):
                yield
                self._keep(context._recorded)
        finally:
            running.reset(token)
        for name, _, _ in _attributes(algorithm) - before if self.round else ():
            if (kind := (type(algorithm), name)) not in _warned:
                _warned.add(kind)
                log.warning(
                    "The algorithm's %s changed self.%s, which no other worker and no resumed run "
                    "will see. Keep it in the coordinator's state or in clients.state.",
                    *(hook, name),
                )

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


def declares_channels(algorithm: Algorithm) -> bool:
    """Returns whether it has `Channel`s. One written for release 0.1 may use the name otherwise."""
    channels = algorithm.channels
    return isinstance(channels, Mapping) and any(isinstance(c, Channel) for c in channels.values())


def errors_of(owner: object, place: str) -> AbstractContextManager[None]:
    """Reports an exception as the user's, unless `owner` is of a built-in class."""
    return attributed_errors(place) if is_built_in(owner) else user_errors(place)


def is_built_in(part: object) -> bool:
    return type(part).__module__.startswith("aux_opt.")


def checked_vector(returned: object, like: Tensor) -> Tensor:
    """Returns what a compressor, an attack or a rule returned, if it has the right shape."""
    if not isinstance(returned, Tensor) or returned.shape != like.shape:
        found = list(returned.shape) if isinstance(returned, Tensor) else type(returned).__name__
        raise ValueError(f"it must return a tensor of shape {list(like.shape)}, not {found}")
    return returned.to(like)


def _attributes(algorithm: Algorithm) -> set[tuple[str, int, int]]:
    """Returns each attribute's name, identity and length, which is enough to see most changes."""
    return {
        (name, id(value), len(value) if isinstance(value, list | dict | set | deque) else 0)
        for name, value in vars(algorithm).items()
    }


def describe_place(clients: Sequence[int], round: int, names: Names) -> str:
    """Returns where and when something happened, for an error's message."""
    when = f"in round {round}" if round else "before round 1"
    if not clients:
        return when
    who = ", ".join(described(client, names) for client in sorted(clients))
    return f"on client {who} {when}" if len(clients) == 1 else f"on one of clients [{who}] {when}"
