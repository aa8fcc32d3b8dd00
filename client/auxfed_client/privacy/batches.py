"""A group's Poisson batches and its noise, under example-level privacy."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from auxfed_client.aggregators.base import Visit
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Indices
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.model.personal import ClientModels
from auxfed_client.privacy.gradients import (
    ManyClients,
    OneClient,
    Piece,
    PoissonBatch,
    PrivateGradients,
)
from auxfed_client.randomness import Purpose, derive
from auxfed_client.transfers import sent_to
from auxfed_client.workers.plan import Plan
from auxfed_client.workers.worker import Worker

_NUMBERS = 2**25
"""The gradients of a client's examples that are taken together have at most this many numbers."""


def piece_size(plan: Plan, weights: int) -> int:
    """Returns how many of a client's examples go through the model together."""
    most = min(plan.info.examples_at_once(), max(1, _NUMBERS // weights))
    return most if plan.engine == "batched" else 1


def private_batches(
    worker: Worker,
    objective: Objective,
    models: ClientModels,
    visits: Sequence[Visit],
    attacking: bool,
    point: str | None = None,
) -> tuple[PrivateGradients, list[PoissonBatch]]:
    """Returns what takes some clients' gradients, and their batches: the steps', or the probe's.

    Called again, it gives the same batches and noise. So the g_i that corrects a client's steps is
    the one that it sent, wherever that was computed.
    """
    kind, purpose = ("update", Purpose.STEPS) if point is None else ("probe", Purpose.PROBE)
    sampler = worker.trial.step_sampler if point is None else worker.trial.probe_sampler
    held = [objective.partition.indices(client) for client, _ in visits]
    seeds = [derive(worker.trial.privacy_seeds.samples, purpose, r, client) for client, r in visits]
    drawn = [
        [own[places] for places in sampler.of(client).draw_poisson(len(own), seed)]
        for (client, _), own, seed in zip(visits, held, seeds, strict=True)
    ]
    most = piece_size(worker.plan, worker.problem.layout.size)

    def pieces(number: int, batches: list[Indices]) -> Iterator[Piece]:
        sizes = np.array([*map(len, batches)])
        real = np.arange(sizes.max()) < sizes[:, None]
        examples = np.array([own[0] for own in held[: len(sizes)]])[:, None] * ~real
        examples[real] = np.concatenate(batches)
        for start in range(0, sizes.max(), most):
            piece = examples[:, start : start + most]
            own = [derive(s, number, e) for s, row in zip(seeds, piece.tolist()) for e in row]  # noqa: B905
            indices = BatchIndices(piece.reshape(1, -1, 1), np.ones((1, piece.size), np.int64), own)
            (step,) = worker.steps(objective, indices, models, attacking, each=piece.shape[1])
            yield Piece(step, torch.from_numpy(real[:, start : start + most]))

    batches = []
    for number in range(len(drawn[0])):  # the clients with the most steps come first
        active = [steps[number] for steps in drawn if number < len(steps)]
        expected = [sampler.width(len(own)) for own in held[: len(active)]]
        batches.append(PoissonBatch(pieces(number, active), expected))
    streams = [(r, c, kind, f"{point}", objective is worker.problem.target) for c, r in visits]
    return _gradients(worker, kind, models, streams), batches


def _gradients(
    worker: Worker, kind: str, models: ClientModels, streams: Sequence[tuple[int | str, ...]]
) -> PrivateGradients:
    """`streams` has the keys that name each client's noise."""
    seeds, mechanism = worker.trial.privacy_seeds, worker.trial.pipeline.examples[kind]
    if worker.device.type == "cpu":
        (keys,) = streams
        noise = seeds.noise_generator(*keys)
        return OneClient(worker.engine, mechanism, models.of(0).buffers, noise)
    pairs = torch.tensor([seeds.noise_keys(*keys) for keys in streams])
    return ManyClients(worker.engine, mechanism, models.buffers, sent_to(pairs, worker.device))
