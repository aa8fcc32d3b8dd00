"""The clients' side of the local steps. Each task is a pure function of its arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from aux_opt import Clients, Correction, Rows, Vectors
from aux_opt.rows import DenseRows
from auxfed_client.engines.base import Moves, Summary
from auxfed_client.model.buffers import MergedBuffers, float_changes
from auxfed_client.model.personal import ClientModels
from auxfed_client.randomness import Purpose, derive
from auxfed_client.workers.descents import Descents, Trained, checked_correction
from auxfed_client.workers.hooks import Hooks, declares_channels, describe_place, overrides
from auxfed_client.workers.job import OWN_MODEL, PERSONAL
from auxfed_client.workers.messages import Broadcast, Chunk, Sent, Sums, Update, to_host
from auxfed_client.workers.pipeline import BUFFERS, Route, residual_name
from auxfed_client.workers.private import private_batches
from auxfed_client.workers.probing import helper_gradients
from auxfed_client.workers.sending import Sender
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import attributed_errors


def train(worker: Worker, broadcast: Broadcast, chunk: Chunk) -> Update:
    """Takes the local steps of clients that store nothing."""
    return train_with_state(worker, broadcast, chunk, ())[0]


def train_with_state(
    worker: Worker, broadcast: Broadcast, chunk: Chunk, stored: Sequence[Tensor | None]
) -> tuple[Update, Tensor]:
    """Takes the local steps. Also returns the clients' new states, one in each row.

    A client's stored state is None on its first visit.
    """
    worker.begin(training=True)
    job, algorithm, round = worker.job, worker.job.algorithm, broadcast.round
    x, message = broadcast.x.to(worker.device, copy=True), worker.receive(broadcast.message)
    before, states = worker.receive(broadcast.buffers), worker.stack_states(len(chunk.ids), stored)
    sent, merged, recorded, widths = Sent(), MergedBuffers(), Sums(), job.stored_widths
    parts = states[:, : sum(widths.values())].split([*widths.values()], 1)
    figures = x.new_zeros(4 + len(chunk.ids))
    (loss, loss_weight, squared_moves, squared_offsets), each_loss = figures[:4], figures[4:]
    for group in (worker.loop if job.pipeline.examples else worker.engine).groups(len(chunk.ids)):
        ids = chunk.ids[group]
        hooks = Hooks(algorithm, job.layout, job.seed, round, ids, worker.device)
        with attributed_errors(describe_place(ids, round)):
            state = {name: part[group] for name, part in zip(widths, parts, strict=True)}
            visited = [row is not None for row in stored[group]]
            trained, own = _models(worker, broadcast, x, before, state, visited, len(ids))
            clients = _clients(worker, broadcast, chunk, group, state, trained.first)
            with hooks.running("correct"):
                correction = checked_correction(
                    algorithm.correct(message, clients), len(ids), len(x)
                )
            summary = _summary(worker, broadcast, clients.weight)
            local = Descents(worker, broadcast, ids, state, correction, trained, own, summary)
            if job.pipeline.examples:
                steps, losses, counts = _private_steps(worker, broadcast, ids[0], local, correction)
                sent += counts
            else:
                steps = _steps(hooks, message, clients, local)
                losses = steps.loss
            if broadcast.measure:
                squared_moves += steps.norms().square().sum()
                squared_offsets += _squared_offsets(correction.offset, len(ids))
            sender = Sender(job.seed, broadcast, ids, clients.weight)
            sent += _upload(worker, hooks, sender, message, clients, steps, state)
            buffers = trained.buffers.only(before)
            if route := job.pipeline.buffers:
                sent += sender.send(BUFFERS, route, DenseRows(float_changes(buffers, x.dtype)))
            if job.has_personal_models:
                losses = losses.where(_store_models(worker, local, state), torch.nan)
        merged += MergedBuffers.of(buffers, clients.weight)
        recorded += _weighted(hooks.recorded, chunk.weights[group])
        each_loss[group] = losses
        if job.pipeline.bounds_clients:  # a client that diverged spoils nothing, so is left out
            loss_weight += clients.weight @ losses.isfinite().to(x.dtype)
            losses = losses.nan_to_num(0, 0, 0)
        loss += clients.weight @ losses
    sent, numbers = replace(sent, sums=sent.sums.on_host()), figures.tolist()
    merged = MergedBuffers(to_host(merged.values), to_host(merged.changed))
    by_client = tuple(zip(chunk.ids, numbers[4:], strict=True))
    return Update(sent, merged, *numbers[:4], by_client, recorded), states.cpu()  # type: ignore[call-arg]


def _models(
    worker: Worker,
    broadcast: Broadcast,
    x: Tensor,
    buffers: Vectors,
    state: Vectors,
    visited: list[bool],
    clients: int,
) -> tuple[Trained, Trained | None]:
    """Returns the model whose moves are sent, and the clients' own if they keep one."""
    kept = zip(state.get(PERSONAL, ()), visited, strict=False)
    personal = (row if seen else None for row, seen in kept)
    models = worker.models(x, buffers, broadcast.first_personal, personal)
    sent, packing = Trained(x, models, models.client_buffers(clients)), worker.job.own_model
    if OWN_MODEL not in state:
        return sent, None
    seen = torch.tensor(visited).to(worker.device)[:, None]
    rows = state[OWN_MODEL].where(seen, packing.pack(models, clients))
    own = packing.unpack(rows, x[:0], buffers)
    return sent, Trained(x, own, own.client_buffers(clients))


