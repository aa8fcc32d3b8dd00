"""The clients' side of a round's two exchanges. Both are pure functions of their arguments."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from operator import add

import torch
from torch import Tensor

from aux_opt import Algorithm, Clients, Vectors
from auxfed_client.data.batches import Step
from auxfed_client.data.objective import Objective
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.engines.base import LocalTraining, Summary, squared_norm
from auxfed_client.engines.optimizers import LocalOptimizer, state_widths
from auxfed_client.model.buffers import ClientBuffers, MergedBuffers
from auxfed_client.randomness import Purpose, derive
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import user_errors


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
    """Σ p_i·g_i over the chunk, at each of the order's points."""
    points, sums = worker.receive(broadcast.points), Sums()
    worker.begin(training=True)
    target, engine, before = worker.job.target, worker.engine, worker.receive(broadcast.buffers)
    for group in engine.groups(len(chunk.ids)):
        ids, weights = chunk.ids[group], worker.tensor(chunk.weights[group])
        with user_errors(_place(ids, broadcast)):
            step, buffers = (
                _probe_step(worker, target, broadcast, ids),
                ClientBuffers(before, len(ids)),
            )
            sums += Sums(
                {n: engine.weighted_probe(x, step, buffers, weights) for n, x in points.items()}
            )
    return sums.on_host()


def probe_helpers(worker: Worker, broadcast: Broadcast, chunk: Chunk) -> Vectors:
    """g_i, [C, P], at each of the order's points."""
    worker.begin(training=True)
    with user_errors(_place(chunk.ids, broadcast)):
        return _to_host(_own_gradients(worker, broadcast, chunk.ids))


def train(worker: Worker, broadcast: Broadcast, chunk: Chunk) -> Update:
    """The local steps of clients that store nothing."""
    return train_with_state(worker, broadcast, chunk, ())[0]


def train_with_state(
    worker: Worker, broadcast: Broadcast, chunk: Chunk, stored_rows: Sequence[Tensor | None]
) -> tuple[Update, Tensor]:
    """The local steps, and the clients' new rows. A client has no row on its first visit."""
    worker.begin(training=True)
    job = worker.job
    x, message = broadcast.x.to(worker.device, copy=True), worker.receive(broadcast.message)
    before, rows = worker.receive(broadcast.buffers), _stack(worker, len(chunk.ids), stored_rows)
    uploads, buffers, figures = Sums(), MergedBuffers(), x.new_zeros(3)
    for group in worker.engine.groups(len(chunk.ids)):
        with user_errors(_place(chunk.ids[group], broadcast)):
            widths = job.stored_widths
            stored = dict(zip(widths, rows[group].split([*widths.values()], 1), strict=True))
            clients = _clients(worker, broadcast, chunk, group, stored)
            keys = job.seed, Purpose.STEPS, broadcast.round
            indices = BatchIndices.draw(job.step_sampler, job.helper.partition, clients.ids, *keys)
            training = LocalTraining(
                x,
                ClientBuffers(before, len(clients.ids)),
                worker.steps(job.helper, indices, x, before),
                count=worker.tensor(indices.counts),
                examples=int(indices.sizes.max(axis=1).sum()),
                correction=job.algorithm.correct(message, clients),
                optimizer=_optimizer(worker, broadcast.lr, stored, len(clients.ids)),
                needs_mean_gradient=job.algorithm.needs_mean_gradient,
                summary=Summary(clients.weight, broadcast.measure)
                if _only_sums(job.algorithm)
                else None,
            )
            steps, losses = worker.engine.train(training)
            if broadcast.measure:
                figures[1] += steps.squared_norm()
                figures[2] += _squared_offsets(training.correction.offset, len(clients.ids))
            upload = job.algorithm.upload(message, clients, steps)
            uploads += Sums(Sums(upload).copied(), job.algorithm.collected)
            for name, value in clients.state.items():
                if value is not stored[name]:  # the algorithm assigned it instead of updating it
                    stored[name].copy_(value)
        buffers += MergedBuffers.of(training.buffers, clients.weight)
        figures[0] += clients.weight @ losses
    buffers = MergedBuffers(_to_host(buffers.values), _to_host(buffers.changed))
    return Update(uploads.on_host(), buffers, *figures.tolist()), rows.cpu()


def _only_sums(algorithm: Algorithm) -> bool:
    """Whether it keeps FedAvg's `upload`, which never looks at a client's own move."""
    inherited = getattr(algorithm.upload, "__func__", None) is Algorithm.upload
    return inherited and not algorithm.needs_mean_gradient


def _squared_offsets(offset: Tensor | None, clients: int) -> Tensor | float:
    if offset is None:
        return 0
    return squared_norm(offset) * (1 if offset.shape[:-1] == (clients,) else clients)


def _place(ids: Sequence[int], broadcast: Broadcast) -> str:
    who = f"client {ids[0]}" if len(ids) == 1 else f"one of clients {sorted(ids)}"
    return f"on {who} in round {broadcast.round}"


def _to_host(vectors: Vectors) -> Vectors:
    return {name: value.cpu() for name, value in vectors.items()}


def _stack(worker: Worker, clients: int, stored: Sequence[Tensor | None]) -> Tensor:
    width = sum(worker.job.stored_widths.values())
    rows = torch.empty(clients, width, dtype=worker.job.model.dtype, device=worker.device)
    for target, row in zip(rows, stored, strict=False):
        target.zero_() if row is None else target.copy_(row)
    return rows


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
    """g_i again. Keeping it from the probe would tie a chunk to a worker, and grow with cohorts."""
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
