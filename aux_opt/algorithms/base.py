"""What an algorithm is: a few hooks on flat vectors, and the values that they exchange.

The protocol is provisional: it may gain hooks and fields.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

import torch
from torch import Tensor

from aux_opt.algorithms.context import CurrentContext
from aux_opt.rows import Rows

Vectors = dict[str, Tensor]


@dataclass(frozen=True)
class Probe:
    """A first exchange, in which gradients at the slow weights are combined into g_f.

    Attributes:
        batch_size: A number, "full", or None for the batch size of the local steps.
        helpers: Whether `correct` needs each client's own g_i, on the batch that went into g_f.
            It is then in `clients.gradients`.
        with_update: Whether g_f can travel with the updates, because the steps don't need it. It
            then reaches `aggregate`, as received["g_f"], and not `broadcast`.
        points: The most that `probe_at` returns. Privacy and error feedback must know beforehand.
    """

    batch_size: int | Literal["full"] | None = None
    helpers: bool = False
    with_update: bool = False
    points: int = 1


@dataclass(frozen=True)
class Channel:
    """One thing that each client sends after its steps. The coordinator estimates its mean.

    Attributes:
        kind: update or probe, whose clip, noise and compressor it then gets. Or number: a single
            one, which is never compressed.
        size: How many numbers it has, if not one for each shared weight.
    """

    kind: Literal["update", "probe", "number"] = "update"
    size: int | None = None


@dataclass(frozen=True)
class Costs:
    """What the local steps would cost a real client, for the records and the virtual clock.

    Attributes:
        uploads: Model-sized vectors sent back, before any compression. By default the channels
            are counted, and an `upload` is one vector. At 0 there is no exchange, since a server
            could take the steps.
        gradients_per_step: Gradients of h_i that each step takes.
        free_steps: How many of the first steps need no gradient of h_i.
        previous_point: The name of the probed point that is the last round's x, if there is one.
            A compressed broadcast then needn't repeat it.
    """

    uploads: float | None = None
    gradients_per_step: int = 1
    free_steps: int = 0
    previous_point: str | None = None


@dataclass(frozen=True)
class Correction:
    """G = scale·∇h_i(y; ξ) − anchor·∇h_i(x; ξ) + proximal·(y − x) + offset.

    It is data rather than a function so that engines can fold it into their matrix products. It
    corrects the shared weights alone: personal ones follow ∇h_i(y; ξ).

    Attributes:
        offset: Added in every step: [P] for all clients, or [C, P].
        scale: The factor on the gradient at the fast weights y.
        anchor: The factor on a second gradient, at the slow weights x and on the same batch.
        proximal: The factor on y − x, which pulls y back towards x.
        first: [P], which takes the place of G in the first step.
    """

    offset: Tensor | None = None
    scale: float = 1.0
    anchor: float = 0.0
    proximal: float = 0.0
    first: Tensor | None = None

    def apply_(self, gradient: Tensor, at_x: Tensor | None, y: Tensor, x: Tensor) -> Tensor:
        """Returns G for the first len(y) clients, written over their ∇h_i(y; ξ)."""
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
    """C of a round's clients, as the client hooks see them.

    Attributes:
        ids: Their numbers.
        weight: p_i, [C], which sums to one over the cohort.
        share: q_i, [C], which sums to one over the population.
        last_seen: [C, 1]: how many rounds ago each stored its state. It is 0 on a first visit,
            and always if clients store nothing.
        state: [C, P] for each name in `Algorithm.client_state`, zero at first. Update a tensor in
            place, or assign a new one.
        gradients: g_i, [C, P], at each point of `Algorithm.probe_at`, if `Probe.helpers` asks for
            them. They may be overwritten.
        seeds: One for each client and round, for draws that mustn't depend on the other clients.
        round: The round, from 1.
        lr: The round's η, after `local.schedule`.
        staleness: τ_i, [C, 1]: how many rounds ago each started. It is 0 without asynchrony.
        discount: (1 + τ_i)^−e, [C, 1], by which the coordinator will scale each one's update.
    """

    ids: list[int]
    weight: Tensor
    share: Tensor
    last_seen: Tensor
    state: Vectors
    gradients: Vectors
    seeds: list[int]
    round: int = 0
    lr: float = 0.0
    staleness: Tensor | int = 0
    discount: Tensor | float = 1.0

    @cached_property
    def generators(self) -> list[torch.Generator]:
        """A generator on the CPU for each of `seeds`. The round's client hooks share them."""
        return [torch.Generator().manual_seed(seed) for seed in self.seeds]


