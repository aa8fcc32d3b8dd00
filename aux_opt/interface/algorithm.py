"""What an algorithm is: a round of exchanges, the tasks that clients run, and hooks into both.

The protocol is provisional: it may gain hooks and fields.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from aux_opt.interface.checks import HookError, named, shaped, tensors
from aux_opt.interface.clients import Client, Clients, Loader, Local, Steps
from aux_opt.interface.context import CurrentContext, running
from aux_opt.interface.coordinator import Network, Replies, State
from aux_opt.interface.declarations import Channel, Correction, Costs, Probe, Vectors
from aux_opt.rows import Rows


class Algorithm:
    """The base of every algorithm. As it stands, it is FedAvg.

    Each client i starts from the global weights x, and takes K local steps y_i ← y_i − η·G on its
    own loss h_i. Their moves make Δ, and the server optimizer moves x along it. g_f estimates the
    gradient at x of the target loss f, which is usually the mean of the h_i.

    Override any of these methods. By default, each calls those below it:

        round               on the coordinator: the exchanges, and the new state
            probe_at        where to take gradients, if the algorithm has a `probe`
            gradient        on clients: the probe's task
            broadcast       the message
            train           on clients: the task of the local steps
                correct         how to turn ∇h_i into G
                take_steps      the steps, for C clients at once
                    train_client    the steps, as plain PyTorch on one client
                send            the values on the `channels`
            aggregate       the round's Δ

    A hook may run twice or on another machine, so none may depend on what a hook left on `self`.
    The global random generators are seeded before each, from the run's seed and the round.

    Attributes:
        probe: A `Probe`, if the algorithm needs g_f.
        channels: What clients send, by name. By default it is one update, "delta".
        collected: The channels whose rows all reach the coordinator, in the order of the clients'
            ids. "buffers" stands for the model's buffers.
        client_state: What each client keeps between rounds: names of vectors that start as P
            zeros, or a dictionary of first values, which give each its shape and type.
        costs: A forecast of the gradients in its steps.
        steps: K, if the algorithm fixes it.
        splits_steps: Whether `round` divides the K steps among its exchanges, with their `steps`.
        needs_mean_gradient: Whether a hook reads `steps.mean_gradient`.
        descents: How often a task descends. Each descent has its own state of the local optimizer.
        keeps_own_model: Whether each client keeps a whole second model, which is what it is scored
            on. It starts as the first one that the client receives.
        changed_buffers: The names of the buffers that `net.add_to_buffers` changes.
        personal_patterns: Patterns that are added to `model.personal`.
        public_fraction: The share of the training examples to set aside as `context.public`.
        allows_auto_lr: Whether `local.lr: auto` applies, which is a rule for AuxMOM's steps.
        context: The `Context` of the hook that is running.
    """

    probe: Probe | None = None
    channels: Mapping[str, Channel] = {}
    collected: tuple[str, ...] = ()
    client_state: Sequence[str] | Mapping[str, Tensor | float] = ()
    costs: Costs = Costs()
    steps: int | None = None
    splits_steps: bool = False
    needs_mean_gradient: bool = False
    descents: int = 1
    keeps_own_model: bool = False
    changed_buffers: tuple[str, ...] = ()
    personal_patterns: tuple[str, ...] = ()
    public_fraction: float = 0.0
    allows_auto_lr: bool = False
    context = CurrentContext()

    def start(self, x: Tensor) -> Vectors:
        """Returns the coordinator's state before the first round.

        It may also set `channels` and `client_state`, whose shapes may depend on the model. To
        refuse the model, it raises a ValueError.

        Beside tensors, the state may hold modules, optimizers and anything else that has a
        `state_dict`. Each round gets new copies of those, which hold what their `state_dict` held
        when the last round ended, so gradients start empty. `result.state` has a module's tensors
        under names such as "maker.1.bias", and an optimizer as the bytes of `torch.save`. To send a
        module to the clients, send its `state_dict()` as the message.
        """
        return {}

    def asynchronous(self) -> "Algorithm":
        """Returns the algorithm that takes this one's place under asynchrony."""
        return self

    def round(self, state: State, net: Network) -> State:
        """Runs one round on the coordinator, and returns the new state.

        An override takes the place of `probe_at`, `broadcast` and `aggregate`. The `test_…` records
        score `state.x`.

        Under client-level privacy and under asynchrony, the cohort can only be passed to
        `exchange`, and all clients get the same message. Privacy covers each channel once a round,
        and an asynchronous round is one exchange of `self.train`. For a class of your own, the
        coordinator holds all of a round's messages and replies until it ends, which is about five
        copies of the model for each exchange.
        """
        cohort, probe, x = net.sample(), self.probe, state.x
        points = _probe_at(self, state) if probe else None
        g_f: Vectors = {}
        if probe and not probe.with_update:
            g_f = net.exchange(self.gradient, net.probed(), x=x, points=points).gradients()
        message = message_of(self, state, g_f)
        replies = net.exchange(self.train, cohort, message, x=x, points=points)
        delta = aggregated(self, state, _arrivals(self, replies))
        return state if delta is None else state.step(delta)

    def probe_at(self, state: Vectors, x: Tensor) -> Vectors:
        """Returns the weights to take gradients at, by name. All share one batch."""
        return {"x": x}

    def broadcast(self, state: Vectors, x: Tensor, target: Vectors) -> tuple[Vectors, Vectors]:
        """Returns the new state and the clients' message. `target` has g_f at each probed point."""
        return state, {}

    def aggregate(self, state: Vectors, received: dict[str, Any]) -> tuple[Vectors, Tensor | None]:
        """Returns the new state and Δ, or None in place of Δ to leave x as it is.

        `received` has each channel's mean, or its rows if it is `collected`. `received["share"]` is
        the cohort's Σ q_i, or its expectation under client-level privacy, and turns a mean into its
        part of a mean over the population. An algorithm that reads it is refused if clients of
        unequal size are drawn by size. Under asynchrony a collected channel has a row for each
        visit, so collect `steps.loss` beside it instead of reading `context.losses`.

        On a graph or in a hierarchy, this hook and `broadcast` are called for each node, with that
        node's state. `received` then has each channel's mean over the neighbourhood or the group,
        and no "share". `received["x"]` is the mean of the models, and `received["own"]` has the
        same keys with the node's own values.
        """
        return state, received["delta"]

    def gradient(self, message: Vectors, clients: Clients, local: Local) -> Mapping[str, Any]:
        """The probe's task: returns each client's gradient at each point."""
        return {name: local.probe(point) for name, point in local.points.items()}

    def train(self, message: Vectors, clients: Clients, local: Local) -> Mapping[str, Any]:
        """The task of the local steps: returns a row for each client on each channel."""
        hook, _ = running.get().hook, local.correction
        with hook("take_steps"):
            steps = self.take_steps(message, clients, local)
            if not isinstance(steps, Rows):
                raise HookError(f"it must return what descend did, not {type(steps).__name__}")
        with hook("send"):
            return named("what it returns", self.send(message, clients, steps))

    def correct(self, message: Vectors, clients: Clients) -> Correction:
        """Returns how these clients' gradients are corrected during this round's steps."""
        return Correction()

    def take_steps(self, message: Vectors, clients: Clients, local: Local) -> Steps:
        """Takes these clients' local steps, and returns the descent whose moves are sent."""
        return local.train_each() if overrides(self, "train_client") else local.descend()

    def train_client(
        self, model: nn.Module, loader: Loader, client: Client, message: Vectors
    ) -> Mapping[str, Any] | None:
        """Trains one client. `model` holds the weights received; what it holds afterwards is y_i.

        The move goes on the channel "delta", and personal weights and buffers are kept as usual. It
        may return a dictionary of the client's values on other channels. Hooks that it registers on
        the model, and changes to `requires_grad`, are undone afterwards. It runs at the speed of
        `execution.engine: loop`.
        """
        for inputs, targets in loader:
            client.step(client.loss(inputs, targets))
        return None

    def send(self, message: Vectors, clients: Clients, steps: Steps) -> Mapping[str, Any]:
        """Returns a row for each client on each channel. By default it is {"delta": steps.moves}.

        For a channel with keys, it returns a list with each client's dictionary.
        """
        moves = {"delta": steps.moves} if "delta" in (self.channels or ["delta"]) else {}
        return moves | dict(steps.values)

    def after_send(self, clients: Clients, sent: Mapping[str, Rows]) -> None:
        """Is shown each channel's rows as they left the clients, clipped and compressed."""

    def personalise(self, model: nn.Module, loader: Loader, client: Client, state: Vectors) -> None:
        """Adapts a client's model in place before the client is scored on its own test examples.

        `model` is the client's own model if it keeps one, and otherwise x with its personal
        weights. `state` is the coordinator's. The hook costs no bytes, and nothing that it changes
        is kept, so `result.client_model` doesn't include it.
        """

    def predict(self, model: nn.Module, inputs: Any, client: Client, state: Vectors) -> Any:
        """Returns the outputs on which a client is scored, in the shape of the model's.

        Like `personalise`, it gets the coordinator's state, costs no bytes and changes nothing.
        """
        return client.forward(inputs)


