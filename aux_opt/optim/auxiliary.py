"""AuxMOM and AuxMVR (Chayti and Karimireddy, "Optimization with Access to Auxiliary Information").

The equations work element by element, so each parameter goes through them on its own, flattened.
Its state is `m` in the shared form, or `m_i` with a row for each helper, and AuxMVR's `x_prev`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from aux_opt.algorithms.auxmom import momentum_
from aux_opt.algorithms.auxmvr import variance_reduced_
from aux_opt.optim.base import State, TwoLoops
from aux_opt.transforms import lookahead

Loss = Callable[[], Tensor]
"""Gives the loss on one fixed batch, at the current parameters, without calling `backward`."""

PerParameter = list[Tensor]
"""One tensor for each trainable parameter."""


class _Estimate(NamedTuple):
    """What a momentum follows, on this round's batches: g_f, or d_i with a row for each helper."""

    at_x: Tensor
    at_x_prev: Tensor | None


class _Auxiliary(TwoLoops, ABC):
    """The round that AuxMOM and AuxMVR share. They differ only in how they update the momentum."""

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        k: int = 10,
        a: float = 0.7,
        *,
        alpha: float = 1.0,
        form: Literal["per_client", "shared"] = "per_client",
        weight_decay: float = 0.0,
        average: bool = False,
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0 and 0 < a <= 1):
            raise ValueError("lr and weight_decay can't be negative, and a must be in (0, 1]")
        _check_form(form)
        own = {"lr": lr, "a": a, "form": form, "weight_decay": weight_decay}
        super().__init__(params, own | self._checked(k, alpha, average))

    @abstractmethod
    def _per_client_momentum(self, state: State, x: Tensor, d_i: _Estimate, a: float) -> Tensor:
        """Updates one parameter's state, and returns its m_i, with a row for each helper."""

    @abstractmethod
    def _shared_momentum(self, state: State, x: Tensor, g_f: _Estimate, a: float) -> Tensor:
        """Updates one parameter's state, and returns its m."""

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, target: Loss, *helpers: Iterator[Loss], weights: Sequence[float] | None = None
    ) -> Tensor:
        """Runs one round, and returns the target's loss at its start.

        Afterwards the parameters are the slow weights. If a loss raises, they are the old ones,
        but the momentum and the average may have moved.

        Args:
            target: f on this round's batch.
            helpers: For each helper, in the same order every round, an endless iterator of h on
                new batches. A round takes k of them, and in the per_client form one more first.
            weights: The helpers' weights in the average of their moves; equal by default.
        """
        shares = _normalized(weights, len(helpers))
        if len({(group["k"], group["form"]) for group in self.param_groups}) > 1:
            raise ValueError("k and form must be the same in all parameter groups")
        _check_form(self.param_groups[0]["form"])
        slow = [parameter.detach().flatten().clone() for parameter, _ in self._members()]
        end = slow
        try:
            loss, momenta = self._probe(slow, target, helpers)
            deltas = [torch.zeros_like(x) for x in slow]
            for i, (helper, p_i) in enumerate(zip(helpers, shares, strict=True)):
                fast = self._local_steps(slow, helper, [rows[i] for rows in momenta], p_i)
                for delta, y, x in zip(deltas, fast, slow, strict=True):
                    delta.add_(y - x, alpha=p_i)  # Δ = Σ p_i·(y_i − x)
            moves = zip(slow, deltas, self._members(), strict=True)
            end = [lookahead(x, delta, group["outer_alpha"]) for x, delta, (_, group) in moves]
        finally:
            self._load(end)
        return loss

    @property
    def _shared(self) -> bool:
        return bool(self.param_groups[0]["form"] == "shared")

    def _probe(
        self, slow: PerParameter, target: Loss, helpers: Sequence[Iterator[Loss]]
    ) -> tuple[Tensor, PerParameter]:
        """Updates the momentum. Returns the target's loss, and each helper's momentum."""
        states = [self.state[parameter] for parameter, _ in self._members()]
        if any("m_i" in state and len(state["m_i"]) != len(helpers) for state in states):
            raise ValueError("The per_client form needs the same helpers in every round")
        points = [slow]
        if any("x_prev" in state for state in states):
            previous = [state.get("x_prev", x) for state, x in zip(states, slow, strict=True)]
            points = [previous, slow]
        loss, of_target = self._gradients(target, points)
        probed = () if self._shared else helpers
        of_helpers = [self._gradients(_next(helper), points)[1] for helper in probed]

        def estimate(point: int, index: int) -> Tensor:
            g_f = of_target[point][index]
            if self._shared:
                return g_f
            g_i = torch.stack([gradients[point][index] for gradients in of_helpers])
            return g_f - g_i  # d_i

        momenta = []
        update = self._shared_momentum if self._shared else self._per_client_momentum
        for index, (_, group) in enumerate(self._members()):
            state, x = states[index], slow[index]
            at_x_prev = estimate(0, index) if "x_prev" in state else None
            m = update(state, x, _Estimate(estimate(-1, index), at_x_prev), group["a"])
            momenta.append(m.expand(len(helpers), len(x)))
        return loss, momenta

    def _local_steps(
        self, slow: PerParameter, helper: Iterator[Loss], momentum: PerParameter, p_i: float
    ) -> PerParameter:
        """Takes k corrected steps on one helper from y = x, and returns y."""
        fast, groups = [x.clone() for x in slow], [group for _, group in self._members()]
        for _ in range(groups[0]["k"]):
            if self._shared:
                _, (at_x, at_y) = self._gradients(_next(helper), [slow, fast])
                for y, h_y, h_x, m, group in zip(fast, at_y, at_x, momentum, groups, strict=True):
                    y -= group["lr"] * (h_y - h_x + m)  # y ← y − η·(∇h_i(y) − ∇h_i(x) + m)
            else:
                _, (at_y,) = self._gradients(_next(helper), [fast])
                for y, h_y, m_i, group in zip(fast, at_y, momentum, groups, strict=True):
                    y -= group["lr"] * (h_y + m_i)  # y ← y − η·(∇h_i(y) + m_i)
            self._add_to_average(p_i)  # the parameters still hold the y that the step left from
        return fast

    def _gradients(
        self, loss: Loss, points: list[PerParameter]
    ) -> tuple[Tensor, list[PerParameter]]:
        """Returns the loss at the last point, and the gradient at each, with the weight decay.

        All the evaluations share one dropout mask. The parameters are left at the last point.
        """
        parameters, groups = zip(*self._members(), strict=True)
        gpus, found = {p.device.index for p in parameters if p.is_cuda}, []
        for point in points:
            self._load(point)
            with torch.random.fork_rng(gpus, enabled=point is not points[-1]), torch.enable_grad():
                value = loss()
                raw = torch.autograd.grad(value, parameters, materialize_grads=True)
            decayed = zip(raw, point, groups, strict=True)
            found.append([g.to_dense().flatten() + h["weight_decay"] * w for g, w, h in decayed])
        return value.detach(), found

    def _load(self, point: PerParameter) -> None:
        """Copies a point into the parameters."""
        for (parameter, _), value in zip(self._members(), point, strict=True):
            parameter.copy_(value.view(parameter.shape))


