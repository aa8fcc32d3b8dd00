"""The clients' side of the local steps. Each task is a pure function of its arguments."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from aux_opt import Clients, Correction, Vectors
from aux_opt.rows import DenseRows
from auxfed_client.engines.base import Moves
from auxfed_client.model.buffers import MergedBuffers, discounted, float_changes
from auxfed_client.randomness import Purpose
from auxfed_client.workers import uploading
from auxfed_client.workers.descents import Descents, Trained, checked_correction
from auxfed_client.workers.groups import Group, groups
from auxfed_client.workers.hook_draws import DrawWatch
from auxfed_client.workers.hook_memory import MemoryCheck, copied
from auxfed_client.workers.hooks import Hooks, describe_place, has_users_client_hooks, overrides
from auxfed_client.workers.job import OWN_MODEL, PERSONAL
from auxfed_client.workers.messages import (
    Broadcast,
    Chunk,
    Sent,
    Sums,
    Update,
    to_host,
    visit_seeds,
)
from auxfed_client.workers.pipeline import BUFFERS
from auxfed_client.workers.private import private_batches
from auxfed_client.workers.probing import probe_before_steps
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
    job, broadcast = worker.job, broadcast.completed(worker.job.shared_buffers)
    if not has_users_client_hooks(job.algorithm):
        return _train_groups(worker, broadcast, chunk, stored)
    memory = MemoryCheck(job.algorithm, job.attributes)
    task = partial(_train_with_users_hooks, worker, broadcast, chunk, stored)
    update, states = memory.run(task, elsewhere=broadcast.changed_attributes)
    return replace(update, changed_attributes=tuple(memory.changed)), states


def _train_with_users_hooks(
    worker: Worker, broadcast: Broadcast, chunk: Chunk, stored: Sequence[Tensor | None]
) -> tuple[Update, Tensor]:
    """Gives the hooks one client at a time, where the others in a group could reach its result.

    They would through shared random draws. Under client-level privacy no hook may even see them.
    """
    job, train = worker.job, partial(_train_groups, worker, broadcast, chunk, stored)
    if job.hooks_by_chunk:
        return train()
    draws = DrawWatch(worker.device)
    alone = job.pipeline.protects_clients or job.engine == "loop" or len(chunk.ids) == 1
    outcome = train(draws=draws, alone=alone)
    return train(draws=draws, alone=True) if draws.drew and not alone else outcome


def _train_groups(
    worker: Worker,
    broadcast: Broadcast,
    chunk: Chunk,
    stored: Sequence[Tensor | None],
    draws: DrawWatch | None = None,
    alone: bool = False,
) -> tuple[Update, Tensor]:
    worker.begin(training=True)
    job, algorithm, round = worker.job, worker.job.algorithm, broadcast.round
    states = worker.stack_states(len(chunk.ids), stored)
    sent, merged, recorded, widths = Sent(), MergedBuffers(), Sums(), job.stored_widths
    parts = states[:, : sum(widths.values())].split([*widths.values()], 1)
    figures = states.new_zeros(4 + len(chunk.ids))
    (loss, loss_weight, squared_moves, squared_offsets), each_loss = figures[:4], figures[4:]
    for group in groups(worker, broadcast, chunk, alone):
        ids, place, message = group.ids, group.place, group.sent.message
        message = copied(message) if has_users_client_hooks(algorithm) else message
        visit, names = group.visits[0][1], job.data.names
        hooks = Hooks(
            algorithm, job.layout, job.seed, round, ids, worker.device, visit, names, draws
        )
        weights = worker.tensor(chunk.weights[place])
        sender = Sender(job.seed, group.sent, group.visits, weights, names, group.discounts)
        with attributed_errors(describe_place(ids, round, names)):
            state = {name: part[place] for name, part in zip(widths, parts, strict=True)}
            trained, own = _models(worker, group, state, [r is not None for r in stored[place]])
            probed, gradients = probe_before_steps(worker, sender, trained.first, state)
            clients = _clients(worker, chunk, group, weights, state, gradients)
            with hooks.running("correct"):
                correction = checked_correction(
                    algorithm.correct(message, clients), len(ids), job.size
                )
            summary = uploading.summary(job, sender)
            local = Descents(
                worker, group.sent, group.visits, state, correction, trained, own, summary
            )
            if job.pipeline.examples:
                steps, losses, counts = _private_steps(worker, group, local, correction)
                sent += counts
            else:
                steps = _steps(hooks, message, clients, local)
                losses = steps.loss
            if broadcast.measure:
                squared_moves += steps.norms().square().sum()
                squared_offsets += _squared_offsets(correction.offset, len(ids))
            sent += probed + uploading.upload(job, hooks, sender, message, clients, steps, state)
            buffers = trained.buffers.only(broadcast.buffers)
            if group.staleness is not None:
                buffers = discounted(buffers, group.staleness > 0, group.discounts)
            if route := job.pipeline.buffers:
                sent += sender.send(BUFFERS, route, DenseRows(float_changes(buffers, states.dtype)))
            if job.has_personal_models:
                losses = losses.where(_store_models(worker, local, state), torch.nan)
        merged += MergedBuffers.of(buffers, weights)
        recorded += _weighted(hooks.recorded, chunk.weights[place])
        each_loss[place] = losses
        if job.pipeline.bounds_clients:  # a client that diverged spoils nothing, so is left out
            loss_weight += weights @ losses.isfinite().to(weights.dtype)
            losses = losses.nan_to_num(0, 0, 0)
        loss += weights @ losses
    sent, numbers = replace(sent, sums=sent.sums.on_host()), figures.tolist()
    merged = MergedBuffers(*map(to_host, vars(merged).values()))
    by_visit = tuple(zip(chunk.visits(round), numbers[4:], strict=True))
    return Update(sent, merged, *numbers[:4], by_visit, recorded), states.cpu()  # type: ignore[call-arg]


def _models(
    worker: Worker, group: Group, state: Vectors, visited: list[bool]
) -> tuple[Trained, Trained | None]:
    """Returns the model whose moves are sent, and the clients' own if they keep one."""
    x, buffers, clients = group.sent.x, group.sent.buffers, len(group.visits)
    kept = zip(state.get(PERSONAL, ()), visited, strict=False)
    personal = (row if seen else None for row, seen in kept)
    models = worker.models(x, buffers, group.sent.first_personal, personal)
    models = replace(models, own_buffers=models.own_buffers | group.stale_buffers)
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
        writes, steps = local.x._version, hooks.algorithm.take_steps(message, clients, local)
        if local.x._version != writes:
            raise ValueError("it wrote to local.x. To start elsewhere, give descend a `start`")
        if not isinstance(steps, Moves):
            raise TypeError(f"it must return what descend did, not {type(steps).__name__}")
    return steps