def overrides(algorithm: Algorithm, *hooks: str) -> bool:
    """Returns whether the algorithm has its own version of any of these hooks."""
    return any(
        getattr(getattr(algorithm, hook), "__func__", None) is not getattr(Algorithm, hook, 0)
        for hook in hooks
    )


class Arrivals(dict[str, Any]):
    """What `aggregate` gets. "share" is read when it is asked for, since it may have no meaning."""

    replies: Replies

    def __missing__(self, name: str) -> Tensor:
        if name == "share":
            return self.replies.share
        raise HookError(f"it reads {name!r}, and the clients sent only {sorted(self)}")


@contextmanager
def _hook(name: str, *read_only: Tensor) -> Iterator[None]:
    with running.get().hook(name):
        versions = [tensor._version for tensor in read_only]
        yield
        if versions != [tensor._version for tensor in read_only]:
            raise HookError(
                "it may not write to x, nor probe_at to the state. Return a Δ from aggregate"
            )


def _probe_at(algorithm: Algorithm, state: State) -> Vectors:
    with _hook("probe_at", state.x, *(state[name] for name in state.keys() - _others(state))):
        points = named("the points", algorithm.probe_at(dict(state), state.x))
        for name, point in points.items():
            shaped(f"the point {name!r} must be", point, state.x.shape)
        if algorithm.probe and algorithm.probe.with_update and "x" not in points:
            raise HookError('a probe with_update gives the gradient at the point named "x"')
        return points


