"""What an algorithm's `round` is given: the coordinator's state, and the network to the clients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, Self

from torch import Tensor

from aux_opt.interface.checks import HookError, shaped
from aux_opt.interface.clients import Clients, Local
from aux_opt.interface.declarations import Vectors

Task = Callable[[Vectors, Clients, Local], Mapping[str, Any]]
"""A method that runs on clients, and returns their values on some of the algorithm's channels."""
Value = Tensor | Mapping[int, Tensor]
"""One tensor for all clients, or one for each by its number."""
ServerOptimizer = Callable[[Vectors, Tensor, Tensor], Tensor]
"""From its state, which it updates, some weights and their Δ, gives the new weights."""
LocalStep = Callable[[Vectors, Tensor, Tensor, int], Tensor]
"""The same for the local optimizer, from a gradient and the number of one of the round's steps."""
_LOCAL = "local:"


class State(dict[Any, Any]):
    """The algorithm's tensors, modules and optimizers on the coordinator, and the global model.

    Attributes:
        x: The global model's shared weights, [P]. Move them with `step`, or assign new ones.
    """

    def __init__(
        self,
        x: Tensor,
        values: Mapping[Any, Any],
        optimizer: ServerOptimizer,
        local_step: LocalStep,
        moments: Vectors,
    ) -> None:
        super().__init__(values)
        self.x, self._optimizer, self._moments = x, optimizer, dict(moments)
        self._local_step = local_step
        self._delta: Tensor | None = None

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("x", "_optimizer", "_local_step", "_moments", "_delta"):
            raise HookError(f"state.{name} wouldn't outlast the round. Assign to state[{name!r}]")
        super().__setattr__(name, value)

    def step(self, delta: Tensor, name: str | None = None) -> Self:
        """Moves x, or the tensor of this name, along Δ with the server optimizer.

        Each has its own state of the optimizer. It returns this same `State`.
        """
        weights, prefix = (self.x, "") if name is None else (self[name], f"{name}/")
        delta = shaped("Δ must be", delta, weights.shape).detach()
        delta = delta if delta.is_floating_point() else delta.to(weights.dtype)
        own = {n: self._moments[prefix + n] for n in "vu" if prefix + n in self._moments}
        weights = self._optimizer(own, weights, delta).to(weights.dtype)
        self._moments |= {prefix + n: value for n, value in own.items()}
        if name is None:
            self.x, self._delta = weights, delta
        else:
            self[name] = weights
        return self

    def descend(self, gradient: Tensor, step: int) -> Self:
        """Moves x with the clients' optimizer, as the round's local step of this number would.

        The coordinator keeps that optimizer's state for the whole run. It returns this `State`.
        """
        gradient = shaped("the gradient must be", gradient, self.x.shape).detach().to(self.x)
        own = {n.removeprefix(_LOCAL): v for n, v in self._moments.items() if n.startswith(_LOCAL)}
        self.x = self._local_step(own, self.x, gradient, step)
        self._moments |= {_LOCAL + name: value for name, value in own.items()}
        return self


class Replies(Protocol):
    """What reaches the coordinator in one exchange, after any privacy, compression or rule.

    Reading a channel that too few have answered ends the round, which then changes nothing.
    """

    @property
    def clients(self) -> list[int]:
        """Who answered, in the order of the ids."""

    @property
    def channels(self) -> list[str]:
        """The names of the declared channels that they sent."""

    @property
    def share(self) -> Tensor:
        """Their Σ q_i, or its expectation under client-level privacy."""

    def mean(self, channel: str) -> Any:
        """Returns the estimate of Σ p_i·value_i.

        For a channel with keys it is a dictionary, with the mean over each key's senders. A key
        that nobody sent, or too few for a robust rule, is left out.
        """

    def sum(self, channel: str) -> Tensor:
        """Returns the estimate of Σ q_i·value_i: their part of a mean over the population."""

    def rows(self, channel: str) -> Any:
        """Returns each client's value on a `collected` channel, or each key's senders' by key."""

    def weights(self, channel: str | None = None) -> Any:
        """Returns p_i for each client or, for a channel with keys, Σ p_i for each key."""

    def buffers(self) -> list[Vectors]:
        """Returns each client's buffers after its steps, if "buffers" is `collected`."""

    def gradients(self) -> Vectors:
        """Returns g_f at each probed point. `mean("probe")` is the one at x."""


class Network(Protocol):
    """The way to the clients in one round. It decides who answers, and keeps the accounts."""

    def sample(self) -> Sequence[int]:
        """Returns the round's cohort."""

    def probed(self) -> Sequence[int]:
        """Returns those whose gradients are to make g_f. Usually they are the cohort."""

    def exchange(
        self,
        task: Task,
        clients: Iterable[int],
        message: Mapping[Any, Value] | None = None,
        /,
        *,
        x: Value | None = None,
        points: Vectors | None = None,
        steps: range | None = None,
        overlap: int = 0,
        **values: Value,
    ) -> Replies:
        """Sends the clients a message, runs the task on them, and returns what they send back.

        A client is billed for each tensor once in a round, however often it is sent.

        A task is any method with the arguments (message, clients, local) that returns rows on some
        of the channels. Clients that are sent different values are shown to it separately, so its
        `message` never has a row for each.

        A client's state carries over from one exchange to the next, while its model starts from x
        in each. The buffers are averaged after each exchange that takes steps. Each time that a
        round asks for the same task again, its batches and random numbers are new. The nth
        exchanges of two tasks have the same batches, so a forward and a backward task that
        alternate see the same examples.

        Args:
            task: One of the algorithm's methods, such as `self.train` or `self.gradient`.
            clients: Whom to ask. One that has missed an exchange is absent from the round's rest.
            message: The tensors of the task's `message`, by name.
            x: The weights that the clients' models hold, and that their steps start from.
            points: The weights to probe at, by name. By default it is x alone.
            steps: Which of the round's K local steps the task takes, if the algorithm
                `splits_steps`. The batches, the schedule and the optimizer go on from one part to
                the next.
            overlap: During how many of those steps the messages travel, which the clock credits.
            **values: More of the message.
        """

    def add_to_buffers(self, changes: Vectors, size: int) -> None:
        """Adds to some of the algorithm's `changed_buffers`, in every client's model.

        The changes travel in `size` bytes. Each client pays for all that it has missed when it is
        next asked, or for those buffers whole if that is less.
        """
