"""Trains one pair of twins, through the ordinary round loop.

The experiment's training data is the population. A training set is n independent draws from it,
so the population risk F is known exactly.
"""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from auxfed.backends.base import InlineBackend
from auxfed.coordinator.chunks import chunked
from auxfed.coordinator.population import Population
from auxfed.coordinator.rounds import Coordinator
from auxfed.coordinator.state import State
from auxfed.preparation.setup import Setup
from auxfed.preparation.store import open_store
from auxfed_client.data.batches import Step
from auxfed_client.data.partition import Partition
from auxfed_client.engines.loop import LoopEngine
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.model.losses import BUILT_IN
from auxfed_client.randomness import Purpose, derive, generator
from auxfed_client.workers.evaluation import MASS, ModelState, Slice, evaluate
from auxfed_client.workers.worker import Worker


@dataclass(frozen=True)
class Study:
    setup: Setup
    examples: int
    traced: bool
    """Whether the fast iterates are wanted. There must be one client, that takes no probes."""


@dataclass(frozen=True)
class Outcome:
    distance: float
    risk: float
    """F at the slow weights, with the weight decay."""
    training_risk: float
    fast_risks: Tensor | None = None
    """F_S at each fast iterate, [T, k]."""
    averaged_risk: float | None = None
    """F at the average of the fast iterates."""


class _Tracer(LoopEngine):
    iterates: list[Tensor]

    def gradient(
        self, weights: Tensor, step: Step, buffers: ClientBuffers, keep: bool = False
    ) -> tuple[Tensor, Tensor]:
        self.iterates.append(weights[0].to("cpu", copy=True))
        return super().gradient(weights, step, buffers, keep)


def measure(device: str, studies: list[Study], which: tuple[int, int]) -> Outcome:
    """`which` is the study and the number of the pair, which decides every draw."""
    study, pair = studies[which[0]], which[1]
    whole = study.setup
    seed = derive(whole.experiment.seed, Purpose.STABILITY, pair)
    first, second = (
        whole.with_partition(part, seed) for part in _neighbours(whole, study.examples, seed)
    )
    (state, worker, iterates), (twin, _, _) = (
        _train(first, device, study.traced),
        _train(second, device, False),
    )

    def risk(x: Tensor, population: Population) -> float:
        part = Slice("train", *population.sample("all"))
        sums = evaluate(worker, ModelState(state.round, x, state.buffers), part).vectors
        loss = sums["train_loss"] / sums[f"train_loss{MASS}"]
        return float(loss + whole.job.local.coupled_decay / 2 * x.double().square().sum())

    distance = (state.x - twin.x).norm().item()
    outcome = Outcome(
        distance, risk(state.x, whole.target_clients), risk(state.x, first.target_clients)
    )
    if not study.traced:
        return outcome
    fast = torch.stack(iterates)
    risks = _linear_risks(first, fast).view(first.experiment.rounds, -1)
    return replace(
        outcome, fast_risks=risks, averaged_risk=risk(fast.mean(0), whole.target_clients)
    )


def _neighbours(setup: Setup, examples: int, seed: int) -> tuple[Partition, Partition]:
    """Two training sets that differ in one example. Clients keep their shares of the data."""
    partition, rng = setup.job.partition, generator(seed)
    shares = np.ceil(partition.sizes * examples / partition.sizes.sum() - 1e-9).astype(np.int64)
    sizes = np.maximum(shares, partition.sizes.clip(max=2))
    owners = np.repeat(np.arange(len(partition)), sizes)
    rows, spares = partition.at(
        partition.starts[owners] + rng.integers(partition.sizes[owners], size=(2, len(owners)))
    )
    other, place = rows.copy(), rng.integers(len(rows))
    other[place] = spares[place]
    return Partition.of_sizes(sizes, rows), Partition.of_sizes(sizes, other)


def _train(setup: Setup, device: str, traced: bool) -> tuple[State, Worker, list[Tensor]]:
    setup = chunked(setup, device)
    worker, iterates = Worker(setup.job, device), list[Tensor]()
    if traced:
        loop = worker.loop
        worker.engine = tracer = _Tracer(loop.learner, loop.decay, loop.traits)
        tracer.iterates = iterates
    with closing(open_store(setup, None)) as store:
        backend = InlineBackend(setup.experiment.execution, ExitStack())
        backend.host = worker
        coordinator, state = Coordinator(setup, store, backend), setup.first_state
        for _ in range(setup.experiment.rounds):
            state, _ = coordinator.play(state)
            store.commit(state.round)
    return state, worker, iterates


@torch.no_grad()
def _linear_risks(setup: Setup, iterates: Tensor) -> Tensor:
    """F_S at many weights of a linear model."""
    job = setup.job
    inputs, targets = job.data.train.take(torch.from_numpy(job.partition.rows(0)))
    inputs, loss = job.scaling(inputs).reshape(len(targets), -1), BUILT_IN[job.loss.name]
    risks = []
    for part in iterates.split(max(1, 2**18 // len(inputs))):
        weight, *bias = setup.network.views(part)
        outputs = inputs @ weight.mT + (bias[0][:, None] if bias else 0)
        losses = loss(outputs.flatten(0, 1), torch.cat([targets] * len(part)))
        decay = job.local.coupled_decay / 2 * part.square().sum(1)
        risks.append(losses.view(len(part), -1).mean(1) + decay)
    return torch.cat(risks).double()
