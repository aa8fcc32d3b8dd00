"""The conditions under which an algorithm's hooks run, on the coordinator and on workers."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from aux_opt import Algorithm, Channel
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_common.errors import attributed_errors, user_errors

log = logging.getLogger("auxfed")

_warned: set[tuple[type, str]] = set()
_HOOKS = ("start", "probe_at", "broadcast", "correct", "upload", "aggregate", "send")
"""A hook's place here is part of its seed: add new ones at the end."""


@contextmanager
def running_hook(
    algorithm: Algorithm,
    hook: str,
    seed: int,
    round: int,
    clients: Sequence[int] = (),
    device: torch.device | None = None,
) -> Iterator[None]:
    """Seeds the global generators for a hook, names it in any error, and warns if it keeps state.

    Whatever first uses the hook's result belongs inside too, so that a wrong result is the hook's.
    """
    seed_globals(derive(seed, Purpose.HOOKS, _HOOKS.index(hook), round, *clients[:1]), device)
    before = _attributes(algorithm)
    with errors_of(algorithm, f"by the algorithm's {hook}, {describe_place(clients, round)}"):
        yield
    for name, _, _ in _attributes(algorithm) - before if round else ():
        if (kind := (type(algorithm), name)) not in _warned:
            _warned.add(kind)
            log.warning(
                "The algorithm's %s changed self.%s, which no other worker and no resumed run will "
                "see. Keep it in the coordinator's state or in clients.state.",
                *(hook, name),
            )


def declares_channels(algorithm: Algorithm) -> bool:
    """Returns whether it has `Channel`s. One written for release 0.1 may use the name otherwise."""
    channels = algorithm.channels
    return isinstance(channels, Mapping) and any(isinstance(c, Channel) for c in channels.values())


def errors_of(owner: object, place: str) -> AbstractContextManager[None]:
    """Reports an exception as the user's, unless `owner` is of a built-in class."""
    built_in = type(owner).__module__.startswith("aux_opt.")
    return attributed_errors(place) if built_in else user_errors(place)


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


def describe_place(clients: Sequence[int], round: int) -> str:
    """Returns where and when something happened, for an error's message."""
    when = f"in round {round}" if round else "before round 1"
    if not clients:
        return when
    who = f"client {clients[0]}" if len(clients) == 1 else f"one of clients {sorted(clients)}"
    return f"on {who} {when}"
