"""The clients' side of a round's two exchanges. Both are pure functions of their arguments."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from operator import add
from typing import Any

import torch
from torch import Tensor

from aux_opt import Algorithm, Clients, Correction, Vectors
from auxfed_client.data.batches import Step
from auxfed_client.data.objective import Objective
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.engines.base import LocalTraining, Summary, squared_norm
from auxfed_client.engines.optimizers import LocalOptimizer, state_widths
from auxfed_client.model.buffers import ClientBuffers, MergedBuffers
from auxfed_client.randomness import Purpose, derive
from auxfed_client.workers.hooks import describe_place, running_hook
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import attributed_errors


@dataclass(frozen=True)
class Broadcast:
    """What every client of a round is sent."""

    round: int
    x: Tensor
    buffers: Vectors
    points: Vectors
    """Where to probe."""
    message: Vectors = field(default_factory=dict)
    lr: float = 0.0
    measure: bool = False
    """Whether the sizes of the clients' moves and corrections are wanted."""


@dataclass(frozen=True)
class Chunk:
    """Clients that are advanced together, the largest first."""

    ids: list[int]
    weights: list[float]
    """p_i. This and the rest are as in `aux_opt.Clients`."""
    shares: list[float] = field(default_factory=list)
    last_seen: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Sums:
    """Vectors that add up by name. The `collected` names keep every row instead."""

    vectors: Vectors = field(default_factory=dict)
    collected: Collection[str] = ()

    def __add__(self, other: "Sums") -> "Sums":
        joined = self.vectors | other.vectors
        for name in self.vectors.keys() & other.vectors.keys():
            parts = self.vectors[name], other.vectors[name]
            joined[name] = torch.cat(parts) if name in other.collected else torch.add(*parts)
        return Sums(joined, other.collected)

    def on_host(self) -> "Sums":
        return Sums(_to_host(self.vectors), self.collected)

    def copied(self) -> Vectors:
        return {name: value.clone() for name, value in self.vectors.items()}


@dataclass(frozen=True)
class Update:
    """What some clients send back after their steps."""

    upload: Sums
    buffers: MergedBuffers
    loss: float
    """Σ p_i·(client i's mean loss over its steps)."""
    squared_moves: float
    """Σ‖y_i − x‖², if it was to be measured."""
    squared_offsets: float

    def __add__(self, other: "Update") -> "Update":
        return Update(*map(add, vars(self).values(), vars(other).values()))


def probe(worker: Worker, broadcast: Broadcast, chunk: Chunk) -> Sums:
    """Returns Σ p_i·g_i over the chunk, at each of the broadcast's points."""
    points, sums = worker.receive(broadcast.points), Sums()
    worker.begin(training=True)
    target, engine, before = worker.job.target, worker.engine, worker.receive(broadcast.buffers)
    for group in engine.groups(len(chunk.ids)):
        ids, weights = chunk.ids[group], worker.tensor(chunk.weights[group])
        with attributed_errors(describe_place(ids, broadcast.round)):
            step = _probe_step(worker, target, broadcast, ids)
            buffers = ClientBuffers(before, len(ids))
            sums += Sums(
                {n: engine.weighted_probe(x, step, buffers, weights) for n, x in points.items()}
            )
    return sums.on_host()


