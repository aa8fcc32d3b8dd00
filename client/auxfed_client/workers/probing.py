"""The clients' side of a probe. Each task is a pure function of its arguments."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.rows import DenseRows
from auxfed_client.data.batches import Step
from auxfed_client.data.objective import Objective
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.randomness import Purpose
from auxfed_client.workers.hooks import describe_place
from auxfed_client.workers.messages import Broadcast, Chunk, Sent, Sums, to_host
from auxfed_client.workers.pipeline import probe_name
from auxfed_client.workers.private import private_batches
from auxfed_client.workers.sending import Sender
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import attributed_errors


def probe(worker: Worker, broadcast: Broadcast, chunk: Chunk) -> Sent:
    """Sends each g_i, at each of the broadcast's points, for clients that keep no residuals."""
    return probe_with_state(worker, broadcast, chunk, ())[0]


def probe_with_state(
    worker: Worker, broadcast: Broadcast, chunk: Chunk, stored: Sequence[Tensor | None]
) -> tuple[Sent, Tensor]:
    """Sends each g_i. Also returns the clients' new residuals, one in each row."""
    worker.begin(training=True)
    job, route, sent = worker.job, worker.job.pipeline.probe, Sent()
    points, before = worker.receive(broadcast.points), worker.receive(broadcast.buffers)
    states = worker.stack_states(len(chunk.ids), stored)
    alone = route.privacy or broadcast.attacking or _is_private(worker, job.target)
    for group in worker.engine.groups(len(chunk.ids)):
        sender = Sender(job.seed, broadcast, chunk.ids[group], worker.tensor(chunk.weights[group]))
        with attributed_errors(describe_place(sender.ids, broadcast.round)):
            if route.only_sums and not alone:
                sent += _pooled(worker, sender, points, before)
                continue
            gradients = _gradients(worker, job.target, broadcast, sender.ids, points, before)
            for place, (point, rows) in enumerate(gradients.items()):
                residuals = states[group].split(job.size, 1)[place] if stored else None
                sent += sender.send(probe_name(point), route, DenseRows(rows), residuals)
    return replace(sent, sums=sent.sums.on_host()), states.cpu()


def probe_helpers(worker: Worker, broadcast: Broadcast, chunk: Chunk) -> Vectors:
    """Returns g_i, [C, P], at each of the broadcast's points."""
    worker.begin(training=True)
    with attributed_errors(describe_place(chunk.ids, broadcast.round)):
        return to_host(helper_gradients(worker, broadcast, chunk.ids))


def helper_gradients(worker: Worker, broadcast: Broadcast, ids: list[int]) -> Vectors:
    """Returns each client's g_i, taken anew: keeping the probe's would tie a chunk to a worker."""
    points, before = worker.receive(broadcast.points), worker.receive(broadcast.buffers)
    return _gradients(worker, worker.job.helper, broadcast, ids, points, before)


def _pooled(worker: Worker, sender: Sender, points: Vectors, before: Vectors) -> Sent:
    """Returns Σ p_i·g_i, without forming any g_i."""
    step = _probe_step(worker, worker.job.target, sender.broadcast, sender.ids)
    buffers, probe = ClientBuffers(before, len(sender.ids)), worker.engine.weighted_probe
    sums = {probe_name(n): probe(x, step, buffers, sender.weights) for n, x in points.items()}
    return Sent(Sums(sums))


def _gradients(
    worker: Worker,
    objective: Objective,
    broadcast: Broadcast,
    ids: list[int],
    points: Vectors,
    before: Vectors,
) -> Vectors:
    """Returns each client's gradient of the objective, [C, P], at each point."""
    parts: dict[str, list[Tensor]] = {name: [] for name in points}
    if _is_private(worker, objective):
        for client, (name, x) in product(ids, points.items()):
            noised, (batch,) = private_batches(worker, objective, broadcast, before, client, name)
            parts[name].append(noised([(1, x)], batch)[None])
    else:
        for group in worker.engine.groups(len(ids)):
            step = _probe_step(worker, objective, broadcast, ids[group])
            for name, x in points.items():
                parts[name] += worker.engine.gradient(x, step, ClientBuffers(before, len(ids)))[1:]
    return {name: torch.cat(each) if len(each) > 1 else each[0] for name, each in parts.items()}


def _is_private(worker: Worker, objective: Objective) -> bool:
    """Returns whether the objective's examples are protected. The coordinator's own aren't."""
    return bool(worker.job.pipeline.examples) and objective.examples is not worker.job.data.server


def _probe_step(worker: Worker, objective: Objective, broadcast: Broadcast, ids: list[int]) -> Step:
    keys = worker.job.seed, Purpose.PROBE, broadcast.round
    indices = BatchIndices.draw(worker.job.probe_sampler, objective.partition, ids, *keys)
    return next(
        worker.steps(objective, indices, broadcast.x, broadcast.buffers, broadcast.attacking)
    )