def _store_models(worker: Worker, local: Descents, state: Vectors) -> Tensor:
    """Stores what the clients keep of their models. Returns whose weights are still finite."""
    job, finite = worker.job, []
    kept = [(PERSONAL, job.personal, local.sent.personal())] if PERSONAL in state else []
    kept += [(OWN_MODEL, job.own_model, local.own.now())] if local.own else []
    for name, packing, models in kept:
        rows = state[name].copy_(packing.pack(models, len(state[name])))
        finite.append(rows[:, : packing.weights].isfinite().all(1))
    return torch.stack(finite).all(0)


def _steps(hooks: Hooks, message: Vectors, clients: Clients, local: Descents) -> Moves:
    if not overrides(hooks.algorithm, "take_steps"):
        return local.descend()
    with hooks.running("take_steps"):
        steps = hooks.algorithm.take_steps(message, clients, local)
        if not isinstance(steps, Moves):
            raise TypeError(f"it must return what descend did, not {type(steps).__name__}")
    return steps


def _private_steps(
    worker: Worker, broadcast: Broadcast, client: int, local: Descents, correction: Correction
) -> tuple[Moves, Tensor, Sent]:
    """Takes DP-SGD's steps. Also returns the client's loss, and how often it clipped."""
    job, model = worker.job, local.sent.first.of(0)
    noised, batches = private_batches(worker, job.helper, broadcast, model, client)
    local.sent.steps, loss = noised.train(
        model.weights, batches, correction, local.optimizer(), job.algorithm.needs_mean_gradient
    )
    return (
        local.sent.steps,
        loss,
        Sent(rows_within=int(noised.within), rows_checked=noised.examples),
    )


def _weighted(recorded: Vectors, weights: list[float]) -> Sums:
    sums = {}
    for name, values in recorded.items():
        p = values.new_tensor(weights)
        sums[name] = torch.stack([p @ values, p.sum()])
    return Sums(sums)