def probe_helpers(worker: Worker, broadcast: Broadcast, chunk: Chunk) -> Vectors:
    """Returns g_i, [C, P], at each of the broadcast's points."""
    worker.begin(training=True)
    with attributed_errors(describe_place(chunk.ids, broadcast.round)):
        return _to_host(_own_gradients(worker, broadcast, chunk.ids))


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
    before, states = worker.receive(broadcast.buffers), _stack(worker, len(chunk.ids), stored)
    uploads, buffers, widths = Sums(), MergedBuffers(), job.stored_widths
    loss, squared_moves, squared_offsets = figures = x.new_zeros(3)
    for group in worker.engine.groups(len(chunk.ids)):
        ids = chunk.ids[group]
        with attributed_errors(describe_place(ids, round)):
            state = dict(zip(widths, states[group].split([*widths.values()], 1), strict=True))
            clients = _clients(worker, broadcast, chunk, group, state)
            with running_hook(algorithm, "correct", job.seed, round, ids, worker.device):
                correction = _checked(algorithm.correct(message, clients), len(ids), len(x))
            training = _local_training(worker, broadcast, x, before, clients, state, correction)
            steps, losses = worker.engine.train(training)
            if broadcast.measure:
                squared_moves += steps.squared_norm()
                squared_offsets += _squared_offsets(correction.offset, len(ids))
            with running_hook(algorithm, "upload", job.seed, round, ids, worker.device):
                upload = Sums(algorithm.upload(message, clients, steps)).copied()
                uploads += Sums(upload, algorithm.collected)
                _keep_assigned(clients.state, state)
        buffers += MergedBuffers.of(training.buffers, clients.weight)
        loss += clients.weight @ losses
    buffers = MergedBuffers(_to_host(buffers.values), _to_host(buffers.changed))
    return Update(uploads.on_host(), buffers, *figures.tolist()), states.cpu()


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
    buffers: Vectors,
    clients: Clients,
    state: Vectors,
    correction: Correction,
) -> LocalTraining:
    job, keys = worker.job, (worker.job.seed, Purpose.STEPS, broadcast.round)
    indices = BatchIndices.draw(job.step_sampler, job.helper.partition, clients.ids, *keys)
    return LocalTraining(
        x,
        ClientBuffers(buffers, len(clients.ids)),
        worker.steps(job.helper, indices, x, buffers),
        count=worker.tensor(indices.counts),
        examples=int(indices.sizes.max(axis=1).sum()),
        correction=correction,
        optimizer=_optimizer(worker, broadcast.lr, state, len(clients.ids)),
        needs_mean_gradient=job.algorithm.needs_mean_gradient,
        summary=Summary(clients.weight, broadcast.measure) if _only_sums(job.algorithm) else None,
        on_step=worker.on_step,
    )


def _keep_assigned(assigned: Vectors, stored: Vectors) -> None:
    """Stores the tensors that a hook assigned. Each is read before any is overwritten."""
    if unknown := assigned.keys() - stored.keys():
        raise KeyError(f"{min(unknown)!r} isn't one of the algorithm's client_state")
    changed = {name: value for name, value in assigned.items() if value is not stored[name]}
    if len(changed) > 1:  # one may be what another is to replace
        changed = {name: value.clone() for name, value in changed.items()}
    for name, value in changed.items():
        stored[name].copy_(value)


def _only_sums(algorithm: Algorithm) -> bool:
    """Returns whether it keeps FedAvg's `upload`, which never looks at a client's own move."""
    inherited = getattr(algorithm.upload, "__func__", None) is Algorithm.upload
    return inherited and not algorithm.needs_mean_gradient


def _squared_offsets(offset: Tensor | None, clients: int) -> Tensor | float:
    if offset is None:
        return 0
    return squared_norm(offset) * (1 if offset.shape[:-1] == (clients,) else clients)


def _to_host(vectors: Vectors) -> Vectors:
    return {name: value.cpu() for name, value in vectors.items()}


def _stack(worker: Worker, clients: int, stored: Sequence[Tensor | None]) -> Tensor:
    width = sum(worker.job.stored_widths.values())
    states = torch.empty(clients, width, dtype=worker.job.model.dtype, device=worker.device)
    for row, state in zip(states, stored, strict=False):
        row.zero_() if state is None else row.copy_(state)
    return states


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
        gradients=_own_gradients(worker, broadcast, ids) if needs_gradients else {},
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


def _own_gradients(worker: Worker, broadcast: Broadcast, ids: list[int]) -> Vectors:
    """Returns each client's g_i, taken anew: keeping the probe's would tie a chunk to a worker."""
    points, before = worker.receive(broadcast.points), worker.receive(broadcast.buffers)
    parts: dict[str, list[Tensor]] = {name: [] for name in points}
    for group in worker.engine.groups(len(ids)):
        step = _probe_step(worker, worker.job.helper, broadcast, ids[group])
        for name, x in points.items():
            parts[name] += worker.engine.gradient(x, step, ClientBuffers(before, len(ids)))[1:]
    return {name: torch.cat(each) if len(each) > 1 else each[0] for name, each in parts.items()}


def _probe_step(worker: Worker, objective: Objective, broadcast: Broadcast, ids: list[int]) -> Step:
    keys = worker.job.seed, Purpose.PROBE, broadcast.round
    indices = BatchIndices.draw(worker.job.probe_sampler, objective.partition, ids, *keys)
    return next(worker.steps(objective, indices, broadcast.x, broadcast.buffers))