class Steps(Protocol):
    """The outcome of C clients' local steps.

    Attributes:
        count: K_i, [C].
        mean_gradient: The mean of the K_i uncorrected gradients, [C, P], if the algorithm sets
            `needs_mean_gradient`.
    """

    count: Tensor
    mean_gradient: Tensor | None

    @property
    def loss(self) -> Tensor:
        """Each client's mean loss over its steps, [C]."""

    @property
    def moves(self) -> Rows:
        """Each client's y_i − x, in the form that is cheapest to clip and to sum."""

    def delta(self) -> Tensor:
        """Returns each client's move y_i − x, [C, P], as a new tensor."""

    def weighted_delta(self, weights: Tensor) -> Tensor:
        """Returns Σ weights_i·(y_i − x), [P], often much more cheaply than `delta` could."""


class Oracle(Protocol):
    """One step's batch ξ for each of the first n clients, which are those that still have steps.

    Its methods take weights as one vector for all or with a row for each client, and P or N wide.
    P weights are completed by the client's personal ones, as they were when the descent began.
    Every pass is in training mode, has the step's dropout masks, and changes no buffer.
    """

    @property
    def number(self) -> int:
        """Which of the descent's steps it is, from 0."""

    def gradient(self, weights: Tensor) -> Tensor:
        """Returns ∇h_i at the weights, with n rows as wide as they are."""

    def loss(self, weights: Tensor) -> Tensor:
        """Returns each client's loss at the weights, [n], without the weight decay."""

    def outputs(
        self, weights: Tensor, layer: str | None = "", before: bool = False
    ) -> list[Tensor]:
        """Returns each client's output of the model, or of a layer, or what goes in `before` it.

        The layer None is the last with weights that the pass calls. They can be differentiated
        with respect to the weights.
        """


class Local(Protocol):
    """C clients' models and data, during `take_steps`."""

    @property
    def x(self) -> Tensor:
        """The shared weights that they were sent, [P]."""

    def descend(
        self,
        correction: Correction | None = None,
        *,
        gradient: Callable[[Tensor, Tensor, Oracle], Tensor] | None = None,
        penalty: Callable[[Tensor, Oracle], Tensor] | None = None,
        start: Tensor | None = None,
        only: Collection[str] | None = None,
        passes: int = 1,
        draw: int = 0,
        own_model: bool = False,
    ) -> Steps:
        """Takes the local steps, from where the model's last descent ended, or else from x.

        Args:
            correction: In place of what `correct` returned.
            gradient: Is given the fast weights y, [n, N], and ∇h_i(y; ξ). It returns what takes
                that gradient's place, before the correction.
            penalty: Is given y, and returns a value for each client, [n], whose gradient is added.
            start: The weights to start from instead, in any shape that an `Oracle` takes.
            only: The names of the parameters to move.
            passes: How many times over to take `local.steps` or `local.epochs`.
            draw: Descents with the same number have the same batches. 0 is FedAvg's.
            own_model: Whether it trains the model of `Algorithm.keeps_own_model`.
        """

    def batches(self, draw: int = 0) -> Iterator[Oracle]:
        """Yields the batches of the local steps, without taking any."""


