"""The clients' side of a probe. Each task is a pure function of its arguments."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.rows import DenseRows
from auxfed_client.data.batches import Step
from auxfed_client.data.objective import Objective
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.model.personal import ClientModels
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
    states, x = worker.stack_states(len(chunk.ids), stored), broadcast.x.to(worker.device)
    alone = route.privacy or broadcast.attacking or _is_private(worker, job.target)
    for group in worker.engine.groups(len(chunk.ids)):
        sender = Sender(job.seed, broadcast, chunk.ids[group], worker.tensor(chunk.weights[group]))
        with attributed_errors(describe_place(sender.ids, broadcast.round)):
            models = worker.models(x, before, broadcast.first_personal, chunk.personal[group])
            if route.only_sums and not (alone or job.personal.weights):
                sent += _pooled(worker, sender, points, models)
                continue
            gradients = _gradients(worker, job.target, broadcast, sender.ids, points, models)
            for place, (point, rows) in enumerate(gradients.items()):
                residuals = states[group].split(job.size, 1)[place] if stored else None
                sent += sender.send(probe_name(point), route, DenseRows(rows), residuals)
    return replace(sent, sums=sent.sums.on_host()), states.cpu()


def probe_helpers(worker: Worker, broadcast: Broadcast, chunk: Chunk) -> Vectors:
    """Returns one client's g_i, [1, P], at each of the broadcast's points."""
    worker.begin(training=True)
    with attributed_errors(describe_place(chunk.ids, broadcast.round)):
        models = ClientModels(broadcast.x.to(worker.device), worker.receive(broadcast.buffers))
        return to_host(helper_gradients(worker, broadcast, chunk.ids, models))


def helper_gradients(
    worker: Worker, broadcast: Broadcast, ids: list[int], models: ClientModels
) -> Vectors:
    """Returns each client's g_i, taken anew: keeping the probe's would tie a chunk to a worker."""
    points = worker.receive(broadcast.points)
    return _gradients(worker, worker.job.helper, broadcast, ids, points, models)


def _pooled(worker: Worker, sender: Sender, points: Vectors, models: ClientModels) -> Sent:
    """Returns Σ p_i·g_i, without forming any g_i."""
    step = _probe_step(worker, worker.job.target, sender.broadcast, sender.ids, models)
    buffers, probe = models.client_buffers(len(sender.ids)), worker.engine.weighted_probe
    sums = {probe_name(n): probe(x, step, buffers, sender.weights) for n, x in points.items()}
    return Sent(Sums(sums))


def _gradients(
    worker: Worker,
    objective: Objective,
    broadcast: Broadcast,
    ids: list[int],
    points: Vectors,
    models: ClientModels,
) -> Vectors:
    """Returns each client's gradient of the objective, [C, P], at each point.

    The clients are one of the engine's groups.
    """
    found: Vectors = {}
    if _is_private(worker, objective):
        for name, x in points.items():
            rows = []
            for client, model in zip(ids, map(models.of, range(len(ids))), strict=True):
                noised, (batch,) = private_batches(
                    worker, objective, broadcast, model, client, name
                )
                rows.append(noised([(1, model.with_shared(x))], batch))
            found[name] = torch.stack(rows)
    else:
        step = _probe_step(worker, objective, broadcast, ids, models)
        for name, x in points.items():
            buffers = models.client_buffers(len(ids))
            found[name] = worker.engine.gradient(models.with_shared(x), step, buffers)[1]
    return {name: rows[:, : worker.job.size].contiguous() for name, rows in found.items()}


def _is_private(worker: Worker, objective: Objective) -> bool:
    """Returns whether the objective's examples are protected. The coordinator's own aren't."""
    return bool(worker.job.pipeline.examples) and objective.examples is not worker.job.data.server


def _probe_step(
    worker: Worker, objective: Objective, broadcast: Broadcast, ids: list[int], models: ClientModels
) -> Step:
    keys = worker.job.seed, Purpose.PROBE, broadcast.round
    indices = BatchIndices.draw(worker.job.probe_sampler, objective.partition, ids, *keys)
    return next(worker.steps(objective, indices, models, broadcast.attacking))
