"""What an algorithm is: a few hooks on flat vectors, called in this order every round.

    coordinator   probe_at    where to take gradients, if the algorithm has a `probe`
    coordinator   broadcast   refresh the state from g_f, and say what the clients are sent
    clients       correct     turn ∇h_i into the direction G of the local steps
    clients       upload      say what goes back
    coordinator   aggregate   make the round's Δ, which the outer step applies

P is the number of trainable weights. The client hooks see C clients at once, one per row. Any
hook may run twice or on another machine, so none may keep anything on `self`.

The protocol is provisional: it may gain hooks and fields.
"""

from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

Vectors = dict[str, Tensor]


@dataclass(frozen=True)
class Probe:
    """A first exchange, in which gradients at the slow weights are combined into g_f."""

    batch_size: int | Literal["full"] | None = None
    """None means the batch size of the local steps."""
    helpers: bool = False
    """Whether `correct` needs each client's own g_i, on the batch that went into g_f."""
    with_update: bool = False
    """The steps don't need g_f, so it needs no exchange of its own. It then reaches `aggregate`,
    as received["g_f"], and not `broadcast`."""


@dataclass(frozen=True)
class Costs:
    """What the local steps would cost a real client, for the accounts and the virtual clock."""

    uploads: float = 1
    """Model-sized vectors sent back. At 0 there is no exchange: a server could take the steps."""
    gradients_per_step: int = 1
    free_steps: int = 0
    """How many of the steps need no gradient of h_i."""


@dataclass(frozen=True)
class Correction:
    """G = scale·∇h_i(y; ξ) − anchor·∇h_i(x; ξ) + proximal·(y − x) + offset.

    It is data rather than a function so that engines can fold it into their matrix products.
    """

    offset: Tensor | None = None
    """[P] for all clients, or [C, P]."""
    scale: float = 1.0
    anchor: float = 0.0
    proximal: float = 0.0
    first: Tensor | None = None
    """[P], which takes the place of G in the first step."""

    def apply_(self, gradient: Tensor, at_x: Tensor | None, y: Tensor, x: Tensor) -> Tensor:
        """G for the first len(y) clients, written over their ∇h_i(y; ξ)."""
        if self.scale != 1:
            gradient *= self.scale
        if at_x is not None:
            gradient.sub_(at_x, alpha=self.anchor)
        if self.proximal:
            gradient.add_(y - x, alpha=self.proximal)
        if self.offset is not None:
            gradient += self.offset if self.offset.ndim == 1 else self.offset[: len(y)]
        return gradient


@dataclass(frozen=True)
class Clients:
    """Some of a round's clients."""

    ids: list[int]
    weight: Tensor
    """p_i, [C]: sums to one over the cohort."""
    share: Tensor
    """q_i, [C]: sums to one over the population."""
    last_seen: Tensor
    """[C, 1]: how many rounds ago each client stored its state, or 0 if it never has."""
    state: Vectors
    """[C, P] for each name in `Algorithm.client_state`, zero at first. Update it in place."""
    gradients: Vectors
    """g_i, [C, P], at each point of `Algorithm.probe_at`, if `Probe.helpers` asks for them.
    They may be overwritten."""
    seeds: list[int]
    """One per client and round, for algorithms that draw random numbers."""


class Steps(Protocol):
    """The outcome of the local steps."""

    count: Tensor
    """K_i, [C]."""
    mean_gradient: Tensor | None
    """The mean of the K uncorrected gradients, [C, P], if `needs_mean_gradient`."""

    def delta(self) -> Tensor:
        """y_i − x, [C, P]."""

    def weighted_delta(self, weights: Tensor) -> Tensor:
        """Σ weights_i·(y_i − x), [P]. Often much cheaper than going through `delta`."""


class Algorithm:
    """The base of every algorithm. As it stands, it is FedAvg."""

    probe: Probe | None = None
    client_state: tuple[str, ...] = ()
    """Names of the vectors that each client keeps between rounds."""
    collected: tuple[str, ...] = ()
    """Names in `upload` with a row per client. They are stacked; all others are summed."""
    costs: Costs = Costs()
    steps: int | None = None
    """K, if the algorithm fixes it."""
    needs_mean_gradient: bool = False

    def start(self, x: Tensor) -> Vectors:
        """The coordinator's state before the first round."""
        return {}

    def probe_at(self, state: Vectors, x: Tensor) -> Vectors:
        """The weights to take gradients at, by name. All share one batch."""
        return {"x": x}

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        """The new state and the message to the clients. `target` has g_f at each probed point."""
        return state, {}

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        """How these clients' gradients are corrected during this round's steps."""
        return Correction()

    def upload(self, message: Vectors, clients: Clients, steps: Steps) -> Vectors:
        """These clients' part of what `aggregate` receives."""
        return {"delta": steps.weighted_delta(clients.weight)}

    def aggregate(self, state: Vectors, received: Vectors) -> tuple[Vectors, Tensor]:
        """The new state and Δ."""
        return state, received["delta"]
