"""`local.lr: auto`, on least squares, whose δ and L are known, and on problems that blow up."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import zoo
from aux_opt.algorithms.auxmom import PerClientAuxMOM
from aux_opt.auto_lr import Controller, Reading
from auxfed import DivergedError, InputError, resume, sweep
from support import clients, experiment, flat, run, same_bits, seeded, untimed

AUTO = "local.lr=auto algorithm.a=1"
SQUARES = f"{AUTO} loss=mse local.batch_size=full algorithm.probe_batch_size=full"
OBJECTS = {"model": seeded(lambda: nn.Linear(5, 3)), "train": clients([10] * 8)}
VECTOR = 18 * 8


def test_auxmom_as_an_object_finds_the_step_that_it_does_by_name():
    given = run(AUTO, algorithm=PerClientAuxMOM(probe_batch_size=256), **OBJECTS)
    assert same_bits(given.model, run(AUTO, **OBJECTS).model)


def scalar(curvatures):
    """Client i's loss is c_i·(w − 3)²/2."""
    inputs = [torch.full((2, 1), math.sqrt(c / 2), dtype=torch.float64) for c in curvatures]
    model = seeded(lambda: nn.Linear(1, 1, bias=False))
    return {"model": model, "train": [TensorDataset(x, 3 * x) for x in inputs]}


def regression(scales, seed=0):
    rng = torch.Generator().manual_seed(seed)
    truth = torch.randn(6, 1, generator=rng).double()
    inputs = [scale * torch.randn(30, 6, generator=rng).double() for scale in scales]
    model = seeded(lambda: nn.Linear(6, 1, bias=False))
    return {"model": model, "train": [TensorDataset(x, x @ truth) for x in inputs]}, truth[:, 0]


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_the_estimates_are_the_problems_own_and_hold_the_product(engine):
    words = f"rounds=8 local.steps=20 outer.alpha=0.1 execution.engine={engine}"
    history = run(SQUARES, words, **scalar([1, 5])).history
    smoothness, dissimilarity = math.sqrt((1 + 5**4) / (1 + 5**2)), math.sqrt(8)
    assert history[0]["lr"] == pytest.approx(4 / 20 / smoothness)
    assert history[-1]["smoothness"] == pytest.approx(smoothness)
    assert history[-1]["dissimilarity"] == pytest.approx(dissimilarity)
    assert history[-1]["lr"] * 20 * dissimilarity == pytest.approx(3)


def test_with_like_clients_the_smoothness_bounds_it():
    last = run(SQUARES, "rounds=9 local.steps=2 outer.alpha=0.1", **scalar([7, 7])).history[-1]
    assert last.get("dissimilarity", 0) < 1e-6 and last["lr"] * 7 == pytest.approx(1.4)


