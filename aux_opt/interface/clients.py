"""What the hooks that run on clients are given. The workers implement it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from aux_opt.interface.declarations import Correction, Vectors
from aux_opt.rows import Rows


class Examples(Protocol):
    """Some examples, on which any weights can be evaluated.

    `clients.train[i]`, `client.train` and `context.public` are such examples. Clients have
    `validation` examples if `data.validation_fraction` and `evaluation.by_client` are set.

    The weights are one vector, P or N wide, or a module like the run's model. On the coordinator, P
    weights are completed by the first personal ones. Every pass is in evaluation mode, without
    augmentation, and changes nothing. `buffers` replace the model's.
    """

    def __len__(self) -> int:
        """Returns their number."""

    def __getitem__(self, places: slice | Tensor | Sequence[int]) -> "Examples":
        """Returns the examples at these places."""

    @property
    def inputs(self) -> Any:
        """All their inputs, as one batch that the model takes."""

    @property
    def targets(self) -> Any:
        """All their targets, as one batch."""

    def batches(self, size: int | None = None) -> Sequence["Examples"]:
        """Cuts them into batches, in order. The default size is `local.batch_size`."""

    def loss(self, weights: Tensor | nn.Module, buffers: Vectors | None = None) -> Tensor:
        """Returns the mean loss, without the weight decay."""

    def gradient(self, weights: Tensor | nn.Module, buffers: Vectors | None = None) -> Tensor:
        """Returns the gradient of that loss, as wide as the weights are."""

    def score(
        self, weights: Tensor | nn.Module, metric: str, buffers: Vectors | None = None
    ) -> float:
        """Returns the value of one of the run's metrics, such as accuracy."""

    def outputs(
        self,
        weights: Tensor | nn.Module,
        layer: str | None = "",
        before: bool = False,
        buffers: Vectors | None = None,
    ) -> Tensor:
        """Returns the output of the model or of a layer, as `Oracle.outputs` does."""


class Clients(Protocol):
    """C of an exchange's clients, one in each row.

    Attributes:
        ids: Their numbers.
        weight: p_i, [C], which sums to one over those who answer the exchange.
        round: The round, from 1.
        lr: The round's η, after `local.schedule`. If that goes by step, it is their mean.
    """

    ids: list[int]
    weight: Tensor
    round: int
    lr: float

    @property
    def share(self) -> Tensor:
        """q_i, [C], which sums to one over the population."""

    @property
    def last_seen(self) -> Tensor:
        """[C, 1]: how many rounds ago each stored any state. It is 0 if it has none."""

    @property
    def state(self) -> Vectors:
        """A row for each client, under each name in `Algorithm.client_state`.

        Update a tensor in place, or assign a new one.
        """

    @property
    def gradients(self) -> Vectors:
        """g_i, [C, P], at each probed point, if `Probe.helpers` asks. They may be overwritten."""

    @property
    def train(self) -> Sequence[Examples]:
        """Each client's training examples."""

    @property
    def validation(self) -> Sequence[Examples]:
        """Each client's validation examples."""

    @property
    def seeds(self) -> list[int]:
        """One for each client and round, for draws that mustn't depend on the other clients."""

    @property
    def generators(self) -> list[torch.Generator]:
        """A generator on the CPU for each of `seeds`. A task's hooks share them."""

    @property
    def staleness(self) -> Tensor:
        """τ_i, [C, 1]: how many rounds ago each started. It is 0 without asynchrony."""

    @property
    def discount(self) -> Tensor:
        """(1 + τ_i)^−e, [C, 1], by which the coordinator will scale each one's update."""


class Steps(Protocol):
    """The outcome of C clients' local steps.

    Attributes:
        count: K_i, [C].
        mean_gradient: The mean of the K_i uncorrected gradients, [C, P], if the algorithm sets
            `needs_mean_gradient`.
        values: What `train_client` returned, with a row or an entry for each client.
    """

    count: Tensor
    mean_gradient: Tensor | None
    values: Mapping[str, Any]

    @property
    def loss(self) -> Tensor:
        """Each client's mean loss over its steps, [C], without any penalty."""

    @property
    def moves(self) -> Rows:
        """Each client's y_i − x, in the form that is cheapest to clip and to sum."""

    def delta(self) -> Tensor:
        """Returns each client's move y_i − x, [C, P], as a new tensor."""

    def weights(self) -> Tensor:
        """Returns each client's y_i, [C, N], as a new tensor."""


class Oracle(Protocol):
    """One step's batch ξ for each of the first n clients, which are those that still have steps.

    Its methods take weights as one vector for all or with a row for each client, and P or N wide.
    P weights are completed by the client's personal ones, as they were when the descent began.
    Every pass is in training mode, has the step's dropout masks, and changes no buffer.
    """

    @property
    def number(self) -> int:
        """Which of the descent's steps it is, from 0."""

    @property
    def inputs(self) -> list[Any]:
        """Each client's inputs."""

    @property
    def targets(self) -> list[Any]:
        """Each client's targets."""

    def gradient(self, weights: Tensor) -> Tensor:
        """Returns ∇h_i at the weights, with n rows as wide as they are."""

    def loss(self, weights: Tensor) -> Tensor:
        """Returns each client's loss at the weights, [n], without the weight decay."""

    def outputs(
        self, weights: Tensor, layer: str | None = "", before: bool = False
    ) -> list[Tensor]:
        """Returns each client's output of the model, or of a layer, or what goes in `before` it.

        The layer None is the model's head. They can be differentiated with respect to the weights.
        """


