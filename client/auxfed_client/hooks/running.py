"""The conditions under which an algorithm's hooks run, on the coordinator and on workers."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from aux_opt import Algorithm, HookError, Layout, Vectors
from aux_opt.interface.algorithm import overrides
from aux_opt.interface.checks import shaped
from aux_opt.interface.context import running
from auxfed_client.caching import cached_property
from auxfed_client.data.names import Names, described
from auxfed_client.hooks.draws import DrawWatch, engines_turn
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_common.errors import InputError, attributed_errors, user_errors

_NUMBERS = {"start": 0, "probe_at": 1, "broadcast": 2, "correct": 3}
_NUMBERS |= {"aggregate": 5, "send": 6, "take_steps": 7}
"""These stand for their hooks' names in the seeds, which are part of every result."""
_OUR_RECORDS = re.compile(
    r"round|clients|exchanges|skipped|epsilon|noise_multiplier|clip|clipped_fraction|drift|bytes"
    r"|tokens|momentum_norm|grad_norm|attack_success|local_loss|bytes_(up|down|saved)|[fh]_(calls|examples)"
    r"|bytes_(peer|backhaul)|secure_clipped|weights_noise"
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
    offers: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    """The fields of the context that only the coordinator has."""
    recorded: Vectors = field(default_factory=dict)
    """What they have added to the record, with a value for each client if there are any."""

    @cached_property
    def place(self) -> str:
        return describe_place(self.clients, self.round, self.names)

    @contextmanager
    def running(self, hook: str) -> Iterator[None]:
        """Gives a hook its seeds and its context, and names it in any error.

        Whatever first uses its result belongs inside too, so that a wrong result is the hook's.
        """
        keys = _NUMBERS.get(hook, hook), self.visit or self.round, *self.clients[:1]
        seed = derive(self.seed, Purpose.HOOKS, *keys)
        draws = self.draws if self.draws and overrides(self.algorithm, hook) else None
        context = _Context(self, self.round, self.layout, derive(seed))
        token = running.set(context)
        try:
            with engines_turn():  # the draws of any hook that has called this one are set aside
                seed_globals(seed, self.device)
                with self.errors(hook), draws.watching() if draws else nullcontext():
                    yield
        finally:
            running.reset(token)
        if draws and context.seed_used:
            draws.drew = True

    def errors(self, hook: str) -> AbstractContextManager[None]:
        """Names the hook in any error. One that is left as it is only calls the model."""
        inherited = hasattr(Algorithm, hook) and not overrides(self.algorithm, hook)
        name = f"the algorithm's {hook}, {self.place}"
        return (
            _named(name, attributed_errors(self.place))
            if inherited
            else errors_of(self.algorithm, name)
        )


@dataclass
class _Context:
    """An `aux_opt.Context`."""

    _hooks: Hooks
    round: int
    layout: Layout
    _seed: int
    seed_used: bool = False

    @property
    def seed(self) -> int:
        self.seed_used = True
        return self._seed

    @cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    def __getattr__(self, name: str) -> Any:
        if name in self._hooks.offers:
            return self._hooks.offers[name]()
        if name in ("model", "population", "lr", "steps", "losses", "public", "validation"):
            raise HookError(f"context.{name} exists only on the coordinator, during a round")
        raise AttributeError(f"the context has no {name!r}")

    def hook(self, name: str) -> Any:
        return self._hooks.running(name)

    def record(self, name: str, value: Tensor | float) -> None:
        if not str(name).isidentifier() or _OUR_RECORDS.fullmatch(name):
            raise HookError(
                f"it records {name!r}, which must be an identifier that auxfed's own records "
                "don't use"
            )
        clients = len(self._hooks.clients)
        values = torch.as_tensor(value, dtype=torch.float64).detach().clone()
        if values.numel() not in (1, clients or 1):
            wanted = "one number, or one for each client" if clients else "one number"
            raise HookError(f"context.record takes {wanted}, not shape {list(values.shape)}")
        self._hooks.recorded[name] = values.reshape(-1).cpu().expand(clients or 1)


def errors_of(owner: object, hook: str) -> AbstractContextManager[None]:
    """Names the hook in any error. It is the user's, unless `owner` is of a built-in class."""
    return _named(hook, (attributed_errors if is_built_in(owner) else user_errors)(f"by {hook}"))


@contextmanager
def _named(hook: str, blame: AbstractContextManager[None]) -> Iterator[None]:
    with blame:
        try:
            yield
        except HookError as error:
            raise InputError(f"In {hook}: {error}") from None


def is_built_in(part: object) -> bool:
    """Returns whether its code is ours, and so needs none of the guards against impure hooks."""
    return type(part).__module__.startswith("aux_opt.")


def checked_vector(returned: object, like: Tensor) -> Tensor:
    """Returns what a compressor or an attack returned, if it has the right shape."""
    return shaped("it must return", returned, like.shape).to(like)


def describe_place(clients: Sequence[int], round: int, names: Names) -> str:
    """Returns where and when something happened, for an error's message."""
    when = f"in round {round}" if round else "before round 1"
    if not clients:
        return when
    who = ", ".join(described(client, names) for client in sorted(clients))
    return f"on client {who} {when}" if len(clients) == 1 else f"on one of clients [{who}] {when}"
