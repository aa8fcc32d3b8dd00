"""Every algorithm, outer step and local optimizer, held to the independent implementation."""

import numpy as np
import pytest
from torch import nn

from auxfed_client.data.sampling import Sampler
from auxfed_client.randomness import Purpose, derive
from reference import Reference, mlp_gradient
from support import clients, flat, run, seeded

ALGORITHMS = [
    "algorithm.name=fedavg",
    "algorithm.name=auxmom algorithm.a=0.3",
    "algorithm.name=auxmom algorithm.a=1",
    "algorithm.name=auxmom algorithm.a=0.3 algorithm.form=shared",
    "algorithm.name=auxmvr algorithm.a=0.3",
    "algorithm.name=auxmvr algorithm.a=0.3 algorithm.form=shared",
    "algorithm.name=fedprox algorithm.mu=0.5",
    "algorithm.name=scaffold",
    "algorithm.name=fednova",
    "algorithm.name=feddyn algorithm.mu=0.5",
    "algorithm.name=mime algorithm.beta=0.6",
    "algorithm.name=mimelite algorithm.beta=0.6",
    "algorithm.name=naive",
    "algorithm.name=target_only",
]
ENGINES = ["execution.engine=loop", "execution.engine=batched"]
FULL = "local.steps=3 local.batch_size=full algorithm.probe_batch_size=full"
# The first layer is wide enough for the batched engine to keep it in low rank; the second isn't.
DATA = clients([2, 7, 4, 5, 1, 3], shape=(100,))
MODEL = seeded(lambda: nn.Sequential(nn.Linear(100, 80), nn.Tanh(), nn.Linear(80, 3)))


def assert_exact(*overrides):
    result = run(
        "rounds=5 cohort.size=4 execution.chunk_size=3", *overrides, model=MODEL, train=DATA
    )
    local, probe_size = result.experiment.local, result.experiment.algorithm.probe_batch_size

    def batches(purpose, round, client):
        sampler = Sampler(local.batch_size, local.steps, local.epochs)
        sampler = Sampler(probe_size) if purpose == "probe" else sampler
        seed = derive(0, Purpose[purpose.upper()], round, client)
        rows, sizes = sampler.draw(len(DATA[client]), seed)
        return np.split(rows, np.cumsum(sizes)[:-1])

    reference = Reference(
        result.experiment,
        flat(MODEL).numpy(),
        [[column.numpy() for column in dataset.tensors] for dataset in DATA],
        mlp_gradient([p.shape for p in MODEL.parameters()]),
        None if local.batch_size == "full" else batches,
    )
    for record in result.history:
        reference.play(record["round"], record["clients"])
    assert np.abs(reference.x - flat(MODEL).numpy()).max() > 1e-3
    np.testing.assert_allclose(flat(result.model), reference.x, rtol=0, atol=1e-9)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    "setting",
    [
        FULL,
        f"{FULL} local.weight_decay=0.1 cohort.weighting=uniform algorithm.probe_clients=all",
        "local.epochs=2 local.batch_size=2 algorithm.probe_batch_size=3 local.weight_decay=0.1",
        "local.epochs=2 local.batch_size=2 local.momentum=0.8 local.clip=2 local.weight_decay=0.1",
    ],
)
def test_algorithms(algorithm, engine, setting):
    assert_exact(algorithm, engine, setting)


@pytest.mark.parametrize("name", ["lookahead", "momentum", "nesterov", "adam", "yogi", "adagrad"])
def test_outer_steps(name):
    assert_exact(FULL, f"outer.optimizer={name} outer.alpha=0.05 outer.beta=0.7")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("state", ["reset", "keep"])
@pytest.mark.parametrize("optimizer", ["sgd local.momentum=0.9", "adam", "adamw"])
def test_local_optimizers(optimizer, state, engine):
    settings = (
        "local.epochs=1 local.batch_size=2 local.weight_decay=0.1 local.lr=0.01 local.eps=1e-4"
    )
    assert_exact(settings, f"local.optimizer={optimizer} local.state={state}", engine)


@pytest.mark.ray
@pytest.mark.parametrize("form, engine", [("shared", ENGINES[0]), ("per_client", ENGINES[1])])
def test_on_ray(running_ray, form, engine):
    assert_exact(FULL, f"algorithm.form={form} execution.backend=ray execution.workers=1", engine)
