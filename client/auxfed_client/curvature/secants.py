"""The clients' side of `local.lr: auto`: how fast their gradients change, by secants."""

from collections.abc import Callable

import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.rows import DenseRows
from auxfed_client.exchange.groups import Group
from auxfed_client.exchange.local import LocalSteps
from auxfed_client.exchange.oracle import StepOracle
from auxfed_client.model.personal import ClientModels
from auxfed_client.randomness import Purpose

_SEARCHES = 6
"""How many secants a search for the first step takes."""
_FIRST_MOVE, _LEAP, _SOUGHT = 1e-3, 10.0, 0.25
"""The search's first move as a share of ‖x‖, its largest factor, and the η·L that it seeks."""

Gradient = Callable[[Tensor], Tensor]
"""From weights, to each client's gradient there on one batch."""


def secants(message: Vectors, group: Group, local: LocalSteps) -> Vectors:
    """The task that takes g = ∇h_i(x) and d = ∇h_i(x − Δ) − g on one batch, and again on another.

    The message has x − Δ as "behind". Until there has been a Δ, clients search for a step instead.
    """
    models, size, first = group.models, len(local.x), _gradient_on(group, 0)
    g = first(models.weights)
    lr = g.new_full((len(g), 1), group.lr) if message else _search(first, models, g)
    sent = {
        "gradient": _squares(g),
        "curvature": _squares((first(models.weights - lr * g) - g) / lr),
    }
    if not message:
        return sent
    second, behind = _gradient_on(group, 1), models.with_shared(message["behind"])
    other_g = second(models.weights)
    d, other_d = (first(behind) - g)[:, :size], (second(behind) - other_g)[:, :size]
    sent |= {"gradient_noise": _squares(other_g - g) / 2, "change_noise": _squares(d - other_d) / 2}
    mean = d.lerp_(other_d, 0.5)
    return sent | {"change": mean, "squared_change": _squares(mean)}


def _gradient_on(group: Group, batch: int) -> Gradient:
    worker, helper = group.worker, group.worker.problem.helper
    sampler = worker.trial.step_sampler.taking(1)
    step = next(group.steps(helper, group.draw(sampler, helper, Purpose.CURVATURE, batch)))
    buffers = group.models.client_buffers(len(group.ids))
    return StepOracle(worker, group.costs, group.models, buffers, step, 0).gradient


def _squares(rows: Tensor) -> Tensor:
    return DenseRows(rows).norms().square()


def _search(gradient: Gradient, models: ClientModels, g: Tensor) -> Tensor:
    """Returns for each client a step along −g over which g changes by about a quarter, [C, 1].

    A model may be flat where it starts and sharp nearby, which a short secant would miss.
    """
    length = g.norm(dim=1, keepdim=True).clamp(min=torch.finfo(g.dtype).eps)
    lr: Tensor = _FIRST_MOVE * models.weights.norm(dim=-1, keepdim=True).clamp(min=1) / length
    for _ in range(_SEARCHES - 1):
        change = gradient(models.weights - lr * g).sub_(g).norm(dim=1, keepdim=True) / length
        lr = lr * (_SOUGHT / change).nan_to_num(0).clamp(1 / _LEAP, _LEAP)
    return lr