@pytest.mark.parametrize("form", ["per_client", "shared"])
def test_the_rounds_are_those_of_the_recorded_step_sizes(form, monkeypatch):
    words = f"rounds=5 cohort.size=5 local.batch_size=4 algorithm.form={form} local.schedule=cosine"
    steered = run(AUTO, words, **OBJECTS)
    sizes = [record["lr"] for record in steered.history]
    monkeypatch.setattr(
        "auxfed_common.settings.training.Schedule.factor",
        lambda self, round: sizes[round - 1] if self.kind == "cosine" else 1,
    )
    assert len(set(sizes)) == 5
    assert same_bits(run(AUTO, words, "local.lr=1", **OBJECTS).model, steered.model)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_it_finds_the_solution_at_any_scale(scale):
    objects, truth = regression([scale, 2 * scale, 3 * scale, scale])
    result = run(AUTO, "loss=mse rounds=25 local.batch_size=8", **objects)
    torch.testing.assert_close(flat(result.model), truth, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_a_round_that_a_sharp_client_blows_up_is_undone(tmp_path):
    objects, truth = regression([1] * 19 + [10], seed=1)
    words = AUTO, "seed=1 loss=mse cohort.size=4 local.batch_size=8 algorithm.a=0.99"
    whole = run("local.steps=10", *words, "rounds=60", **objects)
    first = next(record for record in whole.history if record.get("undone"))
    assert first["clients"] == [] and first["bytes_up"] >= 8 * 6 * 8 and first["round"] > 1
    assert first["unused"] == 4
    assert whole.history[first["round"]]["lr"] <= first["lr"] / 2
    assert whole.history[first["round"] - 2]["train_loss"] == first["train_loss"]
    torch.testing.assert_close(flat(whole.model), truth, rtol=0, atol=0.05)
    run("local.steps=10", *words, f"rounds={first['round']}", out=tmp_path, **objects)
    resumed = resume(tmp_path, {"rounds": first["round"] + 2}, progress=False, **objects)
    assert untimed(resumed.history) == untimed(whole.history[: first["round"] + 2])


def test_a_fault_that_no_step_size_cures_still_ends_the_run():
    objects, _ = regression([1, 1])
    with pytest.raises(DivergedError):
        run(AUTO, "loss=mse rounds=400 outer.optimizer=adam outer.alpha=1e12", **objects)


def test_a_run_that_starts_at_the_solution_stays_there():
    objects = scalar([2, 8])
    nn.init.constant_(objects["model"].weight, 3)
    assert flat(run(SQUARES, **objects).model).tolist() == [3]


def test_a_cohorts_noise_lowers_it_as_the_root_of_the_rounds():
    reading = Reading(gradient=9, curvature=0, signal=1, gradient_noise=4, between=1, within=0)
    start = Controller(0.3, math.inf, reading, growing=False)
    sampled = everyone = start
    for _ in range(60):
        sampled, everyone = (
            sampled.updated(reading, 10, 1, 0.1),
            everyone.updated(reading, 10, 1, 0),
        )
    assert (everyone.lr, sampled.lr) == (0.3, pytest.approx(0.3 / math.sqrt(1 + 0.1 * 60 * 0.5)))


def test_its_gradients_bytes_and_time_are_counted():
    words = "local.batch_size=4 system.examples_per_second=1 system.speed_spread=0"
    steered, fixed = (run(AUTO, words, lr, **OBJECTS).history for lr in ("", "local.lr=0.1"))
    names = "exchanges", "h_calls", "h_examples", "bytes_down", "bytes_up", "simulated_seconds"
    first, second = ([steered[n][name] - fixed[n][name] for name in names] for n in (0, 1))
    assert first == [0, 4 * 7, 4 * 7 * 4, 0, 4 * 2 * 8, 7 * 4]
    assert second == [0, 2 * 5, 2 * 5 * 4, 2 * VECTOR, 2 * (VECTOR + 5 * 8), 5 * 4]


def test_measuring_costs_nobody_a_race(caplog):
    words = "local.batch_size=4 system.examples_per_second=1 system.speed_spread=0"
    raced = run(AUTO, words, "cohort.size=3 cohort.extra=4", **OBJECTS).history
    assert all((len(r["clients"]), r["exchanges"]) == (3, 3) for r in raced)
    assert all("dissimilarity" in record for record in raced[1:]) and not caplog.text
    late, deadline = [], "local.steps=2 system.deadline_seconds=15"
    with pytest.raises(InputError, match="No round had an update"):
        run(AUTO, words, deadline, callbacks=[late.append], **OBJECTS)
    assert [record["unmeasured"] for record in late] == [1] * 3
    assert "no answer from those who were to measure" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        "cohort.size=3 system.dropout=0.5 system.late_dropout=0.2 outer.optimizer=nesterov",
        "algorithm.name=auxmvr algorithm.a=0.5 local.epochs=1 local.momentum=0.5 cohort.size=1",
        pytest.param(
            "model.personal=*bias evaluation.fine_tune_steps=2 partition.test_fraction=0.3",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "compression.probe=sign aggregation.rule=median cohort.size=4 cohort.extra=3",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_it_resumes_exactly(settings, tmp_path):
    objects = {"model": zoo.dropout, "train": clients([9, 12, 7, 20, 8, 6, 11])}
    words = AUTO, "local.batch_size=4", settings
    whole = run(*words, "rounds=7", **objects)
    run(*words, "rounds=4", out=tmp_path, **objects)
    resumed = resume(tmp_path, {"rounds": 7}, progress=False, **objects)
    assert same_bits(resumed.model, whole.model)
    assert untimed(resumed.history) == untimed(whole.history)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("algorithm.name=fedavg", "auxmom or auxmvr"),
        ("local.optimizer=adam", "sgd"),
        ("helper.kind=coreset", "helper.kind: own"),
        ("algorithm.form=shared asynchrony.concurrency=2 asynchrony.buffer=2", "asynchrony"),
        ("privacy.clip=1 privacy.probe_clip=1 privacy.noise_multiplier=1", "privacy"),
        ("compression.update.kind=randk compression.update.fraction=0.1", "randk"),
        ("attack.kind=sign_flip attack.clients=[0]", "attack"),
    ],
)
def test_where_it_doesnt_apply_it_is_refused(settings, said):
    with pytest.raises(InputError, match=f"local.lr: auto needs .*{said}"):
        run(AUTO, settings, **OBJECTS)


def test_a_spike_cuts_it_gradually_and_is_made_good():
    calm = Reading(gradient=1, curvature=0, signal=1, gradient_noise=0, between=1, within=0)
    steering, sizes = Controller(0.3, math.inf, calm, settled=0.3, growing=False), []
    for reading in [calm._replace(between=100), *[calm] * 30]:
        sizes.append((steering := steering.updated(reading, 10, 1, 0)).lr)
    assert sizes[:2] == pytest.approx([0.27, 0.243]) and sizes[-1] == 0.3


def test_a_leap_in_the_loss_halves_it():
    steering, sizes = Controller(0.4, math.inf, Reading()), []
    for loss in (2, 1, 1.3, 1.5, 1.6):
        sizes.append((steering := steering.with_loss(loss, True)).lr)
    assert sizes == [0.4, 0.4, 0.4, 0.2, 0.2]


@pytest.mark.parametrize(
    ("second_loss", "expected"), [(2.29, [0.1, 0.1, 0.05]), (2, [0.1, 0.13, 0.169])]
)
def test_after_a_plateau_it_falls_as_the_gradient_grows(second_loss, expected):
    calm = Reading(gradient=1, curvature=25, signal=1, gradient_noise=0, between=0, within=0)
    steering, sizes = Controller(0.1, 0.169, calm), []
    for loss, reading in [(2.3, calm), (second_loss, calm), (1.5, calm._replace(gradient=16))]:
        steering = steering.with_loss(loss, False).updated(reading, 10, 1, 0)
        sizes.append(steering.lr)
    assert sizes == pytest.approx(expected)


def test_a_sweep_with_it_can_be_added_to(tmp_path, monkeypatch):
    monkeypatch.setattr("auxfed.sweeps.sweep.write_report", lambda *_: None)
    for seeds in ([0], [0, 1]):
        found = sweep(experiment(AUTO), {}, seeds, tmp_path, progress=False, **OBJECTS)
    assert found.frame()["seed"].tolist() == [0, 1]