class AuxMOM(_Auxiliary):
    """An optimizer whose round is one gradient of a target f, and k steps on each helper h_i.

    x is the slow weights, g_f = ∇f(x) and g_i = ∇h_i(x), each on one batch. A round updates the
    momentum, and then every helper takes k steps from y_i = x, each on a new batch:

        per_client   m_i ← (1 − a)·m_i + a·(g_f − g_i)
                     y_i ← y_i − η·(∇h_i(y_i) + m_i)

        shared       m ← (1 − a)·m + a·g_f
                     y_i ← y_i − η·(∇h_i(y_i) − ∇h_i(x) + m)

    It ends with x ← x + α·Σ p_i·(y_i − x), where p_i is helper i's share of `step`'s weights.
    The first round sets m_i = g_f − g_i, or m = g_f.

    Args:
        params: The parameters, or groups of them. Frozen ones take no part.
        lr: η, the size of a step on a helper.
        k: The steps on each helper in a round. It is the same in all groups.
        a: The weight of this round's gradients in the momentum, in (0, 1]. At 1 the past has none.
        alpha: α, the size of the outer step. The groups hold it as "outer_alpha".
        form: "per_client" keeps a momentum for each helper, so the helpers can't change. "shared"
            keeps one, and takes two gradients in each step. It is the same in all groups.
        weight_decay: λ, which adds λ/2·‖w‖² to f and to every h_i.
        average: Whether to keep the mean of the fast iterates, for `averaged_weights`.

    >>> w = torch.zeros((), requires_grad=True)
    >>> optimizer = AuxMOM([w], lr=0.1, k=10, a=1)
    >>> helper = iter(lambda: (lambda: (w + 5) ** 2), None)  # its own minimum is at −5
    >>> for _ in range(20):
    ...     loss = optimizer.step(lambda: (w - 3) ** 2, helper)
    >>> round(w.item(), 4)
    3.0
    """

    def _per_client_momentum(self, state: State, x: Tensor, d_i: _Estimate, a: float) -> Tensor:
        """Returns m_i ← (1 − a)·m_i + a·d_i(x). At a = 1 it isn't stored."""
        if a == 1:
            return d_i.at_x
        state["m_i"] = _moving_average(state.get("m_i"), d_i.at_x, x.new_full((), a))
        return state["m_i"]

    def _shared_momentum(self, state: State, x: Tensor, g_f: _Estimate, a: float) -> Tensor:
        """Returns m ← (1 − a)·m + a·g_f(x)."""
        state["m"] = _moving_average(state.get("m"), g_f.at_x, a)
        return state["m"]