class Local(Protocol):
    """C clients' models, and the batches of their local steps."""

    @property
    def x(self) -> Tensor:
        """The shared weights that they were sent, [P]."""

    @property
    def points(self) -> Vectors:
        """The weights at which they are to probe, by name."""

    @property
    def steps(self) -> range:
        """Which of the round's K steps this exchange is for. By default it is all."""

    @property
    def optimizer_state(self) -> Mapping[str, Tensor]:
        """A row for each client of what the next descent's optimizer holds, to change in place.

        Adam has "mean", "square" and "steps", and momentum has "v".
        """

    @property
    def correction(self) -> Correction:
        """What `correct` returns. It is called once, when this is first needed."""

    @property
    def own_model(self) -> Tensor:
        """The weights of each client's model of `Algorithm.keeps_own_model`, [C, N]."""

    def keep(self, weights: Tensor) -> None:
        """Makes these weights each client's own model, with the buffers that the steps left."""

    def descend(
        self,
        correction: Correction | None = None,
        *,
        gradient: Callable[[Tensor, Tensor, Oracle], Tensor] | None = None,
        penalty: Callable[[Tensor, Oracle], Tensor] | None = None,
        x: Tensor | None = None,
        start: Tensor | None = None,
        only: Collection[str] | None = None,
        lr: float | Tensor | None = None,
        passes: int = 1,
        draw: int = 0,
        own_model: bool = False,
        steps: range | None = None,
    ) -> Steps:
        """Takes the local steps, from where the model's last descent ended, or else from x.

        Args:
            correction: In place of what `correct` returned.
            gradient: Is given the local weights y, [n, N], and ∇h_i(y; ξ). It returns what takes
                that gradient's place, before the correction.
            penalty: Is given y, and returns a value for each client, [n], whose gradient is added.
            x: [P] or [C, P], in place of the weights sent. The moves are measured from it.
            start: The weights to start from instead, in any shape that an `Oracle` takes.
            only: The names of the parameters to move.
            lr: In place of the round's η: a number, [C], or [C, K] with a column for each step.
            passes: How many times over to take `local.steps` or `local.epochs`.
            draw: Descents with the same number have the same batches. 0 is FedAvg's.
            own_model: Whether it trains the model of `Algorithm.keeps_own_model`.
            steps: Some of the exchange's `steps`, in place of them all.
        """

    def gradient(self) -> Tensor:
        """Returns each client's mean ∇h_i(x) over the steps' batches, [C, P], and takes no step."""

    def train_each(self) -> Steps:
        """Calls the algorithm's `train_client` for each client."""

    def batches(self, draw: int = 0) -> Iterator[Oracle]:
        """Yields the batches of the local steps, without taking any."""

    def probe(self, weights: Tensor) -> Rows:
        """Returns each client's gradient at [P] weights, on the probe's batch."""


class Loader(Protocol):
    """One client's batches of inputs and targets, as `local` describes them.

    The first pass has FedAvg's batches, and each further pass is another draw.
    """

    def __len__(self) -> int:
        """Returns the number of batches in a pass."""

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        """Yields each batch's inputs and targets, on the model's device."""


class Client(Protocol):
    """One client and its model, for the hooks that are written in plain PyTorch.

    Attributes:
        id: Its number.
        round: The round, from 1.
        lr: The round's η, after `local.schedule`.
        state: Tensors that last from one round to the next, under any names. It starts with those
            of `Algorithm.client_state`.
        last_seen: How many rounds ago it stored any state. It is 0 if it has none.
        generator: A generator on the CPU, seeded for this client and round.
    """

    id: int
    round: int
    lr: float
    state: Vectors
    last_seen: int
    generator: torch.Generator

    @property
    def x(self) -> Tensor:
        """The shared weights that it was sent, [P]."""

    @property
    def train(self) -> Examples:
        """Its training examples."""

    @property
    def validation(self) -> Examples:
        """Its validation examples."""

    def weights(self) -> Tensor:
        """Returns a copy of the model's trainable weights, [N]."""

    def load(self, weights: Tensor) -> None:
        """Puts P or N weights into the model."""

    def forward(self, inputs: Any) -> Any:
        """Returns the model's output. A tuple or a dictionary of inputs is unpacked."""

    def loss(self, inputs: Any, targets: Any) -> Tensor:
        """Takes a batch through the model and the run's loss, and returns the mean.

        The round's `local_loss` is the mean of these losses or, if the hook takes none, the loss on
        the last batch.
        """

    def step(self, loss: Tensor, lr: float | None = None) -> None:
        """Takes one step along the loss's gradient, with the run's local optimizer.

        It applies the weight decay, the clip and any `Correction`, which an optimizer that the hook
        makes for itself would not.
        """
