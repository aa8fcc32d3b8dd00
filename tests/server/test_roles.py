"""Targets other than the clients' average, and helpers other than their own data."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from auxfed import InputError
from auxfed.preparation.data import Objects
from auxfed.preparation.setup import prepare
from support import clients, experiment, flat, run, same_bits, seeded

MODEL = seeded(lambda: nn.Linear(5, 3))
FULL = "local.batch_size=full algorithm.probe_batch_size=full"


def problem(settings, train, model=MODEL):
    return prepare(experiment(settings), Objects(model, train)).problem


@pytest.mark.parametrize("engine", [pytest.param("loop", marks=pytest.mark.slow), "batched"])
@pytest.mark.parametrize(
    "settings",
    [
        "target.kind=client target.client=1",
        pytest.param(
            "target.kind=server target.examples=20 helper.kind=unlabeled", marks=pytest.mark.slow
        ),
        "target.kind=server target.examples=20 helper.kind=unlabeled helper.labels=predicted",
        pytest.param("helper.kind=coreset helper.fraction=0.5", marks=pytest.mark.slow),
        "helper.kind=coreset helper.fraction=0.3 helper.method=kmeans",
        "helper.kind=noisy_labels helper.noise=1",
    ],
)
def test_auxmom_reaches_the_minimum_of_f_whatever_the_helper(settings, engine):
    common = f"{FULL} {settings} execution.engine={engine} rounds=25 evaluation.every=99"
    common += " local.steps=3 local.lr=0.06 local.weight_decay=3 evaluation.metrics=[grad_norm]"
    objects = {"model": MODEL, "train": clients([20, 30, 25])}
    assert run(common, "algorithm.a=1", **objects).history[-1]["grad_norm"] < 1e-4
    if engine == "loop":  # the helpers do differ from f
        assert run(common, "algorithm.name=naive", **objects).history[-1]["grad_norm"] > 1e-2


def test_a_number_that_is_another_clients_name_is_refused():
    named = dict(zip("123", clients([6, 6, 6]), strict=True))
    with pytest.raises(InputError, match="1 is the number of the client named '2'"):
        run("target.kind=client target.client=1", model=MODEL, train=named)
    result = run("rounds=1 target.kind=client target.client='1'", model=MODEL, train=named)
    assert result.history[0]["clients"] == [1, 2]


def test_a_personalised_run_is_scored_as_its_client_would_score_it():
    data, test = clients([12, 9, 9]), clients([60], seed=1)[0]
    result = run("target.kind=client", model=MODEL, train=data, test=test)
    assert all(record["clients"] == [1, 2] for record in result.history)
    x, y = test.tensors
    right = (result.model(x).argmax(1) == y).double()
    expected = sum(right[y == label].mean() / 12 for label in data[0].tensors[1])
    assert result.history[-1]["test_accuracy"] == pytest.approx(expected.item())
    own_loss = nn.functional.cross_entropy(result.model(data[0][:][0]), data[0][:][1])
    assert result.history[-1]["train_loss"] == pytest.approx(own_loss.item())


def test_a_client_with_held_out_examples_is_scored_on_those():
    setup = prepare(
        experiment("target.kind=client data.test_fraction=0.5"), Objects(MODEL, clients([20, 20]))
    )
    np.testing.assert_array_equal(setup.held_out()["test"] > 0, setup.problem.data.test_owners == 0)


@pytest.mark.parametrize("labels", ["random", "predicted"])
def test_unlabeled_helpers_never_read_the_true_labels(labels):
    settings = f"target.kind=server target.examples=6 helper.kind=unlabeled helper.labels={labels}"
    data = clients([15, 15])
    held = problem(settings, data).data.server.inputs
    scrambled = [
        TensorDataset(x, torch.where(torch.isin(x[:, 0], held[:, 0]), y, (y + 1) % 3))
        for x, y in (own.tensors for own in data)
    ]
    first, second = (run(settings, model=MODEL, train=train) for train in (data, scrambled))
    assert same_bits(first.model, second.model)


@pytest.mark.parametrize("noise", [0, 0.3, 1])
def test_noise_is_the_share_of_wrong_labels(noise):
    made = problem(f"helper.kind=noisy_labels helper.noise={noise}", clients([2000]))
    wrong = made.helper.examples.targets != made.target.examples.targets
    assert wrong.double().mean().item() == pytest.approx(noise, abs=0.03 * (0 < noise < 1))


def test_rotated_helpers_are_probed_on_the_same_examples_as_f():
    data, model = clients([30], (1, 4, 4)), nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    turned = problem("helper.kind=rotated helper.angle=90", data, model).helper.examples.inputs
    torch.testing.assert_close(turned, data[0].tensors[0].rot90(1, (2, 3)), rtol=0, atol=1e-6)
    settings = "helper.kind=rotated helper.angle=0 algorithm.probe_batch_size=3"
    record = run(settings, "evaluation.metrics=[drift]", model=model, train=data).history[-1]
    assert record["momentum_norm"] < 1e-12  # the noise cancels


def test_a_kmeans_coreset_of_repeated_points_is_the_whole_data():
    x, y = clients([3])[0].tensors
    repeats = torch.tensor([1, 4, 10])
    data = [TensorDataset(x.repeat_interleave(repeats, 0), y.repeat_interleave(repeats))]
    settings = f"{FULL} algorithm.name=fedavg"
    coreset = "helper.kind=coreset helper.method=kmeans helper.fraction=1"
    assert len(problem(coreset, data).helper.partition.indices(0)) == 3
    small, whole = (run(settings, extra, model=MODEL, train=data) for extra in (coreset, ""))
    torch.testing.assert_close(flat(small.model), flat(whole.model))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("target.kind=client target.client=2", "target.client"),
        ("target.kind=client cohort.size=2", "cohort.size"),
        ("target.kind=server target.examples=50", "target.examples"),
        ("helper.kind=rotated", "needs images"),
        ("algorithm.name=collections:Counter", "aux_opt.Algorithm"),
    ],
)
def test_impossible_roles_are_refused(settings, named):
    with pytest.raises(InputError, match=named):
        run(settings, model=MODEL, train=clients([5, 5]))