def _private_steps(
    worker: Worker, group: Group, local: Descents, correction: Correction
) -> tuple[Moves, Tensor, Sent]:
    """Takes DP-SGD's steps. Also returns the client's loss, and how often it clipped."""
    job, model = worker.job, local.sent.first.of(0)
    noised, batches = private_batches(worker, job.helper, group.sent, model, group.visits[0])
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


def _squared_offsets(offset: Tensor | None, clients: int) -> Tensor | float:
    if offset is None:
        return 0
    flat = offset.reshape(-1)
    return (flat @ flat) * (1 if offset.shape[:-1] == (clients,) else clients)


def _clients(
    worker: Worker, chunk: Chunk, group: Group, weights: Tensor, stored: Vectors, gradients: Vectors
) -> Clients:
    job, place, zeros = worker.job, group.place, torch.zeros_like(weights)
    return Clients(
        group.ids,
        weight=weights,
        share=worker.tensor(chunk.shares[place]),
        last_seen=torch.tensor(chunk.last_seen[place]).to(worker.device)[:, None],
        state={name: stored[name] for name in job.algorithm.client_state},
        gradients=gradients,
        seeds=visit_seeds(job.seed, Purpose.ALGORITHM, group.visits),
        round=group.sent.round,
        lr=group.sent.lr,
        staleness=(zeros if group.staleness is None else group.staleness)[:, None],
        discount=(zeros + 1 if group.discounts is None else group.discounts)[:, None],
    )
