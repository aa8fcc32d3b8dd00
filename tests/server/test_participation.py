"""Who is asked, and who is waited for, in rounds that wait."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from auxfed import Candidates, InputError, resume
from auxfed.network.selectors import by_size
from support import ROOT, clients, flat, run, same_bits, seeded, untimed, write_trace

SIZES = [4, 8, 12, 6, 20, 10]
MODEL, DATA = seeded(lambda: nn.Linear(5, 3)), clients(SIZES)
OBJECTS = {"model": MODEL, "train": DATA}
VECTOR = 18 * 8
FEDAVG = "algorithm.name=fedavg local.steps=1 local.batch_size=full"
PRIVATE = "privacy.clip=1 privacy.noise_multiplier=1"


def loss(client, model=MODEL):
    return nn.functional.cross_entropy(model(DATA[client].tensors[0]), DATA[client].tensors[1])


def gradient(client):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss(client), MODEL.parameters())])


def latencies(folder, seconds):
    rows = [{"client": i, "latency_seconds": s} for i, s in enumerate(seconds)]
    return f"system.trace={write_trace(folder, rows)}"


def test_by_size_draws_one_after_another_in_proportion_to_the_examples_left():
    sizes, draws = np.array([1, 3, 6]), 20_000
    candidates = Candidates(1, 2, np.arange(3), sizes, np.random.default_rng(0), {}, None, None)
    pairs = Counter(tuple(by_size(candidates).tolist()) for _ in range(draws))
    assert len(pairs) == 6
    for (first, second), count in pairs.items():
        chance = sizes[first] / 10 * sizes[second] / (10 - sizes[first])
        assert count / draws == pytest.approx(chance, abs=0.01)


@pytest.mark.parametrize("sampling", ["by_size", "power_of_choice"])
@pytest.mark.parametrize("algorithm", ["fedavg", "auxmom"])
def test_a_cohort_drawn_by_size_is_averaged_equally(sampling, algorithm):
    words = f"rounds=1 cohort.size=3 cohort.sampling={sampling} algorithm.name={algorithm}"
    result = run(FEDAVG, words, **OBJECTS)
    mean = torch.stack([gradient(client) for client in result.history[0]["clients"]]).mean(0)
    torch.testing.assert_close(flat(result.model), flat(MODEL) - 0.05 * mean, rtol=0, atol=1e-12)


def test_power_of_choice_keeps_the_highest_losses_and_pays_for_asking(tmp_path):
    words = FEDAVG, "cohort.size=2 cohort.sampling=power_of_choice cohort.candidates=6"
    words += (latencies(tmp_path, [1, 2, 3, 4, 5, 6]),)
    models = [MODEL, run(*words, "rounds=1", **OBJECTS).model]
    for model, record in zip(models, run(*words, "rounds=2", **OBJECTS).history, strict=True):
        highest = sorted(range(6), key=lambda client: -loss(client, model).item())[:2]
        assert record["clients"] == sorted(highest)
        assert (record["loss_queries"], record["loss_examples"]) == (6, sum(SIZES))
        assert (record["bytes_down"], record["bytes_up"]) == (6 * VECTOR, 2 * VECTOR + 6 * 8)
        assert (record["exchanges"], record["simulated_seconds"]) == (2, 6 + max(highest) + 1)


def test_power_of_choice_passes_over_those_who_dont_answer():
    words = "rounds=12 cohort.size=2 cohort.sampling=power_of_choice cohort.candidates=6"
    absent = run(FEDAVG, "rounds=12 system.dropout=0.6", **OBJECTS).history
    chosen = run(FEDAVG, words, "system.dropout=0.6", **OBJECTS).history
    for present, record in zip(absent, chosen, strict=True):
        assert set(record["clients"]) <= set(present["clients"])
        assert len(record["clients"]) == min(2, len(present["clients"]))
        assert record["loss_queries"] == len(present["clients"])


def test_over_selection_keeps_the_first_to_answer_and_pays_for_all(tmp_path):
    trace = latencies(tmp_path, [5, 1, 9, 2, 7, 3])
    asked = run(FEDAVG, "rounds=5 cohort.size=4", **OBJECTS).history
    raced = run(FEDAVG, "rounds=5 cohort.size=2 cohort.extra=2", trace, **OBJECTS).history
    for everyone, record in zip(asked, raced, strict=True):
        first = sorted(everyone["clients"], key=[5, 1, 9, 2, 7, 3].__getitem__)[:2]
        assert (record["clients"], record["unused"]) == (sorted(first), 2)
        assert record["simulated_seconds"] == [5, 1, 9, 2, 7, 3][first[1]]
        assert (record["bytes_down"], record["bytes_up"]) == (4 * VECTOR, 2 * VECTOR)


def test_with_a_probe_the_first_to_answer_it_are_the_cohort(tmp_path):
    words = "rounds=1 algorithm.probe_batch_size=full local.steps=2 local.batch_size=full"
    trace = latencies(tmp_path, [5, 1, 9, 2, 7, 3])
    raced = run(words, "cohort.size=3 cohort.extra=3", trace, **OBJECTS)
    alone = run(words, model=MODEL, train=DATA[1::2])
    assert (raced.history[0]["clients"], raced.history[0]["simulated_seconds"]) == ([1, 3, 5], 6)
    torch.testing.assert_close(flat(raced.model), flat(alone.model), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "size", ["cohort.size=2", "asynchrony.concurrency=2 asynchrony.buffer=2"], ids=["sync", "async"]
)
def test_a_selectors_state_lasts_through_a_resume(size, tmp_path):
    words = FEDAVG, size, f"code={ROOT}/examples/own_selector cohort.sampling=fair:least_seen"
    words += ("cohort.args.clients=6",)
    whole = run(*words, "rounds=6", **OBJECTS)
    run(*words, "rounds=2", out=tmp_path, **OBJECTS)
    resumed = resume(tmp_path, ["rounds=6"], progress=False, **OBJECTS)
    cohorts = [record["clients"] for record in whole.history]
    assert sorted(np.ravel(cohorts[:3])) == sorted(np.ravel(cohorts[3:])) == [*range(6)]
    assert untimed(resumed.history) == untimed(whole.history)
    assert same_bits(resumed.model, whole.model)


def test_a_selector_reads_speeds_and_losses(tmp_path):
    rows = [{"client": i, "examples_per_second": s} for i, s in enumerate([5, 1, 9, 2, 7, 3])]
    words = FEDAVG, f"rounds=1 cohort.size=2 system.trace={write_trace(tmp_path, rows)}"
    (record,) = run(*words, "cohort.sampling=choosers:fastest", **OBJECTS).history
    assert record["clients"] == [2, 4] and "loss_queries" not in record
    (record,) = run(*words, "cohort.sampling=choosers:worst_served", **OBJECTS).history
    assert record["clients"] == [max(range(6), key=loss)] and record["loss_queries"] == 6


def test_a_selector_may_choose_nobody():
    result = run("cohort.size=2 cohort.sampling=choosers:once", **OBJECTS)
    assert [record["clients"] for record in result.history] == [[0], [], []]
    assert len({record["train_loss"] for record in result.history}) == 1


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("cohort.args.clients=[1,1]", "returns client 1, twice"),
        ("cohort.args.clients=[6]", "client 6, who isn't among the candidates"),
        ("cohort.args.clients=[0.5]", "not a list of numbers"),
        ("cohort.args.clients=[0,1,2]", "returns 3 clients, and was asked for 2"),
        ("cohort.args.client=[0]", "client"),
        ("cohort.sampling=choosers:forgetful", r"state\['count'\] must be a tensor"),
        (f"{PRIVATE} privacy.level=example cohort.sampling=choosers:worst_served", "no noise"),
    ],
)
def test_a_selectors_slips_are_named(settings, said):
    with pytest.raises(InputError, match=said):
        run(FEDAVG, "cohort.size=2 cohort.sampling=choosers:always", settings, **OBJECTS)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("cohort.size=all cohort.extra=1", "needs a number as cohort.size"),
        ("cohort.size=all cohort.sampling=by_size", "needs a number as cohort.size"),
        ("cohort.extra=5", "would ask 7 clients"),
        ("cohort.extra=1 cohort.sampling=poisson", "needs a cohort of fixed size"),
        ("cohort.sampling=power_of_choice cohort.candidates=1", "cohort.candidates"),
        ("cohort.sampling=by_size algorithm.name=scaffold", "reads the cohort's share"),
        (
            "cohort.sampling=by_size algorithm.name=auxmom algorithm.probe_clients=4",
            "cohort or all",
        ),
        ("cohort.sampling=uniform cohort.args.clients=[0]", "selector of your own"),
        (f"{PRIVATE} cohort.sampling=by_size", "Poisson"),
        (f"{PRIVATE} cohort.sampling=uniform cohort.extra=1", "Poisson"),
        (f"{PRIVATE} privacy.level=example cohort.sampling=power_of_choice", "needs noise"),
    ],
)
def test_what_has_no_meaning_is_refused(settings, said):
    with pytest.raises(InputError, match=said):
        run(FEDAVG, "cohort.size=2", settings, **OBJECTS)
