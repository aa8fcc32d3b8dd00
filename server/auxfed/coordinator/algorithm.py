"""Runs an algorithm's `round`, and checks all that it asks for and returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from aux_opt import HookError, Replies, State, Vectors
from aux_opt.interface.checks import named, shaped, steps_within, tensors
from aux_opt.interface.coordinator import LocalStep, ServerOptimizer, Value
from auxfed.network.base import Network
from auxfed.network.bill import NOBODY, identity
from auxfed.network.replies import Received
from auxfed.state.run_state import RunState
from auxfed_client.aggregators.base import TooFewAnswers
from auxfed_client.data.partition import Indices
from auxfed_client.exchange.messages import Task, Training
from auxfed_client.hooks.memory import MemoryCheck, copied
from auxfed_client.hooks.running import Hooks, is_built_in
from auxfed_client.randomness import preserved_globals
from auxfed_common.errors import InputError


def run_round(
    net: Network,
    state: RunState,
    optimizer: ServerOptimizer,
    local_step: LocalStep,
    offers: Mapping[str, Callable[[], Any]],
    after_probe: Callable[[Received], None],
) -> tuple[State, Vectors]:
    """Returns the algorithm's new state, and what its hooks have added to the record.

    A user's hooks get copies of the state, so that a round can be undone or replayed.
    """
    trial, layout = net.dispatcher.trial, net.dispatcher.problem.layout
    algorithm, answers, results = trial.algorithm, list[Received](), list[State]()

    def run() -> tuple[Any, ...]:
        view = _NetworkView(net, answers, after_probe, again=bool(results))
        own = {"lr": lambda: net.lr, "losses": view.losses, "steps": view.steps}
        hooks = Hooks(algorithm, layout, trial.seed, net.round, offers=own | dict(offers))
        values = dict(state.algorithm) if is_built_in(algorithm) else copied(state.algorithm)
        values = trial.stateful.taken(values) | values
        new = State(
            state.x.clone() if results else net.x, values, optimizer, local_step, state.outer
        )
        try:
            with hooks.running("round"):
                if algorithm.round(new, view) is not new:
                    raise HookError("it must return the state that it was given")
                shaped("state.x must be", new.x, state.x.shape)
                kept = trial.stateful.stored(new)
        except _Escape as escape:
            raise escape.error from escape.error.__cause__
        new.clear()
        new.update(kept)
        results.append(new)
        return hooks.recorded, view.requests, new.x, dict(new)

    memory = MemoryCheck(algorithm, trial.attributes)
    recorded, *_ = memory.run(run, elsewhere=trial.attributes.clients)
    trial.attributes.coordinators |= memory.changed - trial.attributes.clients
    return results[0], recorded


class _Escape(BaseException):
    """Carries an exception of auxfed's past the algorithm's code, which must not catch it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def _ours() -> Iterator[None]:
    """Marks work that a hook has asked for, whose failures aren't the hook's."""
    try:
        yield
    except HookError:
        raise
    except Exception as error:
        raise _Escape(error) from None


class _RepliesView:
    """Replies, as an algorithm sees them."""

    def __init__(self, replies: Received) -> None:
        self._replies = replies

    def __getattr__(self, name: str) -> Any:
        if name not in vars(Replies) or name.startswith("_"):
            raise AttributeError(f"replies have no {name!r}")
        with _ours():
            found = getattr(self._replies, name)
        return _ours()(found) if callable(found) else found


class _Secret(Sequence[int]):
    """Clients whom the algorithm may ask, and may not know."""

    def __init__(self, ids: Indices, reason: str) -> None:
        self._ids, self._reason = ids, reason

    def refuse(self, *_: Any) -> NoReturn:
        raise InputError(f"{self._reason}, so the algorithm can only pass it on to net.exchange")

    __len__ = __getitem__ = refuse


