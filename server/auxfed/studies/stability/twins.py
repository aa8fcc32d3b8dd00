"""Trains one pair of twins, through the ordinary round loop.

The experiment's training data is the population. A training set is n independent draws from it,
so the population risk F is known exactly.
"""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from auxfed.backends import heartbeat
from auxfed.backends.opening import open_backend
from auxfed.network.population import Population
from auxfed.preparation.setup import Setup
from auxfed.preparation.store import open_store
from auxfed.state.run_state import RunState
from auxfed.storage.journal import Journal
from auxfed_client.data.partition import Partition
from auxfed_client.evaluation.scores import ModelState, Slice, evaluate
from auxfed_client.model.losses import BUILT_IN
from auxfed_client.randomness import Purpose, derive, generator
from auxfed_client.workers.worker import Worker
from auxfed_common.usercode import Bundle


@dataclass(frozen=True)
class Study:
    """One case, ready to run, with training sets of `examples`."""

    setup: Setup
    examples: int
    traced: bool
    """Whether the fast iterates are wanted. There must be one client, that takes no probes."""


@dataclass(frozen=True)
class Outcome:
    """What one pair of twins gave."""

    distance: float
    risk: float
    """F at the slow weights, with the weight decay."""
    training_risk: float
    fast_risks: Tensor | None = None
    """F_S at each fast iterate, [T, k]."""
    averaged_risk: float | None = None
    """F at the average of the fast iterates."""


def measure(device: str, studies: list[Study], which: tuple[int, int]) -> Outcome:
    """Trains a pair. `which` is the study and the pair's number, which decides every draw."""
    study, pair = studies[which[0]], which[1]
    whole, iterates = study.setup, list[Tensor]()
    seed = derive(whole.experiment.seed, Purpose.STABILITY, pair)
    partitions = _neighbours(whole.problem.partition, study.examples, seed)
    first, second = (whole.with_partition(partition, seed) for partition in partitions)
    if study.traced:
        plan = replace(first.plan, engine="loop")  # the one that shows each step
        worker = Worker(
            first.problem,
            plan,
            device,
            on_step=lambda y: iterates.append(y[0].to("cpu", copy=True)),
        )
    else:
        worker = Worker(first.problem, first.plan, device)
    state, twin = _train(first, worker), _train(second, Worker(second.problem, second.plan, device))
    population, training_set = whole.roles.target_clients, first.roles.target_clients

    def risk(x: Tensor, over: Population) -> float:
        part = Slice("train", *over.sample("all"))
        scores = evaluate(worker, ModelState(state.round, x, state.buffers), part)
        loss = scores.values(worker.metrics)["train_loss"]
        return float(loss + whole.trial.optimizer.coupled.gradient(x.double()) @ x.double() / 2)

    distance = (state.x - twin.x).norm().item()
    outcome = Outcome(distance, risk(state.x, population), risk(state.x, training_set))
    if not study.traced:
        return outcome
    fast = torch.stack(iterates)
    risks = _linear_risks(first, fast).view(first.experiment.rounds, -1)
    return replace(outcome, fast_risks=risks, averaged_risk=risk(fast.mean(0), population))


def _neighbours(partition: Partition, examples: int, seed: int) -> tuple[Partition, Partition]:
    """Returns two training sets that differ in one example. Clients keep their shares."""
    rng = generator(seed)
    shares = np.ceil(partition.sizes * examples / partition.sizes.sum() - 1e-9).astype(np.int64)
    sizes = np.maximum(shares, partition.sizes.clip(max=2))
    owners = np.repeat(np.arange(len(partition)), sizes)
    indices, spares = partition.at(
        partition.starts[owners] + rng.integers(partition.sizes[owners], size=(2, len(owners)))
    )
    other, place = indices.copy(), rng.integers(len(indices))
    other[place] = spares[place]
    return Partition.of_sizes(sizes, indices), Partition.of_sizes(sizes, other)


def _train(twin: Setup, worker: Worker) -> RunState:
    """Runs all of a twin's rounds on this worker."""
    experiment = twin.experiment
    with (
        closing(open_store(twin, None)) as store,
        open_backend(experiment.execution) as backend,
    ):
        backend.start(lambda _: worker, Bundle(Path(), {}), useful=1)
        coordinator = twin.with_chunk_size(worker.device.type).coordinator(store, backend)
        journal = Journal(twin.first_state, store)
        for _ in range(experiment.rounds):
            journal.commit(coordinator.round(journal.state)[0])
            heartbeat.beat()
    return journal.state


@torch.no_grad()
def _linear_risks(twin: Setup, iterates: Tensor) -> Tensor:
    """Returns F_S at many weights of a linear model."""
    problem, trial, network = twin.problem, twin.trial, twin.network
    inputs, targets = problem.data.train.take(torch.from_numpy(problem.partition.indices(0)))
    inputs, loss = problem.scaling(inputs).reshape(len(targets), -1), BUILT_IN[problem.loss.name]
    risks = []
    for part in iterates.split(max(1, 2**18 // len(inputs))):
        weight, *bias = network.views(part)
        outputs = inputs @ weight.mT + (bias[0][:, None] if bias else 0)
        losses = loss(outputs.flatten(0, 1), torch.cat([targets] * len(part)))
        decay = (trial.optimizer.coupled.gradient(part) * part).sum(1) / 2
        risks.append(losses.view(len(part), -1).mean(1) + decay)
    return torch.cat(risks).double()
