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
from auxfed_client.workers.gauging import gauge
from auxfed_client.workers.hooks import describe_place
from auxfed_client.workers.messages import (
    Broadcast,
    Chunk,
    Sent,
    Sums,
    Visit,
    clients_of,
    to_host,
    visit_seeds,
)
from auxfed_client.workers.pipeline import probe_name, residual_name
from auxfed_client.workers.private import private_batches
from auxfed_client.workers.sending import Sender
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import attributed_errors


def probe(worker: Worker, broadcast: Broadcast, chunk: Chunk) -> Sent:
    """Sends each g_i, at each of the broadcast's points, for clients that keep no residuals."""
    if chunk.gauging:
        return Sent(secants=gauge(worker, broadcast.completed(worker.job.shared_buffers), chunk))
    return probe_with_state(worker, broadcast, chunk, ())[0]


def probe_with_state(
    worker: Worker, broadcast: Broadcast, chunk: Chunk, stored: Sequence[Tensor | None]
) -> tuple[Sent, Tensor]:
    """Sends each g_i. Also returns the clients' new residuals, one in each row."""
    worker.begin(training=True)
    job, route, sent = worker.job, worker.job.pipeline.probe, Sent()
    broadcast = broadcast.completed(job.shared_buffers)
    points, before = worker.receive(broadcast.points), worker.receive(broadcast.buffers)
    states, x = worker.stack_states(len(chunk.ids), stored), broadcast.x.to(worker.device)
    alone = route.privacy or broadcast.attacking or _is_private(worker, job.target)
    visits = chunk.visits(broadcast.round)
    for group in worker.engine.groups(len(chunk.ids)):
        weights = worker.tensor(chunk.weights[group])
        sender = Sender(job.seed, broadcast, visits[group], weights, job.data.names)
        with attributed_errors(describe_place(chunk.ids[group], broadcast.round, job.data.names)):
            models = worker.models(x, before, broadcast.first_personal, chunk.personal[group])
            if route.only_sums and not (alone or job.personal.weights):
                sent += _pooled(worker, sender, points, models)
                continue
            gradients = _gradients(worker, job.target, broadcast, sender.visits, points, models)
            for place, (point, rows) in enumerate(gradients.items()):
                residuals = states[group].split(job.size, 1)[place] if stored else None
                sent += sender.send(probe_name(point), route, DenseRows(rows), residuals)
    return replace(sent, sums=sent.sums.on_host()), states.cpu()


def probe_helpers(worker: Worker, broadcast: Broadcast, chunk: Chunk) -> Vectors:
    """Returns one client's g_i, [1, P], at each of the broadcast's points."""
    worker.begin(training=True)
    with attributed_errors(describe_place(chunk.ids, broadcast.round, worker.job.data.names)):
        models = ClientModels(broadcast.x.to(worker.device), worker.receive(broadcast.buffers))
        return to_host(helper_gradients(worker, broadcast, chunk.visits(broadcast.round), models))


def helper_gradients(
    worker: Worker, broadcast: Broadcast, visits: list[Visit], models: ClientModels
) -> Vectors:
    """Returns each client's g_i, taken anew: keeping the probe's would tie a chunk to a worker."""
    points = worker.receive(broadcast.points)
    return _gradients(worker, worker.job.helper, broadcast, visits, points, models)


def probe_before_steps(
    worker: Worker, sender: Sender, models: ClientModels, stored: Vectors
) -> tuple[Sent, Vectors]:
    """Returns the part of g_f that goes with the clients' updates, and any g_i that they need."""
    job, broadcast, visits, name = worker.job, sender.broadcast, sender.visits, probe_name("x")
    probe, route, sent, found = job.algorithm.probe, job.pipeline.probe, Sent(), {}
    if job.probes_with_steps:
        found = _gradients(worker, job.target, broadcast, visits, broadcast.points, models)
        rows = found["x"] if route.only_sums else found["x"].clone()  # a hook may overwrite g_i
        sent = sender.send(name, route, DenseRows(rows), stored.get(residual_name(name)))
    if not (probe and probe.helpers):
        return sent, {}
    known = found and job.helper is job.target
    return sent, found if known else helper_gradients(worker, broadcast, visits, models)


def _pooled(worker: Worker, sender: Sender, points: Vectors, models: ClientModels) -> Sent:
    """Returns Σ p_i·g_i, without forming any g_i."""
    step = _probe_step(worker, worker.job.target, sender.broadcast, sender.visits, models)
    buffers, probe = models.client_buffers(len(sender.visits)), worker.engine.weighted_probe
    sums = {probe_name(n): probe(x, step, buffers, sender.weights) for n, x in points.items()}
    return Sent(Sums(sums))


def _gradients(
    worker: Worker,
    objective: Objective,
    broadcast: Broadcast,
    visits: list[Visit],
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
            for place, visit in enumerate(visits):
                model, own = models.of(place), x if x.ndim == 1 else x[place]
                noised, (batch,) = private_batches(worker, objective, broadcast, model, visit, name)
                rows.append(noised([(1, model.with_shared(own))], batch))
            found[name] = torch.stack(rows)
    else:
        step = _probe_step(worker, objective, broadcast, visits, models)
        for name, x in points.items():
            buffers = models.client_buffers(len(visits))
            found[name] = worker.engine.gradient(models.with_shared(x), step, buffers)[1]
    return {name: rows[:, : worker.job.size].contiguous() for name, rows in found.items()}


def _is_private(worker: Worker, objective: Objective) -> bool:
    """Returns whether the objective's examples are protected. The coordinator's own aren't."""
    return bool(worker.job.pipeline.examples) and objective.examples is not worker.job.data.server


def _probe_step(
    worker: Worker,
    objective: Objective,
    broadcast: Broadcast,
    visits: list[Visit],
    models: ClientModels,
) -> Step:
    job, seeds = worker.job, visit_seeds(worker.job.seed, Purpose.PROBE, visits)
    indices = BatchIndices.seeded(job.probe_sampler, objective.partition, clients_of(visits), seeds)
    return next(worker.steps(objective, indices, models, broadcast.attacking))
