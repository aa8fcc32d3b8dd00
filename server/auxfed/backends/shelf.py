"""What stays on a worker's device between calls: its clients' states, and its term of each sum."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import Tensor

from aux_opt import Vectors
from auxfed.backends.base import LARGE_BYTES
from auxfed.backends.collective import Collective, Held
from auxfed_client.exchange.messages import Answers


class Key(NamedTuple):
    """Names one tensor of a client's state, as one exchange left it."""

    exchange: int
    client: int
    name: str
    nbytes: int


class Shelf:
    """A task may read the states, and never changes one. So an exchange can still run again."""

    def __init__(self) -> None:
        self.states: dict[Key, Tensor] = {}
        self._terms: Vectors = {}

    def put(self, exchange: int, client: int, tensors: Mapping[str, Tensor]) -> dict[str, Key]:
        keys = {name: Key(exchange, client, name, t.nbytes) for name, t in tensors.items()}
        self.states |= {key: tensors[name] for name, key in keys.items()}
        return keys

    def keep(self, keys: Collection[Key]) -> None:
        """Drops all else."""
        self.states, self._terms = {key: self.states[key] for key in keys}, {}

    def hold(self, answers: Answers, rank: int) -> Answers:
        """Returns the answers on the host, with a `Held` in place of each large sum."""
        sums = answers.sent.sums
        self._terms = {name: term for name, term in sums.items() if term.nbytes >= LARGE_BYTES}
        held = {name: Held(term.shape, term.dtype, rank) for name, term in self._terms.items()}
        small = answers.with_sums({n: term for n, term in sums.items() if n not in held}).on_host()
        return small.with_sums(small.sent.sums | held)  # type: ignore[arg-type]

    def reduce(self, totals: Mapping[str, Held], group: Collective) -> Vectors:
        """Returns this worker's slice of each sum, on the host."""
        terms, self._terms = self._terms, {}
        return {n: group.slice_of(total, terms.pop(n, None)).cpu() for n, total in totals.items()}
