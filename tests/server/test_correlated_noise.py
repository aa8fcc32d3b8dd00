"""DP-FTRL: its matrices and accounts against outside values, and the noise that runs really add."""

import itertools
import json

import numpy as np
import pytest
import torch
from scipy import linalg
from torch import nn
from torch.utils.data import TensorDataset

from aux_opt import Algorithm
from aux_opt.pipeline.correlation import Banded, BufferedToeplitz, best_blt
from auxfed import InputError, resume
from auxfed.network.population import Population
from auxfed.privacy.accountant import Accountant, Release
from auxfed.privacy.accounting import ClientAccounting
from auxfed.privacy.schedule import Schedule
from auxfed_client.data.partition import Partition
from support import ROOT, clients, flat, run, same_bits, seeded, untimed

OUTSIDE = json.loads((ROOT / "tests/fixtures/correlated.json").read_text())
"""From jax-privacy and dp-accounting, by experiments/correlated_oracle.py."""
BLT = BufferedToeplitz(*map(tuple, OUTSIDE["blt"].values()))
ON = "algorithm.name=fedavg privacy.clip=0.1 privacy.noise_multiplier=2 cohort.size=2"
BANDED = "privacy.noise=banded privacy.bands=3"
BUFFERED = "privacy.noise=blt privacy.separation=3 privacy.rounds=7"
OBJECTS = {"model": seeded(lambda: nn.Linear(5, 3)), "train": clients([4] * 20)}
STILL = {  # every gradient is zero, so the weights move by the noise alone
    "model": seeded(lambda: nn.Linear(4000, 5, bias=False)),
    "train": [TensorDataset(torch.zeros(5, 4000), torch.arange(5)) for _ in range(8)],
}


def matrix_of(bands):
    return BLT if bands is None else Banded(bands)


def lower_triangular(column):
    return np.tril(linalg.toeplitz(column))


@pytest.mark.parametrize("bands, expected", OUTSIDE["noise"])
def test_the_noise_is_jax_privacys(bands, expected):
    memory, found = [], []
    for z in torch.tensor(OUTSIDE["normals"], dtype=torch.float64):
        noise, memory = matrix_of(bands).next_noise(z, memory)
        found.append(noise.tolist())
    np.testing.assert_allclose(found, expected, atol=1e-12)
    assert len(memory) == (bands - 1 if bands else 4)


@pytest.mark.parametrize("bands, rounds, separation, expected", OUTSIDE["squared_sensitivity"])
def test_the_sensitivity_is_jax_privacys(bands, rounds, separation, expected):
    assert matrix_of(bands).sensitivity(rounds, separation) ** 2 == pytest.approx(expected, 1e-10)


@pytest.mark.parametrize("bands, separation", [(None, 1), (None, 3), (2, 3), (5, 2), (9, 4)])
def test_no_visits_and_no_updates_exceed_the_sensitivity(bands, separation):
    matrix, rng, worst = matrix_of(bands), np.random.default_rng(0), 0
    c = lower_triangular(matrix.column(9))
    for visits in itertools.product([0, 1], repeat=9):
        if (np.diff(np.flatnonzero(visits)) >= separation).all():
            turned = rng.standard_normal((9, 3))
            turned /= np.linalg.norm(turned, axis=1, keepdims=True)
            for updates in (turned, np.ones((9, 1))):
                worst = max(worst, np.linalg.norm(c @ (np.array(visits)[:, None] * updates)))
    assert worst == pytest.approx(matrix.sensitivity(9, separation), 1e-12)


@pytest.mark.parametrize("rounds, separation, theirs", OUTSIDE["least_error"])
def test_the_chosen_blt_is_as_good_as_jax_privacys(rounds, separation, theirs):
    best = best_blt(rounds, separation)
    last = linalg.solve_toeplitz((best.column(rounds), np.eye(rounds)[0]), np.eye(rounds)[0])
    assert best.summed_deviation(rounds) == pytest.approx(np.linalg.norm(last.cumsum()), 1e-9)
    error = (best.sensitivity(rounds, separation) * best.summed_deviation(rounds)) ** 2
    assert 0.99 * theirs < error < 1.001 * theirs
    assert (best.column(rounds).diff() <= 0).all() and best.column(rounds)[-1] >= 0


