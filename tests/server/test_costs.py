"""The accounts and the virtual clock, against sums done by hand."""

import numpy as np
import pytest
from torch import nn

from auxfed import resume
from support import clients, flat, run, same_bits, seeded, untimed

MODEL = seeded(lambda: nn.Linear(5, 3))
VECTOR = 18 * 8
OBJECTS = {"model": MODEL, "train": clients([10] * 4)}
BASE = "rounds=2 cohort.size=2 local.steps=3 local.batch_size=4 algorithm.probe_batch_size=6"


@pytest.mark.parametrize(
    ("settings", "exchanges", "down", "up", "f", "h"),
    [
        ("algorithm.name=fedavg", 1, 2, 2, (0, 0), (6, 24)),
        ("algorithm.name=scaffold", 1, 4, 4, (0, 0), (6, 24)),
        ("algorithm.name=feddyn", 1, 2, 2, (0, 0), (6, 24)),
        ("algorithm.name=auxmom", 2, 4, 4, (2, 12), (6, 24)),
        ("algorithm.probe_clients=all", 2, 6, 6, (4, 24), (6, 24)),
        ("algorithm.form=shared", 2, 4, 4, (2, 12), (12, 48)),
        ("algorithm.name=auxmvr", 2, 8, 6, (4, 24), (6, 24)),
        ("algorithm.name=mime", 2, 4, 4, (2, 20), (12, 48)),
        ("algorithm.name=mimelite", 1, 4, 4, (2, 20), (6, 24)),
        ("algorithm.name=naive", 2, 4, 4, (2, 12), (4, 16)),
        ("algorithm.name=target_only", 1, 2, 2, (2, 12), (0, 0)),
        ("helper.kind=noisy_labels", 2, 4, 4, (2, 12), (8, 36)),
        ("target.kind=client", 2, 5, 3, (1, 6), (8, 36)),
        ("target.kind=server target.examples=2", 1, 4, 2, (1, 2), (8, 36)),
    ],
)
def test_what_a_deployment_would_spend(settings, exchanges, down, up, f, h):
    record = run(BASE, settings, **OBJECTS).history[1]
    sent = record["exchanges"], record["bytes_down"] / VECTOR, record["bytes_up"] / VECTOR
    assert sent == (exchanges, down, up)
    assert (record["f_calls"], record["f_examples"]) == f
    assert (record["h_calls"], record["h_examples"]) == h
    assert "simulated_seconds" not in record


def test_the_clock_adds_latency_links_and_compute_for_each_exchange():
    system = "latency_seconds=1000 download_mbps=2 upload_mbps=1 examples_per_second=3"
    words = [f"system.{word}" for word in [*system.split(), "speed_spread=0", "link_spread=0"]]
    seconds = run(BASE, *words, **OBJECTS).history[0]["simulated_seconds"]
    assert seconds == pytest.approx(2 * (1000 + VECTOR * 8e-6 * 1.5) + (6 + 12) / 3, rel=1e-12)


def test_the_deadline_cuts_off_the_same_slow_clients_every_round():
    settings = "algorithm.name=fedavg local.steps=1 system.examples_per_second=4"
    objects = {"model": MODEL, "train": clients([4] * 40)}
    patient = run(settings, **objects).history
    first, *others = run(settings, "system.deadline_seconds=1", **objects).history
    assert patient[0]["simulated_seconds"] > 1.5 and first["simulated_seconds"] == 1
    assert 10 < len(first["clients"]) < 30 and all(r["clients"] == first["clients"] for r in others)
    assert (first["bytes_down"], first["bytes_up"]) == (40 * VECTOR, len(first["clients"]) * VECTOR)


def test_dropout_repeats_and_is_the_same_for_every_algorithm():
    settings = "rounds=10 local.steps=1 system.dropout=0.2 system.late_dropout=0.5"
    objects = {"model": MODEL, "train": clients([4] * 40)}
    auxmom, again = run(settings, **objects).history, run(settings, **objects).history
    fedavg = run(settings, "algorithm.name=fedavg", **objects).history
    assert untimed(auxmom) == untimed(again)
    assert [r["clients"] for r in auxmom] == [r["clients"] for r in fedavg]
    assert np.mean([r["f_calls"] for r in auxmom]) == pytest.approx(32, abs=3)
    assert np.mean([len(r["clients"]) for r in auxmom]) == pytest.approx(16, abs=3)


@pytest.mark.parametrize("key", ["dropout", "late_dropout"])
@pytest.mark.parametrize("name", ["auxmom", "auxmvr", "scaffold", "mimelite"])
def test_an_empty_round_is_recorded_and_changes_nothing(key, name, tmp_path):
    settings = f"algorithm.name={name} system.{key}=1 outer.optimizer=adam"
    result = run(settings, out=tmp_path, **OBJECTS)
    assert [(r["clients"], r["local_loss"]) for r in result.history] == [([], None)] * 3
    assert same_bits(result.model, MODEL) and not list(tmp_path.glob("checkpoint/clients-*"))


def test_a_round_with_dropouts_is_the_round_of_those_who_stayed():
    settings = "rounds=1 local.batch_size=full algorithm.probe_batch_size=full"
    data = clients(range(3, 11))
    result = run(settings, "system.dropout=0.5", model=MODEL, train=data)
    stayed = [data[client] for client in result.history[0]["clients"]]
    assert 1 < len(stayed) < len(data)
    np.testing.assert_allclose(
        flat(result.model), flat(run(settings, model=MODEL, train=stayed).model)
    )


def test_a_budget_of_simulated_time_ends_the_run_and_can_be_extended(tmp_path):
    words = BASE, "rounds=99 evaluation.every=50 system.latency_seconds=1 system.link_spread=0"
    first = run(*words, "system.budget_seconds=5", out=tmp_path, **OBJECTS)
    assert ["train_loss" in record for record in first.history] == [False, False, True]
    assert resume(tmp_path, progress=False, **OBJECTS).history == first.history
    longer = resume(tmp_path, ["system.budget_seconds=10"], progress=False, **OBJECTS)
    assert longer.status == "finished"
    assert same_bits(longer.model, run(*words, "rounds=5", **OBJECTS).model)


@pytest.mark.parametrize(
    "setting",
    [
        "algorithm.name=scaffold system.dropout=0.3",
        "cohort.size=2 cohort.sampling=power_of_choice",
        "asynchrony.concurrency=3 asynchrony.buffer=2 algorithm.form=shared",
    ],
)
def test_the_bytes_saved_are_what_the_plain_run_sends_besides(setting):
    data = clients([6] * 4)
    compressed = " ".join(f"compression.{key}=sign" for key in ("update", "probe", "broadcast"))
    plain, small = (run(setting, each, train=data).history for each in ("", compressed))
    for before, after in zip(plain, small, strict=True):
        sent = [record["bytes_up"] + record["bytes_down"] for record in (before, after)]
        assert after["bytes_saved"] == sent[0] - sent[1] and "bytes_saved" not in before
    assert small[-1]["bytes_saved"] > 0
