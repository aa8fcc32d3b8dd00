"""A client's Poisson batches and its noise, under example-level privacy."""

from collections.abc import Iterator

import numpy as np

from auxfed_client.aggregators.base import Visit
from auxfed_client.data.batches import Step
from auxfed_client.data.objective import Objective
from auxfed_client.data.partition import Indices
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.model.personal import ClientModels
from auxfed_client.privacy.gradients import PoissonBatch, PrivateGradients
from auxfed_client.randomness import Purpose, derive
from auxfed_client.workers.worker import Worker

_NUMBERS = 2**25
"""The gradients of the examples that are taken together have at most this many numbers."""


def private_batches(
    worker: Worker,
    objective: Objective,
    model: ClientModels,
    visit: Visit,
    attacking: bool,
    point: str | None = None,
) -> tuple[PrivateGradients, list[PoissonBatch]]:
    """Returns what takes a client's gradients, and their batches: its steps', or its probe's.

    Called again, it gives the same batches and noise. So the g_i that corrects a client's steps is
    the one that it sent, wherever that was computed.
    """
    client, round = visit
    kind, purpose = ("update", Purpose.STEPS) if point is None else ("probe", Purpose.PROBE)
    sampler = worker.trial.step_sampler if point is None else worker.trial.probe_sampler
    seeds, held = worker.trial.privacy_seeds, objective.partition.indices(client)
    seed = derive(seeds.samples, purpose, round, client)
    gradients = PrivateGradients(
        worker.engine,
        worker.trial.pipeline.examples[kind],
        sampler.width(len(held)),
        model.buffers,
        seeds.noise_generator(
            worker.device, round, client, kind, f"{point}", objective is worker.problem.target
        ),
    )

    drawn = sampler.draw_poisson(len(held), seed)
    most = min(worker.plan.info.examples_at_once(), max(1, _NUMBERS // worker.problem.layout.size))
    most = most if worker.plan.engine == "batched" else 1

    def batch(number: int, examples: Indices) -> Iterator[Step]:
        for start in range(0, len(examples), most):
            piece = examples[start : start + most]
            own = [derive(seed, number, example) for example in piece.tolist()]
            indices = BatchIndices(piece[None, :, None], np.ones((1, len(piece)), np.int64), own)
            yield from worker.steps(objective, indices, model, attacking)

    sizes = [sampler.width(len(held))]
    return gradients, [
        PoissonBatch(batch(n, held[places]), sizes) for n, places in enumerate(drawn)
    ]