class _NetworkView:
    """An `aux_opt.Network`. If the round runs `again` for a check, it gets the first `answers`."""

    def __init__(
        self,
        net: Network,
        answers: list[Received],
        after_probe: Callable[[Received], None],
        again: bool,
    ) -> None:
        self._net, self._answers, self._after_probe, self._again = net, answers, after_probe, again
        self._trial, self._roles = net.dispatcher.trial, net.dispatcher.roles
        self.requests: list[tuple[Any, ...]] = []
        self._exchanges = 0

    def sample(self) -> Sequence[int]:
        return self._shown(self._net.cohort)

    def probed(self) -> Sequence[int]:
        return self._shown(self._net.probing)

    def exchange(
        self,
        task: Any,
        clients: Iterable[int],
        message: Mapping[Any, Value] | None = None,
        /,
        *,
        x: Value | None = None,
        points: Vectors | None = None,
        steps: range | None = None,
        overlap: int = 0,
        **values: Value,
    ) -> Any:
        task = self._task(task)
        ids, values = self._ids(task, clients), named("the message", message or {}) | values
        values = {n: self._value(f"{n!r} in the message", v, ids) for n, v in values.items()}
        x = None if x is None else self._value("x", x, ids, is_weights=True)
        points, probe = self._points(task, points, x), self._trial.algorithm.probe
        if task.function == "train" and probe and probe.with_update and isinstance(x, Mapping):
            raise HookError("a probe with_update gives g_f at one x, so all must be sent the same")
        self._check_steps(steps, overlap)
        if self._again:
            replies = self._answers[self._exchanges]
        else:
            with _ours(), preserved_globals():
                replies = self._net.exchange(task, ids, values, x, points, steps, overlap)
                if task.probes:
                    self._after_probe(replies)
        self._exchanges += 1
        if not is_built_in(self._trial.algorithm):  # only a user's round may run again
            self.requests.append((task.function, ids, values, x, points, steps, overlap))
            self._answers += [] if self._again else [replies]
        return _RepliesView(replies)

    def add_to_buffers(self, changes: Vectors, size: int) -> None:
        changes, buffers = tensors("the changes", changes), self._net.buffers
        for name, change in changes.items():
            if name not in self._trial.algorithm.changed_buffers:
                raise HookError(f"{name!r} isn't one of the algorithm's changed_buffers")
            changes[name] = shaped(f"{name} must gain", change, buffers[name].shape).to(
                buffers[name]
            )
        if not self._again:
            self._net.add_to_buffers({n: t.detach() for n, t in changes.items()}, int(size))

    def _check_steps(self, steps: object, overlap: object) -> None:
        if steps is not None:
            if not self._trial.algorithm.splits_steps:
                raise HookError("an exchange with steps needs the algorithm to set splits_steps")
            whole = range(self._trial.step_sampler.common_steps or 0)
            steps = steps_within("an exchange's", steps, whole)
        if overlap not in range(len(steps or ()) + 1):
            raise HookError(f"overlap must count some of the exchange's steps, not {overlap!r}")

    def losses(self) -> dict[int, float]:
        if self._trial.pipeline.is_private:
            raise InputError("privacy: the algorithm reads context.losses, which no noise covers")
        if self._trial.pipeline.hides_rows:
            raise InputError("aggregation.secure: the algorithm reads each client's context.losses")
        training = self._training("losses")
        losses = {each.visit[0]: each.loss for each in sorted(training)}
        if len(losses) < len(training) and self._trial.algorithm.collected:
            raise InputError(
                "asynchrony: a client came twice, so context.losses, which has one loss for each "
                "client, wouldn't match the collected rows. Send steps.loss, and collect that too"
            )
        return losses

    def steps(self) -> float:
        if not self._trial.pipeline.protects_clients:
            return sum(each.weight * each.steps for each in self._training("steps"))
        if steps := self._trial.step_sampler.common_steps:
            return steps
        raise InputError(
            "local.epochs, local.steps: the algorithm reads how many steps were taken, which tells "
            "of the clients. Under client-level privacy, set local.steps to one number"
        )

    def _training(self, field: str) -> list[Training]:
        so_far = self._net.answers[: self._exchanges][::-1]
        if not (training := next((each.training for each in so_far if each.training), None)):
            if not all(each.visits for each in so_far):
                raise _Escape(TooFewAnswers())
            raise HookError(f"context.{field} exists only after an exchange with local steps")
        return training

    def _shown(self, ids: Indices) -> Sequence[int]:
        if self._trial.staleness_exponent is not None:
            return _Secret(ids, "asynchrony: the cohort is whoever arrives")
        if self._trial.pipeline.protects_clients:
            return _Secret(ids, "privacy: the accounts assume that the sample is secret")
        return ids.tolist()  # type: ignore[no-any-return]

    def _refuse_naming_clients(self) -> None:
        if isinstance(cohort := self._shown(NOBODY), _Secret):
            cohort.refuse()

    def _task(self, task: Any) -> Task:
        algorithm = self._trial.algorithm
        names = [getattr(task, "__name__", ""), *vars(algorithm), *dir(type(algorithm))]
        methods = (
            name
            for name in names
            if callable(method := getattr(algorithm, name, None)) and method == task
        )
        if (name := next(methods, None)) is None:
            raise HookError("a task must be one of the algorithm's methods, such as self.train")
        if name == "gradient" and not algorithm.probe:
            raise HookError("the task self.gradient needs a probe, as in probe = Probe()")
        return Task(name)

    def _ids(self, task: Task, clients: Iterable[int]) -> Indices:
        if isinstance(clients, _Secret):
            return clients._ids
        self._refuse_naming_clients()
        listed = clients.tolist() if isinstance(clients, Tensor) else clients
        if not isinstance(listed, Iterable):
            raise HookError(f"an exchange takes a list of clients' numbers, such as [{listed}]")
        ids = np.sort(np.array(listed)) if (listed := [*listed]) else NOBODY
        able = (self._roles.target_clients if task.probes else self._roles.population).ids
        if ids.dtype.kind not in "iu" or ids.ndim != 1 or (np.diff(ids) == 0).any():
            raise HookError("an exchange takes a list of clients' numbers, each at most once")
        if len(unable := ids[able[able.searchsorted(ids).clip(max=len(able) - 1)] != ids]):
            does = "hold f. Ask net.probed()" if task.probes else "can train"
            raise HookError(f"client {unable[0]} isn't one of those that {does}")
        return ids.astype(np.int64)

    def _tensor(self, what: str, value: object, is_weights: bool) -> Tensor:
        if not isinstance(value, Tensor):
            raise HookError(f"only tensors can be sent, and {what} is a {type(value).__name__}")
        if is_weights:
            value = shaped(f"{what} must be", value, self._net.x.shape).to(self._net.x.dtype)
        return value.detach()

    def _value(self, what: str, value: object, ids: Indices, is_weights: bool = False) -> Value:
        """Returns a tensor, or one for each of the clients."""
        if not isinstance(value, Mapping):
            return self._tensor(what, value, is_weights)
        self._refuse_naming_clients()
        if missing := [client for client in ids.tolist() if client not in value]:
            raise HookError(f"{what} is a dictionary by client, and has nothing for {missing[0]}")
        return {
            i: self._tensor(f"{what} for client {i}", value[i], is_weights) for i in ids.tolist()
        }

    def _points(self, task: Task, points: Vectors | None, x: Value | None) -> Vectors | None:
        """Returns the points that the task needs, unless they are x alone."""
        probe = self._trial.algorithm.probe
        unused = task.function == "train" and not (probe and (probe.helpers or probe.with_update))
        if points is None or unused:
            return None
        points = {
            name: self._tensor(f"the point {name!r}", point, is_weights=True)
            for name, point in named("the points", points).items()
        }
        if probe and len(points) > probe.points and self._trial.pipeline.is_private:
            raise InputError(
                f"algorithm: it probes at {len(points)} points, which privacy must know "
                f"beforehand. Give its Probe points={len(points)}"
            )
        at_x = isinstance(x, Tensor) and "x" in points and identity(points["x"]) == identity(x)
        return None if at_x and len(points) == 1 else points
