"""The local steps of a group, as the algorithm's `train_client` takes them on each client."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from aux_opt import Correction, HookError
from aux_opt.interface.checks import named, shaped
from auxfed_client.engines.base import DenseSteps, Moves
from auxfed_client.engines.optimizers import LocalOptimizer
from auxfed_client.exchange.groups import Group
from auxfed_client.exchange.plain import PlainClient
from auxfed_client.exchange.sending import check_declared, keyed_values
from auxfed_client.hooks.memory import copied
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.model.personal import ClientModels
from auxfed_client.randomness import Purpose


def train_each(
    group: Group,
    models: ClientModels,
    buffers: ClientBuffers,
    correction: Correction,
    optimizer: LocalOptimizer,
) -> Moves:
    """Returns the outcome, and leaves the clients' new buffers in `buffers`."""
    worker, algorithm = group.worker, group.worker.trial.algorithm
    clients, values, recorded = [], [], list[dict[str, Tensor]]()
    y = group.x.new_empty(len(group.ids), worker.problem.layout.size)
    group.check_state()
    for place, (number, visit) in enumerate(group.visits):
        own = _of_one(optimizer, place), _one_row(correction, place)
        client = PlainClient(group, place, Purpose.STEPS, *own)
        hooks = replace(group.hooks, clients=[number], visit=visit, draws=None, recorded={})
        with hooks.running("train_client"), client.holding(models.of(place)) as model:
            returned = algorithm.train_client(model, client, client, copied(group.message))
            values.append(_checked_values(group, returned))
            trained = client.model()
            _finish(group, client, correction)
        y[place] = trained.weights
        for name, value in trained.buffers.items():
            if name in worker.plan.info.moving_buffers or not value.equal(buffers.of(place)[name]):
                buffers.store({name: value[None]}, slice(place, place + 1))
        clients.append(client)
        recorded.append(hooks.recorded)
    with group.hooks.errors("train_client"):
        group.hooks.recorded |= _joined("records", recorded, torch.cat)
        joined = _joined("channels", values, _rows)
    count = worker.tensor([max(1, client.steps or client.batches) for client in clients])
    mean = None
    if algorithm.needs_mean_gradient:
        mean = torch.stack([client.gradient_sum for client in clients]) / count[:, None]  # type: ignore[misc]
    steps = DenseSteps.of(count, mean, y, group.x, worker.problem.size)
    steps.known_loss = torch.stack([torch.stack(client.losses).mean() for client in clients])
    steps.values = joined
    return steps


def _finish(group: Group, client: PlainClient, correction: Correction) -> None:
    """Refuses what the hook has left unused, stores its state, and sees that it has a loss."""
    corrects = any(t is not None for t in (correction.offset, correction.first, correction.shift))
    corrects |= (correction.scale, correction.anchor, correction.proximal) != (1, 0, 0)
    if not client.steps and (corrects or group.worker.trial.algorithm.needs_mean_gradient):
        raise HookError("a Correction or a mean gradient needs the steps of client.step")
    if not (group.has_x or client.loaded or not group.worker.problem.size):
        raise HookError(
            "the exchange sent no x, so it must give the model weights with client.load"
        )
    client.keep_state()
    if not client.losses:  # it has a loss of its own, so ours is taken on its last batch
        batch = client.batch
        inputs, targets = (batch.inputs, batch.targets) if batch else next(iter(client))
        with torch.no_grad():
            client.loss(inputs, targets)


def _checked_values(group: Group, returned: object) -> dict[str, Any]:
    routes = group.worker.trial.pipeline.channels
    values = {} if returned is None else named("what it returns", returned)
    check_declared(values, routes)
    for name, value in values.items():
        if (route := routes[name]).keys:
            values[name] = {k: v.clone() for k, v in keyed_values(name, value, route).items()}
        else:
            values[name] = shaped(f"its {name!r} must be", value, route.shape).detach().clone()
    return values


def _rows(values: list[Any]) -> Any:
    return torch.stack(values) if isinstance(values[0], Tensor) else values


def _joined(what: str, each: list[dict[str, Any]], join: Callable[[Any], Any]) -> dict[str, Any]:
    if any(own.keys() != each[0].keys() for own in each):
        raise HookError(f"it must give the same {what} on every client")
    return {name: join([own[name] for own in each]) for name in each[0]}


def _of_one(optimizer: LocalOptimizer, place: int) -> LocalOptimizer:
    state = {name: rows[place:] for name, rows in optimizer.state.items()}
    return replace(optimizer, state=state, own=optimizer.own[place:])


def _one_row(correction: Correction, place: int) -> Correction:
    rows = {"offset": correction.offset, "first": correction.first, "shift": correction.shift}
    own: Any = {n: t[place % len(t)] for n, t in rows.items() if t is not None and t.ndim == 2}
    return replace(correction, **own)
