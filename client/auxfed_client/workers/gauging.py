"""The clients' side of `local.lr: auto`: how fast their gradients change, by secants."""

from collections.abc import Callable

import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.rows import DenseRows
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.model.personal import ClientModels
from auxfed_client.randomness import Purpose
from auxfed_client.workers.hooks import describe_place
from auxfed_client.workers.messages import Broadcast, Chunk, Sums, Visit, clients_of, visit_seeds
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import attributed_errors

GRADIENTS, SEARCHES = 5, 6
"""How many gradients a reading takes, and how many secants a search does."""
_FIRST_MOVE, _LEAP, _SOUGHT = 1e-3, 10.0, 0.25
"""The search's first move as a share of ‖x‖, its largest factor, and the η·L that it seeks."""

Gradient = Callable[[Tensor], Tensor]
"""From weights, to each client's gradient there on one batch."""


def gauge(worker: Worker, broadcast: Broadcast, chunk: Chunk) -> Sums:
    """Returns sums over the clients of what `_secants` measures."""
    worker.begin(training=True)
    visits, total = chunk.visits(broadcast.round), Sums()
    x, buffers = broadcast.x.to(worker.device), worker.receive(broadcast.buffers)
    for group in worker.engine.groups(len(visits)):
        with attributed_errors(
            describe_place(chunk.ids[group], broadcast.round, worker.job.data.names)
        ):
            models = worker.models(x, buffers, broadcast.first_personal, chunk.personal[group])
            total += Sums(_secants(worker, broadcast, visits[group], models))
    return total.on_host()


def _secants(
    worker: Worker, broadcast: Broadcast, visits: list[Visit], models: ClientModels
) -> Vectors:
    """Takes g = ∇h_i(x) and d = ∇h_i(x − Δ) − g on one batch, and g′ and d′ on another."""
    first = _gradient_on(worker, visits, models, 0)
    g, size = first(models.weights), worker.job.size
    lr = (
        g.new_full((len(g), 1), broadcast.lr)
        if broadcast.behind is not None
        else _search(first, models, g)
    )
    bend = first(models.weights - lr * g).sub_(g).div_(lr)
    sums = {"gradient": _squares(g), "bend": _squares(bend)}
    if broadcast.behind is None:
        return sums
    second = _gradient_on(worker, visits, models, 1)
    behind, other_g = models.with_shared(broadcast.behind.to(g.device)), second(models.weights)
    d, other_d = first(behind).sub_(g)[:, :size], second(behind).sub_(other_g)[:, :size]
    sums |= {
        "gradient_noise": _squares(other_g.sub_(g)) / 2,
        "change_noise": _squares(d - other_d) / 2,
    }
    mean = d.lerp_(other_d, 0.5)
    return sums | {"change": mean.sum(0), "squared_change": _squares(mean)}


def _gradient_on(worker: Worker, visits: list[Visit], models: ClientModels, batch: int) -> Gradient:
    job, seeds = worker.job, visit_seeds(worker.job.seed, Purpose.CURVATURE, visits, batch)
    indices = BatchIndices.seeded(
        job.gauge_sampler, job.helper.partition, clients_of(visits), seeds
    )
    step = next(worker.steps(job.helper, indices, models))
    return lambda at: worker.engine.gradient(at, step, models.client_buffers(len(visits)))[1]


def _squares(rows: Tensor) -> Tensor:
    return DenseRows(rows).norms().double().square().sum()


def _search(gradient: Gradient, models: ClientModels, g: Tensor) -> Tensor:
    """Returns for each client a step along −g over which g changes by about a quarter, [C, 1].

    A model may be flat where it starts and sharp nearby, which a short secant would miss.
    """
    length = g.norm(dim=1, keepdim=True).clamp(min=torch.finfo(g.dtype).eps)
    lr: Tensor = _FIRST_MOVE * models.weights.norm(dim=-1, keepdim=True).clamp(min=1) / length
    for _ in range(SEARCHES - 1):
        change = gradient(models.weights - lr * g).sub_(g).norm(dim=1, keepdim=True) / length
        lr = lr * (_SOUGHT / change).nan_to_num(0).clamp(1 / _LEAP, _LEAP)
    return lr