def assert_epsilons(z, rate, schedule, rounds, expected):
    for method, name, slack in [("rdp", "rdp", 0.03), ("prv", "tight", 0.02)]:
        accountant = Accountant({"update": z}, 1e-5, method)
        planned = ClientAccounting(accountant, [Release(("update",), rate)], schedule).planned
        assert accountant.epsilon(planned(rounds)) == pytest.approx(expected[name], abs=slack)
        assert accountant.epsilon(planned(rounds)) >= expected["tight"]


@pytest.mark.parametrize("z, rounds, bands, q, expected", OUTSIDE["amplified"])
def test_amplified_bands_cost_what_dp_accounting_says(z, rounds, bands, q, expected):
    assert_epsilons(z, q * bands, Schedule(bands, Banded(bands), rounds), rounds, expected)


@pytest.mark.parametrize("z, expected", OUTSIDE["gaussian"])
def test_a_whole_run_under_a_blt_is_one_gaussian(z, expected):
    assert_epsilons(z, 0.3, Schedule(10, BLT, 50), 50, expected)


def test_runs_record_those_epsilons():
    z, rounds, bands, _, expected = OUTSIDE["amplified"][0]
    words = f"privacy.noise_multiplier={z} rounds={rounds} privacy.bands={bands}"
    spent = [record["epsilon"] for record in run(ON, BANDED, words, **OBJECTS).history]
    assert spent[-1] == pytest.approx(expected["rdp"], abs=0.03)
    assert np.flatnonzero(np.diff(spent)).tolist() == [3, 7, 11]  # when another turn can begin
    spent = [record["epsilon"] for record in run(ON, BUFFERED, "rounds=8", **OBJECTS).history]
    assert spent[6] == pytest.approx(OUTSIDE["gaussian"][1][1]["rdp"], abs=0.01)
    assert (np.diff(spent) > 0).all()


def test_the_sampler_keeps_visits_apart_and_each_client_to_itself():
    def visits(seed):
        partition, ids = Partition.of_sizes([1] * 40), np.arange(40)
        population = Population(partition, ids, "uniform", seed, poisson=True, separation=4)
        return [np.isin(np.arange(40), population.cohort(round, 5)) for round in range(1, 25)]

    joined = np.array([visits(seed) for seed in range(200)])  # [seed, round, client]
    for own in joined.transpose(0, 2, 1).reshape(-1, 24):
        assert not (np.diff(np.flatnonzero(own)) % 4).any()
    np.testing.assert_allclose(joined.mean((0, 2)), 5 / 40, atol=0.015)
    assert joined.sum(2).var() == pytest.approx(5 * (1 - 5 / 40), rel=0.08)  # as if independent


def square_root(bands, rounds):
    root = linalg.sqrtm(np.tril(np.ones((rounds, rounds))))[:, 0]
    return np.where(np.arange(rounds) < bands, root, 0)


def expected_noise(privacy, rounds):
    """Returns the matrix that takes standard normals to each round's noise on Δ."""
    if privacy.noise == "banded":
        c = square_root(privacy.bands, rounds)
    else:
        powers = np.array(privacy.blt_decays) ** np.arange(rounds - 1)[:, None]
        c = np.concatenate([[1], powers @ privacy.blt_scales])
    c = lower_triangular(c)
    amplified = privacy.noise == "banded" and privacy.bands <= privacy.separation
    visits = c[:, 0] if amplified else c[:, :: privacy.separation].sum(1)
    return np.linalg.inv(c) * 2 * np.linalg.norm(visits) * 0.1 / 2