def message_of(algorithm: Algorithm, state: State, g_f: Vectors) -> Vectors:
    """Calls `broadcast`, puts its new state into `state`, and returns its message."""
    with _hook("broadcast", state.x):
        message = _second(algorithm.broadcast(dict(state), state.x, g_f), state)
        return tensors("the message", message)


def _arrivals(algorithm: Algorithm, replies: Replies) -> Arrivals:
    received = Arrivals()
    received.replies = replies
    for name in replies.channels:
        received[name] = replies.rows(name) if name in algorithm.collected else replies.mean(name)
    if "buffers" in algorithm.collected:
        received["buffers"] = replies.buffers()
    if algorithm.probe and algorithm.probe.with_update:
        received["g_f"] = replies.gradients()["x"]
    return received


def aggregated(algorithm: Algorithm, state: State, received: Arrivals) -> Tensor | None:
    """Calls `aggregate`, puts its new state into `state`, and returns its Δ."""
    with _hook("aggregate", state.x):
        delta = _second(algorithm.aggregate(dict(state), received), state)
        return None if delta is None else shaped("Δ must be", delta, state.x.shape)


def _others(state: State) -> set[Any]:
    """Returns the names of the state's modules and optimizers."""
    return {name for name, value in state.items() if not isinstance(value, Tensor)}


def _second(pair: object, state: State) -> Any:
    """Puts the first of a hook's two results into `state`, and returns the second."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise HookError("it must return a pair, of which the first is the new state")
    what, others = "the new state, which is the first of the pair,", _others(state)
    new = named(what, pair[0])
    tensors(what, {name: value for name, value in new.items() if name not in others})
    state.clear()
    state.update(new)
    return pair[1]
