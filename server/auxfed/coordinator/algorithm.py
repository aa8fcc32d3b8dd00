"""Calls the algorithm's hooks on the coordinator, and checks what they return."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from torch import Tensor

from aux_opt import Vectors
from auxfed_client.workers.hook_memory import MemoryCheck, copied, same
from auxfed_client.workers.hooks import (
    Hooks,
    collected_names,
    is_built_in,
    named,
    named_tensors,
    shaped,
)
from auxfed_client.workers.job import Job
from auxfed_client.workers.messages import Update
from auxfed_common.errors import InputError

Result = TypeVar("Result")


class Received(Vectors):
    """What `aggregate` gets from the channels. It lacks "share" where that has no meaning."""

    def __missing__(self, name: str) -> NoReturn:
        if name != "share":
            raise KeyError(name)
        raise InputError(
            'cohort.sampling: the algorithm reads received["share"], but a cohort that is drawn by '
            "size is averaged equally, which can't keep a mean over all the clients' examples"
        )


class CoordinatorHooks:
    """The coordinator's hooks in the round that starts from x.

    A user's hooks get copies of their arguments, so that a round can be undone or replayed.
    """

    def __init__(self, job: Job, round: int, x: Tensor) -> None:
        self._job, self._algorithm, self._x = job, job.algorithm, x
        self._hooks = Hooks(job.algorithm, job.layout, job.seed, round)
        self._memory = MemoryCheck(job.algorithm, job.attributes)
        self._private = job.pipeline.is_private

    @property
    def recorded(self) -> Vectors:
        """What the hooks have added to the round's record."""
        return self._hooks.recorded

    def probe_at(self, state: Vectors) -> Vectors:
        """Returns the weights to take gradients at."""

        def call() -> Vectors:
            own_state, x = self._lent((state, self._x))
            points = named_tensors("the points", self._algorithm.probe_at(own_state, x))
            if not same((own_state, x), (state, self._x)):
                raise ValueError("it may not write to the state or to x")
            self._check_points(points)
            return points

        return self._run("probe_at", call)

    def broadcast(self, state: Vectors, g_f: Vectors) -> tuple[Vectors, Vectors]:
        """Returns the algorithm's new state, and its message."""

        def call() -> tuple[Vectors, Vectors]:
            own_state, x, target = self._lent((state, self._x, g_f))
            new_state, message = _pair(self._algorithm.broadcast(own_state, x, target))
            if not same(x, self._x):
                raise ValueError("it may not write to x. To move it, return a Δ from aggregate")
            return new_state, named_tensors("the message", message)

        return self._run("broadcast", call)

    def aggregate(
        self, state: Vectors, received: Vectors, update: Update
    ) -> tuple[Vectors, Tensor]:
        """Returns the algorithm's new state, and Δ."""

        def call() -> tuple[Vectors, Tensor]:
            new_state, delta = _pair(self._algorithm.aggregate(*self._lent((state, received))))
            return new_state, shaped("Δ must be", delta, self._x.shape).detach()

        losses = partial(self._losses, update)
        return self._run("aggregate", call, losses, update.changed_attributes)

    def _run(
        self,
        hook: str,
        call: Callable[[], Result],
        losses: Callable[[], dict[int, float]] | None = None,
        changed_by_clients: tuple[str, ...] = (),
    ) -> Result:
        def recording() -> tuple[Result, Vectors]:
            with self._hooks.running(hook, losses):
                result = call()
            return result, dict(self.recorded)

        result, _ = self._memory.run(recording, elsewhere=changed_by_clients)
        self._job.attributes.coordinators |= self._memory.changed
        return result

    def _lent(self, arguments: Result) -> Result:
        return arguments if is_built_in(self._algorithm) else copied(arguments)

    def _check_points(self, points: Vectors) -> None:
        probe = self._algorithm.probe
        assert probe
        for name, point in points.items():
            shaped(f"the point {name!r} must be", point, self._x.shape)
        if probe.with_update and "x" not in points:
            raise KeyError('a probe with_update gives the gradient at the point named "x"')
        if len(points) > probe.points and (self._private or self._job.probe_residuals):
            raise InputError(
                f"algorithm: it probes at {len(points)} points, which privacy and error feedback "
                f"must know beforehand. Give its Probe points={len(points)}"
            )

    def _losses(self, update: Update) -> dict[int, float]:
        if self._private:
            raise InputError("privacy: the algorithm reads context.losses, which no noise covers")
        losses = {client: loss for (client, _), loss in sorted(update.losses)}
        if len(losses) < len(update.losses) and collected_names(self._algorithm):
            raise InputError(
                "asynchrony: a client came twice, so context.losses, which has one loss for each "
                "client, wouldn't match the collected rows. Send steps.loss, and collect that too"
            )
        return losses


def _pair(returned: object) -> tuple[Vectors, Any]:
    """Returns what a hook returned, if that is the coordinator's state and one more thing."""
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError("the hook must return a pair, of which the first is the new state")
    return named("the new state, which is the first of the pair,", returned[0]), returned[1]