class Algorithm:
    """The base of every algorithm. As it stands, it is FedAvg.

    In a round, each client i starts from the global weights x, and takes K local steps
    y_i ← y_i − η·G on its own loss h_i. Their moves make Δ, and the outer step moves x along it.
    g_f estimates the gradient at x of the target loss f, which is usually the mean of the h_i.
    The hooks are called in this order:

        coordinator   probe_at    where to take gradients, if the algorithm has a `probe`
        coordinator   broadcast   refresh the coordinator's state, and say what clients are sent
        clients       correct     turn ∇h_i into the direction G of the local steps
        clients       take_steps  take them, in any other way than one corrected descent
        clients       send        give a row for each client on each of the `channels`
        coordinator   aggregate   make the round's Δ

    They exchange `Vectors`: dictionaries of tensors, most of them flat, with a number for each of
    the P shared weights. The client hooks see C clients at once, one in each row. A hook may run
    twice or on another machine, so none may depend on what a hook left on `self`, or write to `x`.
    The global random generators are seeded before each, from the run's seed and the round. A client
    hook that draws from them is given one client at a time, and a seed for that client.

    Attributes:
        probe: A `Probe`, if the algorithm needs g_f.
        client_state: Names of the vectors that each client keeps between rounds.
        channels: What each client sends, by name. By default it is one update, "delta".
        collected: The channels, or the names in `upload`, whose rows all reach `aggregate`, in
            the order of the clients' ids.
        costs: What its steps would cost a real client.
        steps: K, if the algorithm fixes it.
        needs_mean_gradient: Whether `send` or `upload` reads `steps.mean_gradient`.
        descents: How often `take_steps` descends. Each has its own state of the local optimizer.
        keeps_own_model: Whether each client keeps a whole second model, which is what it is scored
            on. It starts as the first one that the client receives.
        personal_patterns: Patterns that are added to `model.personal`.
        context: The `Context` of the hook that is running.
    """

    probe: Probe | None = None
    client_state: tuple[str, ...] = ()
    channels: Mapping[str, Channel] = {}
    collected: tuple[str, ...] = ()
    costs: Costs = Costs()
    steps: int | None = None
    needs_mean_gradient: bool = False
    descents: int = 1
    keeps_own_model: bool = False
    personal_patterns: tuple[str, ...] = ()
    context = CurrentContext()

    def start(self, x: Tensor) -> Vectors:
        """Returns the coordinator's state before the first round."""
        return {}

    def probe_at(self, state: Vectors, x: Tensor) -> Vectors:
        """Returns the weights to take gradients at, by name. All share one batch."""
        return {"x": x}

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        """Returns the new state and the clients' message. `target` has g_f at each probed point."""
        return state, {}

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        """Returns how these clients' gradients are corrected during this round's steps."""
        return Correction()

    def take_steps(self, message: Vectors, clients: Clients, local: Local) -> Steps:
        """Takes these clients' local steps, and returns the descent whose moves are sent."""
        return local.descend()

    def send(self, message: Vectors, clients: Clients, steps: Steps) -> Mapping[str, Rows | Tensor]:
        """Returns a row for each client, on each of the `channels`.

        `aggregate` receives each channel's mean over the cohort, after whatever privacy,
        compression, attack and rule the run has. It also receives "share", the cohort's Σ q_i,
        which turns such a mean into its part of a mean over the population. Of a channel that is
        `collected`, it receives the rows.
        """
        return {"delta": steps.moves}

    def upload(self, message: Vectors, clients: Clients, steps: Steps) -> Vectors:
        """Returns these clients' part of what `aggregate` receives. The parts are added up.

        It takes the place of `channels` and `send`, and leaves no room for privacy, compression,
        attacks or rules. Sum over the C clients here, unless the name is in `collected`. If a real
        client would send more than one vector, say so in `costs`.
        """
        return {"delta": steps.weighted_delta(clients.weight)}

    def aggregate(self, state: Vectors, received: Vectors) -> tuple[Vectors, Tensor]:
        """Returns the new state, and the Δ that the outer step applies."""
        return state, received["delta"]
