"""AuxMOM and AuxMVR, driven through the same hooks that the simulator calls.

The hooks work element by element, so each parameter goes through them on its own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from aux_opt.algorithms import ALGORITHMS, load
from aux_opt.algorithms.base import Algorithm, Clients, Correction, Vectors
from aux_opt.optim.base import TwoLoops
from aux_opt.outer import lookahead

Loss = Callable[[], Tensor]
"""Gives the loss on one fixed batch, at the current parameters, without calling `backward`."""


class _Auxiliary(TwoLoops):
    _name: ClassVar[str]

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
        if f"{self._name}/{form}" not in ALGORITHMS:
            raise ValueError(f"form is per_client or shared, not {form!r}")
        own = {"lr": lr, "a": a, "form": form, "weight_decay": weight_decay}
        super().__init__(params, own | self._checked(k, alpha, average))

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, target: Loss, *helpers: Iterator[Loss], weights: Sequence[float] | None = None
    ) -> Tensor:
        """One round, after which the parameters are the slow weights. Gives the target's loss.

        Args:
            target: f on this round's batch.
            helpers: For each helper, in the same order every round, an endless iterator of h on
                new batches. A round takes k of them, and in the per_client form one more first.
            weights: The helpers' weights in the average of their moves; equal by default.
        """
        shares = [1.0] * len(helpers) if weights is None else list(weights)
        if not helpers or len(shares) != len(helpers) or min(shares) < 0 or not sum(shares) > 0:
            raise ValueError("step needs a helper or more, and a weight of 0 or more for each")
        if len({(group["k"], group["form"]) for group in self.param_groups}) > 1:
            raise ValueError("k and form must be the same in all parameter groups")
        slow = [parameter.detach().flatten().clone() for parameter, _ in self._members()]
        end = slow
        try:
            loss, corrections = self._probe(slow, target, helpers)
            deltas = [torch.zeros_like(x) for x in slow]
            for index, (helper, share) in enumerate(zip(helpers, shares, strict=True)):
                own = [_for_helper(correction, index) for correction in corrections]
                fast = self._descend(slow, helper, own, share / sum(shares))
                for delta, y, x in zip(deltas, fast, slow, strict=True):
                    delta.add_(y - x, alpha=share / sum(shares))
            moves = zip(slow, deltas, self._members(), strict=True)
            end = [lookahead(x, delta, group["outer_alpha"]) for x, delta, (_, group) in moves]
        finally:
            self._load(end)
        return loss

    def _probe(
        self, slow: list[Tensor], target: Loss, helpers: Sequence[Iterator[Loss]]
    ) -> tuple[Tensor, list[Correction]]:
        """Refreshes the momentum. Gives the target's loss, and each parameter's correction."""
        members = self._members()
        kinds: list[Any] = [load(self._name, group["form"]) for _, group in members]
        algorithms: list[Algorithm] = [
            k(g["a"], probe_batch_size=1) for k, (_, g) in zip(kinds, members, strict=True)
        ]
        states = [self.state[parameter] for parameter, _ in members]
        asked = [
            algorithm.probe_at(state.get("coordinator", {}), x)
            for algorithm, state, x in zip(algorithms, states, slow, strict=True)
        ]
        names = sorted({name for own in asked for name in own}, key=lambda name: name == "x")
        points = [[own.get(name, own["x"]) for own in asked] for name in names]
        loss, g_f = self._gradients(target, points)
        probed = helpers if algorithms[0].probe and algorithms[0].probe.helpers else []
        g_h = [self._gradients(_next(helper), points)[1] for helper in probed]

        corrections = []
        for place, (algorithm, state, x) in enumerate(zip(algorithms, states, slow, strict=True)):
            wanted = [(at, name) for at, name in enumerate(names) if name in asked[place]]
            of_f = {name: g_f[at][place] for at, name in wanted}
            of_h = {name: torch.stack([g[at][place] for g in g_h]) for at, name in wanted if g_h}
            clients = _clients(algorithm, state, x, len(helpers), of_h)
            state["coordinator"], message = algorithm.broadcast(
                state.get("coordinator", {}), x, of_f
            )
            corrections.append(algorithm.correct(message, clients))
        return loss, corrections

    def _descend(
        self, slow: list[Tensor], helper: Iterator[Loss], own: list[Correction], share: float
    ) -> list[Tensor]:
        fast, groups = [x.clone() for x in slow], [group for _, group in self._members()]
        for _ in range(groups[0]["k"]):
            points = [slow, fast] if own[0].anchor else [fast]
            gradients = self._gradients(_next(helper), points)[1]
            self._note_iterate(share)
            for place, (y, x, correction) in enumerate(zip(fast, slow, own, strict=True)):
                at_x = gradients[0][place] if correction.anchor else None
                y -= groups[place]["lr"] * correction.apply_(gradients[-1][place], at_x, y, x)
        return fast

    def _gradients(
        self, loss: Loss, points: list[list[Tensor]]
    ) -> tuple[Tensor, list[list[Tensor]]]:
        """The loss at the last point, and the gradients at each, all with one dropout mask."""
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

    def _load(self, point: list[Tensor]) -> None:
        for (parameter, _), value in zip(self._members(), point, strict=True):
            parameter.copy_(value.view(parameter.shape))


def _next(helper: Iterator[Loss]) -> Loss:
    if (loss := next(helper, None)) is None:
        raise ValueError("A helper has run out of batches. Make its iterator endless")
    return loss


def _for_helper(correction: Correction, index: int) -> Correction:
    offset = correction.offset
    return (
        replace(correction, offset=offset[index])
        if offset is not None and offset.ndim > 1
        else correction
    )


def _clients(
    algorithm: Algorithm, state: dict[str, Any], x: Tensor, count: int, gradients: Vectors
) -> Clients:
    """The helpers, as clients that take part in every round."""
    seen = bool(state.get("helpers"))
    if not seen:
        state["helpers"] = {name: x.new_zeros(count, len(x)) for name in algorithm.client_state}
    if any(len(rows) != count for rows in state["helpers"].values()):
        raise ValueError("The per_client form needs the same helpers in every round")
    equal = x.new_full((count,), 1 / count)
    last_seen = torch.full((count, 1), int(seen), device=x.device)
    return Clients([*range(count)], equal, equal, last_seen, state["helpers"], gradients, seeds=[])


class AuxMOM(_Auxiliary):
    """Takes one gradient of a target f in each round, and k corrected steps on each helper h.

    >>> w = torch.zeros((), requires_grad=True)
    >>> optimizer = AuxMOM([w], lr=0.1, k=10, a=1)
    >>> helper = iter(lambda: (lambda: (w + 5) ** 2), None)  # its own minimum is at −5
    >>> for _ in range(20):
    ...     loss = optimizer.step(lambda: (w - 3) ** 2, helper)
    >>> round(w.item(), 4)
    3.0
    """

    _name = "auxmom"


class AuxMVR(_Auxiliary):
    """AuxMOM with a variance-reduced momentum. It evaluates each probed loss twice."""

    _name = "auxmvr"
