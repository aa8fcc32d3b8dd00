"""The clients' side of the local steps. Each task is a pure function of its arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from aux_opt import Clients, Correction, Rows, Vectors
from aux_opt.rows import DenseRows
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.engines.base import LocalTraining, Moves, Summary
from auxfed_client.engines.optimizers import LocalOptimizer, state_widths
from auxfed_client.model.buffers import ClientBuffers, MergedBuffers, float_changes
from auxfed_client.randomness import Purpose, derive
from auxfed_client.workers.hooks import declares_channels, describe_place, running_hook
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
    sent, merged, widths = Sent(), MergedBuffers(), job.stored_widths
    parts = states[:, : sum(widths.values())].split([*widths.values()], 1)
    loss, loss_weight, squared_moves, squared_offsets = figures = x.new_zeros(4)
    for group in (worker.loop if job.pipeline.examples else worker.engine).groups(len(chunk.ids)):
        ids = chunk.ids[group]
        with attributed_errors(describe_place(ids, round)):
            state = {name: part[group] for name, part in zip(widths, parts, strict=True)}
            clients = _clients(worker, broadcast, chunk, group, state)
            with running_hook(algorithm, "correct", job.seed, round, ids, worker.device):
                correction = _checked(algorithm.correct(message, clients), len(ids), len(x))
            buffers = ClientBuffers(before, len(ids))
            optimizer = _optimizer(worker, broadcast.lr, state, len(ids))
            if job.pipeline.examples:
                noised, batches = private_batches(worker, job.helper, broadcast, before, ids[0])
                steps, losses = noised.train(
                    x, batches, correction, optimizer, algorithm.needs_mean_gradient
                )
                sent += Sent(rows_within=int(noised.within), rows_checked=noised.examples)
            else:
                training = _local_training(
                    worker, broadcast, x, buffers, clients, correction, optimizer
                )
                steps, losses = worker.engine.train(training)
            if broadcast.measure:
                squared_moves += steps.norms().square().sum()
                squared_offsets += _squared_offsets(correction.offset, len(ids))
            sender = Sender(job.seed, broadcast, ids, clients.weight)
            sent += _upload(worker, sender, message, clients, steps, state)
            if route := job.pipeline.buffers:
                sent += sender.send(BUFFERS, route, DenseRows(float_changes(buffers, x.dtype)))
        merged += MergedBuffers.of(buffers, clients.weight)
        if job.pipeline.bounds_clients:  # a client that diverged spoils nothing, so is left out
            loss_weight += clients.weight @ losses.isfinite().to(x.dtype)
            losses = losses.nan_to_num(0, 0, 0)
        loss += clients.weight @ losses
    sent = replace(sent, sums=sent.sums.on_host())
    merged = MergedBuffers(to_host(merged.values), to_host(merged.changed))
    return Update(sent, merged, *figures.tolist()), states.cpu()


def _upload(
    worker: Worker, sender: Sender, message: Vectors, clients: Clients, steps: Moves, state: Vectors
) -> Sent:
    """Returns what the algorithm has these clients send, and stores their new states."""
    job, algorithm, routes = worker.job, worker.job.algorithm, worker.job.pipeline.channels
    rows: dict[str, Rows] = {"delta": steps}
    sent, place = Sent(), (job.seed, clients.round, clients.ids, worker.device)
    with running_hook(algorithm, "send" if routes else "upload", *place):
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


def _checked(correction: Correction, clients: int, size: int) -> Correction:
    """Returns what `correct` returned, in a form that every engine can use, or raises."""
    if not isinstance(correction, Correction):
        raise TypeError(f"correct must return a Correction, not {type(correction).__name__}")
    offset, first = correction.offset, correction.first
    if offset is not None and offset.shape not in ((size,), (clients, size)):
        offset = offset.expand(clients, size).contiguous()
    if first is not None and first.shape[-1:] != (size,):
        first = first.expand(size).contiguous()
    factors: Any = {n: float(getattr(correction, n)) for n in ("scale", "anchor", "proximal")}
    return replace(correction, offset=offset, first=first, **factors)


def _local_training(
    worker: Worker,
    broadcast: Broadcast,
    x: Tensor,
    buffers: ClientBuffers,
    clients: Clients,
    correction: Correction,
    optimizer: LocalOptimizer,
) -> LocalTraining:
    job, keys = worker.job, (worker.job.seed, Purpose.STEPS, broadcast.round)
    indices = BatchIndices.draw(job.step_sampler, job.helper.partition, clients.ids, *keys)
    return LocalTraining(
        x,
        buffers,
        worker.steps(job.helper, indices, x, buffers.start, broadcast.attacking),
        count=worker.tensor(indices.counts),
        examples=int(indices.sizes.max(axis=1).sum()),
        correction=correction,
        optimizer=optimizer,
        needs_mean_gradient=job.algorithm.needs_mean_gradient,
        summary=_summary(worker, broadcast, clients.weight),
        on_step=worker.on_step,
    )


def _summary(worker: Worker, broadcast: Broadcast, weights: Tensor) -> Summary | None:
    """Returns a request for the sum of the moves, if nothing will look at any client's own."""
    algorithm, route = worker.job.algorithm, worker.job.pipeline.channels.get("delta")
    if declares_channels(algorithm) or algorithm.needs_mean_gradient or broadcast.attacking:
        return None
    if route is None or not route.only_sums:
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
    worker: Worker, broadcast: Broadcast, chunk: Chunk, group: slice, stored: Vectors
) -> Clients:
    job, ids = worker.job, chunk.ids[group]
    needs_gradients = job.algorithm.probe and job.algorithm.probe.helpers
    return Clients(
        ids,
        weight=worker.tensor(chunk.weights[group]),
        share=worker.tensor(chunk.shares[group]),
        last_seen=torch.tensor(chunk.last_seen[group]).to(worker.device)[:, None],
        state={name: stored[name] for name in job.algorithm.client_state},
        gradients=helper_gradients(worker, broadcast, ids) if needs_gradients else {},
        seeds=[derive(job.seed, Purpose.ALGORITHM, broadcast.round, client) for client in ids],
        round=broadcast.round,
        lr=broadcast.lr,
    )


def _optimizer(worker: Worker, lr: float, stored: Vectors, clients: int) -> LocalOptimizer:
    job = worker.job
    state = {
        name: stored[name]
        if name in stored
        else torch.zeros(clients, width, dtype=job.model.dtype, device=worker.device)
        for name, width in state_widths(job.local, job.size).items()
    }
    return LocalOptimizer(job.local, lr, state)