@pytest.mark.parametrize(
    "settings", [BANDED, BUFFERED, f"{BANDED} privacy.separation=2 privacy.rounds=7"]
)
def test_the_noise_has_its_covariance_across_rounds_and_across_a_resume(settings, tmp_path):
    settings += " privacy.rounds=7"
    first = run(ON, settings, "rounds=1", out=tmp_path, **STILL)
    later = [resume(tmp_path, {"rounds": n}, progress=False, **STILL) for n in range(2, 8)]
    weights = torch.stack([flat(STILL["model"]), *(flat(each.model) for each in (first, *later))])
    factor = expected_noise(first.experiment.privacy, 7)
    covariance = factor @ factor.T
    assert covariance[1, 0] < -0.3 * covariance[0, 0]
    np.testing.assert_allclose(weights.diff(dim=0).cov(), covariance, atol=0.04 * covariance.max())
    recorded = [0.1 / 2 * record["weights_noise"] for record in later[-1].history]
    np.testing.assert_allclose(recorded, np.linalg.norm(factor.cumsum(0), axis=1), rtol=1e-9)
    whole = run(ON, settings, "rounds=7", **STILL)
    assert same_bits(whole.model, later[-1].model)
    assert untimed(whole.history) == untimed(later[-1].history)


class Rests(Algorithm):
    """Leaves its update unread in rounds 2 and 3."""

    def round(self, state, net):
        replies = net.exchange(self.train, net.sample(), x=state.x)
        if self.context.round not in (2, 3):
            state[f"noise {self.context.round}"] = replies.mean("delta")
            state.step(replies.mean("delta"))
        return state


def test_the_noise_moves_on_through_rounds_that_read_none():
    words = ON.replace("algorithm.name=fedavg", ""), BUFFERED, "rounds=7"
    result = run(*words, algorithm=Rests(), **STILL)
    factor = expected_noise(result.experiment.privacy, 7)[[0, 3, 4, 5, 6]]
    found, covariance = torch.stack([*result.state.values()]).cov(), factor @ factor.T
    np.testing.assert_allclose(found, covariance, atol=0.04 * covariance.max())


@pytest.mark.parametrize(
    "settings",
    [
        f"{BANDED} algorithm.name=auxmom compression.update=sign",
        f"{BUFFERED} privacy.clip_quantile=0.5 privacy.count_noise=3 aggregation.secure=true",
    ],
)
def test_other_features_resume_with_it_and_keep_the_separation(settings, tmp_path):
    settings += " privacy.rounds=12 privacy.noise_multiplier=null privacy.epsilon=9 cohort.size=5"
    whole = run(ON, settings, "rounds=12", **OBJECTS)
    run(ON, settings, "rounds=5", out=tmp_path, **OBJECTS)
    assert same_bits(resume(tmp_path, ["rounds=12"], progress=False, **OBJECTS).model, whole.model)
    assert 8.98 < whole.history[-1]["epsilon"] <= 9
    cohorts = [set(record["clients"]) for record in whole.history]
    assert not any(cohorts[t] & (cohorts[t + 1] | cohorts[t + 2]) for t in range(10))
    assert any(cohorts[t] & cohorts[t + 3] for t in range(9))
    with pytest.raises(InputError, match="past the budget"):
        resume(tmp_path, ["rounds=13"], progress=False, **OBJECTS)


@pytest.mark.parametrize(
    "settings, message",
    [
        ("privacy.noise=banded", "privacy.bands: banded noise needs it"),
        ("privacy.noise=blt", "privacy.separation: blt needs"),
        ("privacy.bands=3", "no effect unless you set privacy.noise"),
        (
            f"{BANDED} privacy.bands=11",
            "privacy.bands: 2 clients in each of 11 rounds.* 10 or less",
        ),
        ("privacy.separation=2 cohort.size=all", "privacy.separation: 20 clients in each"),
        (f"{BANDED} privacy.population=99 privacy.noise_cohort=40", "more than the 99"),
        (f"{BANDED} privacy.level=example", "privacy.noise is for privacy.level: client"),
        (f"{BANDED} cohort.sampling=uniform", "a sample of fixed size"),
        (f"{BANDED} algorithm.name=auxmom algorithm.probe_clients=all", "out of their turn"),
        (f"{BANDED} algorithm.name=naive target.kind=client privacy.probe_clip=1", "their turn"),
        (f"{BUFFERED} privacy.blt_decays=[0.5,1] privacy.blt_scales=[0.6,0.5]", "at most 1"),
        (f"{BUFFERED} privacy.blt_decays=[1.1] privacy.blt_scales=[0.5]", "privacy.blt_decays"),
        (f"{BUFFERED} rounds=100001", "100,000 rounds or fewer"),
    ],
)
def test_what_the_accounts_cannot_cover_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        run(ON, settings, **OBJECTS)
