"""The accounts and the virtual clock, against sums done by hand."""

import numpy as np
import pytest
import torch
from torch import nn

from aux_opt import Algorithm, Channel, Probe, algorithms
from auxfed import InputError, load, resume
from support import ROOT, clients, flat, run, same_bits, seeded, untimed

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


LINKS = "system.latency_seconds=1 system.download_mbps=2 system.upload_mbps=1 system.link_spread=0"
LINKS += " system.examples_per_second=3 system.speed_spread=0"


def check_accounts(history):
    """With two like clients, the seconds follow from the exchanges, the bytes and the examples."""
    for r in history:
        sending = (r["bytes_down"] / 2 + r["bytes_up"]) * 8e-6 / 2
        computing = (r["f_examples"] + r["h_examples"] + r.get("loss_examples", 0) / 3) / 3 / 2
        assert r["simulated_seconds"] == pytest.approx(r["exchanges"] + sending + computing, 1e-12)
        assert bool(r["exchanges"]) == bool(r["bytes_down"] + r["bytes_up"])


@pytest.mark.parametrize(
    "key", [key for key in algorithms.ALGORITHMS if key not in ("gradient_tracking", "mtgc")]
)
def test_every_algorithms_exchanges_bytes_and_seconds_agree(key):
    name, _, form = key.partition("/")
    words = f"algorithm.name={name} algorithm.form={form or 'shared'} execution.engine=loop"
    words += " model.personal=*bias" * (name == "fedrep") + " algorithm.widths=[0.5]"
    words += " local.optimizer=adam local.state=keep" * (name == "desloc")
    words += " privacy.clip=1 privacy.noise_multiplier=0" * (form == "undo")
    model = seeded(lambda: nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)))
    data = [clients([10])[0]] * (2 if form == "undo" else 4)  # so that chance draws both
    check_accounts(run(BASE, LINKS, words, "cohort.size=2", model=model, train=data).history[:1])


@pytest.mark.parametrize(
    ("settings", "exchanges", "up"),
    [
        ("algorithm.name=local", 0, 0),
        ("algorithm.name=local asynchrony.concurrency=2 asynchrony.buffer=2", 0, 0),
        ("algorithm.name=scaffold model.personal=[weight,bias]", 0, 0),
        ("algorithm.name=fednova model.personal=[weight,bias]", 1, 2 * 8),
    ],
)
def test_with_no_shared_weight_an_exchange_is_counted_only_if_bytes_travel(settings, exchanges, up):
    history = run(BASE, LINKS, settings, **OBJECTS).history
    check_accounts(history)
    assert [(r["exchanges"], r["bytes_up"]) for r in history] == [(exchanges, up)] * 2


def test_a_channel_beside_personal_weights_is_an_exchange():
    class Prototypes(Algorithm):
        personal_patterns, channels = ("*",), {"mean": Channel(size=4)}

        def send(self, message, clients, steps):
            return {"mean": steps.loss[:, None].expand(-1, 4)}

        def aggregate(self, state, received):
            return state, received["mean"][:0]

    history = run(BASE, LINKS, algorithm=Prototypes(), **OBJECTS).history
    check_accounts(history)
    assert (history[0]["exchanges"], history[0]["bytes_up"]) == (1, 2 * 4 * 8)


def test_a_probe_away_from_x_is_billed_for_both_points():
    class Ahead(Algorithm):
        probe = Probe()

        def probe_at(self, state, x):
            return {"ahead": 2 * x}

    assert run(BASE, algorithm=Ahead(), **OBJECTS).history[0]["bytes_down"] == 2 * 2 * VECTOR


class Buffered(nn.Linear):
    """Has a constant mask, and the largest input over 50 that it has seen."""

    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("mask", torch.ones(64, 64).tril())
        self.register_buffer("peak", torch.zeros(7))

    def forward(self, x):
        if self.training:
            self.peak.copy_(self.peak.maximum(x.max() * (x.max() > 50)))
        return super().forward(x) * self.mask[0, 0]


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "asynchrony.concurrency=3 asynchrony.buffer=2",
        "attack.kind=static:Static attack.fraction=0.5",
    ],
)
def test_a_constant_buffer_is_neither_billed_nor_attacked(settings):
    words = f"{BASE} {LINKS} algorithm.name=fedavg code={ROOT}/examples/own_pipeline {settings}"
    plain, masked = (run(words, **OBJECTS | {"model": m}) for m in (MODEL, seeded(Buffered)))
    for name in ("bytes_up", "bytes_down", "simulated_seconds"):
        assert [r[name] for r in masked.history] == [r[name] for r in plain.history]
    assert masked.model.mask.equal(torch.ones(64, 64).tril().double())


@pytest.mark.parametrize("engine", ["loop", "auto"])
def test_a_buffer_that_first_changes_late_is_merged_and_billed_from_then_on(engine, tmp_path):
    data = clients([10] * 4)
    data[3].tensors[0][0, 0] = 80
    objects = {"model": seeded(Buffered), "train": data}
    words = f"algorithm.name=fedavg local.steps=1 local.batch_size=full execution.engine={engine}"
    words += " cohort.size=2 cohort.sampling=choosers:in_turn"
    first = run(words, "rounds=2", out=tmp_path, **objects)
    assert first.model.peak.tolist() == [80 / 2] * 7
    history = resume(tmp_path, ["rounds=3"], progress=False, **objects).history
    extra = [(r["bytes_down"] - 2 * VECTOR, r["bytes_up"] - 2 * VECTOR) for r in history]
    assert extra == [(0, 0), (0, 2 * 7 * 8), (2 * 7 * 8, 2 * 7 * 8)]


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


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("auxmom", "dropout"),
        ("auxmvr", "late_dropout"),
        ("scaffold", "late_dropout"),
        ("mimelite", "dropout"),
    ],
)
def test_an_empty_round_is_recorded_and_changes_nothing(key, name, tmp_path):
    settings = f"algorithm.name={name} system.{key}=1 outer.optimizer=adam"
    with pytest.raises(InputError, match="No round had an update"):
        run(settings, out=tmp_path, **OBJECTS)
    result = load(tmp_path, **OBJECTS)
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
    setting += " local.steps=1"
    compressed = " ".join(f"compression.{key}=sign" for key in ("update", "probe", "broadcast"))
    plain, small = (run(setting, each, **OBJECTS).history for each in ("", compressed))
    for before, after in zip(plain, small, strict=True):
        sent = [record["bytes_up"] + record["bytes_down"] for record in (before, after)]
        assert after["bytes_saved"] == sent[0] - sent[1] and "bytes_saved" not in before
    assert small[-1]["bytes_saved"] > 0