def _upload(
    worker: Worker,
    hooks: Hooks,
    sender: Sender,
    message: Vectors,
    clients: Clients,
    steps: Moves,
    state: Vectors,
) -> Sent:
    """Returns what the algorithm has these clients send, and stores their new states."""
    job, algorithm, routes = worker.job, worker.job.algorithm, worker.job.pipeline.channels
    rows: dict[str, Rows] = {"delta": steps}
    sent = Sent()
    with hooks.running("send" if routes else "upload"):
        if not routes:
            upload = Sums(algorithm.upload(message, clients, steps)).copied()
            sent = Sent(Sums(upload, algorithm.collected))
        elif declares_channels(algorithm):
            rows = _checked_rows(
                algorithm.send(message, clients, steps), routes, clients.weight, job.size
            )
        _keep_assigned(clients.state, state)
    for name, route in routes.items():
        sent += sender.send(name, route, rows[name], state.get(residual_name(name)))
    return sent


def _checked_rows(
    returned: Mapping[str, Rows | Tensor], routes: Mapping[str, Route], weights: Tensor, size: int
) -> dict[str, Rows]:
    """Returns what `send` returned, as rows that share no memory with the states, or raises."""
    if returned.keys() != routes.keys():
        raise KeyError(f"send must give the channels {sorted(routes)}, not {sorted(returned)}")
    rows = {}
    for name, value in returned.items():
        if isinstance(value, Rows) and (routes[name].size != size or routes[name].kind == "number"):
            value = value.dense()  # to see its width
        if not isinstance(value, Rows):
            shape = [len(weights), routes[name].size][: 1 if routes[name].kind == "number" else 2]
            if list(value.shape) != shape:
                raise ValueError(
                    f"send's {name!r} must have a row for each client, and so shape {shape}, not "
                    f"{list(value.shape)}"
                )
            value = DenseRows(value.to(weights.dtype, copy=True).reshape(len(weights), -1))
        rows[name] = value
    return rows


def _summary(worker: Worker, broadcast: Broadcast, weights: Tensor) -> Summary | None:
    """Returns a request for the sum of the moves, if nothing will look at any client's own."""
    algorithm, route = worker.job.algorithm, worker.job.pipeline.channels.get("delta")
    if declares_channels(algorithm) or algorithm.needs_mean_gradient or broadcast.attacking:
        return None
    if route is None or not route.only_sums or worker.job.personal.weights:
        return None
    if overrides(algorithm, "take_steps"):
        return None
    return Summary(weights, broadcast.measure, route.clip(broadcast.clip))


def _keep_assigned(assigned: Vectors, stored: Vectors) -> None:
    """Stores the tensors that a hook assigned. Each is read before any is overwritten."""
    if unknown := assigned.keys() - stored.keys():
        raise KeyError(f"{min(unknown)!r} isn't one of the algorithm's client_state")
    changed = {name: value for name, value in assigned.items() if value is not stored[name]}
    if len(changed) > 1:  # one may be what another is to replace
        changed = {name: value.clone() for name, value in changed.items()}
    for name, value in changed.items():
        stored[name].copy_(value)


def _squared_offsets(offset: Tensor | None, clients: int) -> Tensor | float:
    if offset is None:
        return 0
    flat = offset.reshape(-1)
    return (flat @ flat) * (1 if offset.shape[:-1] == (clients,) else clients)


def _clients(
    worker: Worker,
    broadcast: Broadcast,
    chunk: Chunk,
    group: slice,
    stored: Vectors,
    models: ClientModels,
) -> Clients:
    job, ids = worker.job, chunk.ids[group]
    needs_gradients = job.algorithm.probe and job.algorithm.probe.helpers
    return Clients(
        ids,
        weight=worker.tensor(chunk.weights[group]),
        share=worker.tensor(chunk.shares[group]),
        last_seen=torch.tensor(chunk.last_seen[group]).to(worker.device)[:, None],
        state={name: stored[name] for name in job.algorithm.client_state},
        gradients=helper_gradients(worker, broadcast, ids, models) if needs_gradients else {},
        seeds=[derive(job.seed, Purpose.ALGORITHM, broadcast.round, client) for client in ids],
        round=broadcast.round,
        lr=broadcast.lr,
    )