class AuxMVR(_Auxiliary):
    """AuxMOM with a variance-reduced momentum, for which it evaluates each probed loss twice.

    x is the slow weights, and x_prev the last round's. g_f = ∇f and d_i = ∇f − ∇h_i are taken at
    both, on this round's batches. A round updates the momentum, and then every helper h_i takes k
    steps from y_i = x, each on a new batch:

        per_client   m_i ← d_i(x) + (1 − a)·(m_i − d_i(x_prev))
                     y_i ← y_i − η·(∇h_i(y_i) + m_i)

        shared       m ← g_f(x) + (1 − a)·(m − g_f(x_prev))
                     y_i ← y_i − η·(∇h_i(y_i) − ∇h_i(x) + m)

    It ends with x ← x + α·Σ p_i·(y_i − x), where p_i is helper i's share of `step`'s weights.
    The first round sets m_i = d_i(x), or m = g_f(x).

    Args:
        params: The parameters, or groups of them. Frozen ones take no part.
        lr: η, the size of a step on a helper.
        k: The steps on each helper in a round. It is the same in all groups.
        a: The share of the momentum's error that a round forgets, in (0, 1]. At 1 this is AuxMOM.
        alpha: α, the size of the outer step. The groups hold it as "outer_alpha".
        form: "per_client" keeps a momentum for each helper, so the helpers can't change. "shared"
            keeps one, and takes two gradients in each step. It is the same in all groups.
        weight_decay: λ, which adds λ/2·‖w‖² to f and to every h_i.
        average: Whether to keep the mean of the fast iterates, for `averaged_weights`.

    >>> w = torch.zeros((), requires_grad=True)
    >>> optimizer = AuxMVR([w], lr=0.1, k=10, a=0.1)  # exact gradients: no lag at any a
    >>> helper = iter(lambda: (lambda: (w + 5) ** 2), None)
    >>> for _ in range(20):
    ...     loss = optimizer.step(lambda: (w - 3) ** 2, helper)
    >>> round(w.item(), 4)
    3.0
    """

    def _per_client_momentum(self, state: State, x: Tensor, d_i: _Estimate, a: float) -> Tensor:
        """Returns m_i ← d_i(x) + (1 − a)·(m_i − d_i(x_prev)). Without x_prev it is AuxMOM's."""
        _keep_x_prev(state, x, a)
        if "m_i" in state and d_i.at_x_prev is not None:
            keep = x.new_full((), 1 - a)
            state["m_i"] = variance_reduced_(state["m_i"].clone(), d_i.at_x, d_i.at_x_prev, keep)
        elif a < 1:
            state["m_i"] = _moving_average(state.get("m_i"), d_i.at_x, x.new_full((), a))
        else:
            return d_i.at_x
        return state["m_i"]

    def _shared_momentum(self, state: State, x: Tensor, g_f: _Estimate, a: float) -> Tensor:
        """Returns m ← g_f(x) + (1 − a)·(m − g_f(x_prev)). At a = 1 it isn't stored."""
        _keep_x_prev(state, x, a)
        m = state.pop("m", None)
        if m is None or g_f.at_x_prev is None:
            m = g_f.at_x
        else:
            m = variance_reduced_(m.clone(), g_f.at_x, g_f.at_x_prev, 1 - a)
        if a < 1:
            state["m"] = m
        return m


def _moving_average(m: Tensor | None, estimate: Tensor, a: float | Tensor) -> Tensor:
    """Returns (1 − a)·m + a·estimate, or the estimate if there is no m yet.

    The per_client forms pass `a` in the weights' dtype, so that it rounds as the simulator's does.
    """
    return estimate if m is None else momentum_(m.clone(), estimate, a)


def _keep_x_prev(state: State, x: Tensor, a: float) -> None:
    """Stores x for the next round's second probe, which a = 1 doesn't need."""
    if a < 1:
        state["x_prev"] = x
    else:
        state.pop("x_prev", None)


def _normalized(weights: Sequence[float] | None, count: int) -> list[float]:
    """Returns the p_i of `count` helpers, which sum to one."""
    given = [1.0] * count if weights is None else list(weights)
    if not count or len(given) != count or min(given) < 0 or not sum(given) > 0:
        raise ValueError("step needs a helper or more, and a weight of 0 or more for each")
    return [weight / sum(given) for weight in given]


def _check_form(form: str) -> None:
    if form not in ("per_client", "shared"):
        raise ValueError(f"form is per_client or shared, not {form!r}")


def _next(helper: Iterator[Loss]) -> Loss:
    if (loss := next(helper, None)) is None:
        raise ValueError("A helper has run out of batches. Make its iterator endless")
    return loss
