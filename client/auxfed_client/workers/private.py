"""A client's Poisson batches and its noise, under example-level privacy."""

from collections.abc import Iterator

import numpy as np

from auxfed_client.data.batches import Step
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Indices
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.engines.private import PoissonBatch, PrivateGradients
from auxfed_client.model.personal import ClientModels
from auxfed_client.randomness import Purpose, derive
from auxfed_client.workers.messages import Broadcast, Visit
from auxfed_client.workers.worker import Worker

_NUMBERS = 2**25
"""The gradients of the examples that are taken together have at most this many numbers."""


def private_batches(
    worker: Worker,
    objective: Objective,
    broadcast: Broadcast,
    model: ClientModels,
    visit: Visit,
    point: str | None = None,
) -> tuple[PrivateGradients, list[PoissonBatch]]:
    """Returns what takes a client's gradients, and their batches: its steps', or its probe's.

    Called again, it gives the same batches and noise. So the g_i that corrects a client's steps is
    the one that it sent, wherever that was computed.
    """
    job, (client, round) = worker.job, visit
    kind, purpose = ("update", Purpose.STEPS) if point is None else ("probe", Purpose.PROBE)
    sampler = job.step_sampler if point is None else job.probe_sampler
    seeds, held = job.privacy_seeds, objective.partition.indices(client)
    seed = derive(seeds.samples, purpose, round, client)
    gradients = PrivateGradients(
        worker.engine,
        job.pipeline.examples[kind],
        sampler.width(len(held)),
        model.buffers,
        seeds.noise_generator(
            worker.device, round, client, kind, f"{point}", objective is job.target
        ),
    )

    drawn = sampler.draw_poisson(len(held), seed)
    most = min(job.traits.examples_at_once(), max(1, _NUMBERS // job.layout.size))
    most = most if job.engine == "batched" else 1

    def batch(number: int, examples: Indices) -> Iterator[Step]:
        for start in range(0, len(examples), most):
            piece = examples[start : start + most]
            own = [derive(seed, number, example) for example in piece.tolist()]
            indices = BatchIndices(piece[None, :, None], np.ones((1, len(piece)), np.int64), own)
            yield from worker.steps(objective, indices, model, broadcast.attacking)

    return gradients, [batch(number, held[places]) for number, places in enumerate(drawn)]
