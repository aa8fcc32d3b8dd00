"""The conditions under which an algorithm's hooks run, on the coordinator and on workers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from aux_opt import Algorithm
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_common.errors import attributed_errors, user_errors

_HOOKS = ("start", "probe_at", "broadcast", "correct", "upload", "aggregate")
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
    """Seeds the global generators for a hook, and names it in any error.

    Whatever first uses the hook's result belongs inside too, so that a wrong result is the hook's.
    """
    seed_globals(derive(seed, Purpose.HOOKS, _HOOKS.index(hook), round, *clients), device)
    built_in = type(algorithm).__module__.startswith("aux_opt.")
    errors = attributed_errors if built_in else user_errors
    with errors(f"by the algorithm's {hook}, {describe_place(clients, round)}"):
        yield


def describe_place(clients: Sequence[int], round: int) -> str:
    """Returns where and when something happened, for an error's message."""
    when = f"in round {round}" if round else "before round 1"
    if not clients:
        return when
    who = f"client {clients[0]}" if len(clients) == 1 else f"one of clients {sorted(clients)}"
    return f"on {who} {when}"
