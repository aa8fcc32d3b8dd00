"""Scores clients one by one, each with its own model and on its own examples."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from aux_opt import Correction
from auxfed_client.data.names import described
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.engines.base import LocalTraining
from auxfed_client.model.personal import ClientModels
from auxfed_client.randomness import Purpose
from auxfed_client.workers.descents import Trained, fresh_optimizer
from auxfed_client.workers.evaluation import ModelState, Scores, Slice, evaluate
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import attributed_errors


@dataclass(frozen=True)
class Scoring:
    """What is to be measured on one client."""

    client: int
    row: Tensor | None
    """The models' part of its stored state, if it has one."""
    trained: list[Slice]
    """For the model that its steps start from: the shared weights, and its personal ones."""
    own: list[Slice]
    """For the model that it would use."""
    fine_tune_steps: int


def score_clients(
    worker: Worker, shared: ModelState, clients: list[Scoring]
) -> tuple[Scores, dict[int, dict[str, float]]]:
    """Returns these clients' pooled tallies, and the values on each one's own slices."""
    job, pooled, values = worker.job, Scores(), {}
    x, buffers = shared.x.to(worker.device, copy=True), worker.receive(shared.buffers)

    def measure(model: ClientModels, parts: list[Slice]) -> Scores:
        state = ModelState(shared.round, model.weights, model.buffers)
        return sum((evaluate(worker, state, part) for part in parts), Scores())

    for each in clients:
        row, width = each.row, job.personal.width
        personal = None if row is None else row[:width]
        model = worker.models(x, buffers, shared.first_personal, [personal]).of(0)
        pooled += measure(model, each.trained)
        if not each.own:
            continue
        if row is not None and job.own_model.width:
            model = job.own_model.unpack(row[None, width:].to(worker.device), x[:0], buffers).of(0)
        if each.fine_tune_steps:
            model = _fine_tuned(worker, model, each, shared)
        scores = measure(model, each.own)
        pooled, values[each.client] = pooled + scores, scores.values(worker.metrics)
    return pooled, values


def client_losses(
    worker: Worker, shared: ModelState, clients: list[tuple[int, Tensor | None]]
) -> list[float]:
    """Returns each client's mean loss on its examples of f. With it comes its personal part."""
    x, buffers = shared.x.to(worker.device, copy=True), worker.receive(shared.buffers)
    losses = []
    for client, personal in clients:
        model = worker.models(x, buffers, shared.first_personal, [personal]).of(0)
        held = worker.job.target.partition.indices(client)
        part = Slice("train", held, np.full(len(held), 1 / len(held)))
        scores = evaluate(worker, ModelState(shared.round, model.weights, model.buffers), part)
        losses.append(scores.values(worker.metrics)["train_loss"])
    return losses


def _fine_tuned(
    worker: Worker, model: ClientModels, scoring: Scoring, shared: ModelState
) -> ClientModels:
    """Returns the model after uncorrected steps on all its weights, at `local.lr`."""
    job, keys = worker.job, (worker.job.seed, Purpose.FINE_TUNING, shared.round)
    worker.begin(training=True)
    sampler = replace(job.step_sampler, steps=scoring.fine_tune_steps, epochs=None, poisson=False)
    indices = BatchIndices.draw(sampler, job.helper.partition, [scoring.client], *keys)
    trained = Trained(model.weights[: job.size], model, model.client_buffers(1))
    task = LocalTraining(
        model.weights,
        trained.buffers,
        worker.steps(job.helper, indices, model),
        count=worker.tensor(indices.counts),
        examples=int(indices.sizes.sum()),
        correction=Correction(),
        optimizer=fresh_optimizer(worker, shared.steered_lr or job.local.nominal_lr, 1),
    )
    client = described(scoring.client, job.data.names)
    with attributed_errors(f"while fine-tuning on client {client} after round {shared.round}"):
        trained.steps = worker.engine.train(task)[0]
    return trained.now().of(0)
