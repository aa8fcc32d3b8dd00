"""Secure aggregation: its integers against the real protocol's, its bill and its refusals."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from aux_opt import Algorithm
from aux_opt.pipeline.secure import Protocol, Quantiser
from auxfed import Experiment, InputError, resume
from auxfed.network.dispatch import Dispatcher
from auxfed_client.randomness import Purpose, generator
from paths import thinned
from secagg import Aborted, secure_sum
from support import clients, flat, run, same_bits, seeded

ON = "aggregation.secure=true"
OBJECTS = {"model": seeded(lambda: nn.Linear(5, 3)), "train": clients([8, 3, 5, 9, 4, 7, 6, 8])}
PRIVATE = "privacy.clip=0.02 privacy.noise_multiplier=0"


def sent_alone(monkeypatch):
    """Notes each exchange's sums, and those that each of its clients would give alone."""
    exchanges, exchange = [], Dispatcher.run

    def spy(self, request, seats):
        alone = {}
        for seat in seats:
            alone[seat.client] = exchange(self, request, [seat]).sent.sums
            self.store.discard(only_exchange=True)
        found = exchange(self, request, seats)
        exchanges.append((request.round, alone, found.sent.sums))
        return found

    monkeypatch.setattr(Dispatcher, "run", spy)
    return exchanges


@pytest.mark.parametrize("neighbours, threshold", [("all", 6), (4, 3), (2, 2)])
def test_real_masks_and_dropouts_give_the_same_integers(neighbours, threshold, monkeypatch):
    exchanges = sent_alone(monkeypatch)
    words = f"aggregation.secure.neighbours={neighbours} aggregation.secure.threshold={threshold}"
    words += " aggregation.secure.bits=16 system.late_dropout=0.25 rounds=8 execution.engine=loop"
    result, aborted = run(words, **OBJECTS), set()
    history, warnings = result.history, "".join(result.warnings)
    assert ("cut the ring in pieces" in warnings) == (neighbours != "all")
    modulus, everyone = 2**19, np.arange(8)  # eight clients' 16 bits
    for number, (round, alone, sums) in enumerate(exchanges):
        channel = "delta" if number % 2 else "/probe/x"
        ring = generator(0, Purpose.SECURE, round, 1 + number % 2).permutation(everyone).tolist()
        vectors = {client: own[channel].numpy() for client, own in alone.items()}
        try:
            total, masked = secure_sum(
                ring, vectors, 8 if neighbours == "all" else neighbours, threshold, modulus
            )
        except Aborted:
            aborted.add(round)
            continue
        assert total.tolist() == sums[channel].tolist()
        assert all((masked[client] != vectors[client]).mean() > 0.9 for client in vectors)
    assert aborted == {record["round"] for record in history if record.get("skipped")}
    assert aborted and any(0 < len(record["clients"]) < 8 for record in history)
    assert all(not history[round - 1]["clients"] for round in aborted)


@given(st.integers(2, 32), st.integers(1, 10**8), st.floats(1e-6, 1e6), st.booleans())
def test_no_sum_can_overflow(bits, count, limit, highest):
    quantiser, value = Quantiser(bits, limit, count), math.inf if highest else -math.inf
    uniform = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    levels, clipped = quantiser.encode(torch.tensor([value] * 2), uniform)
    assert clipped == 2 and 0 <= count * levels.max() < 2**quantiser.modulus_bits < 2**63
    assert levels.max() < 2**bits
    expected = math.copysign(limit * count, value)
    np.testing.assert_allclose(quantiser.decode(count * levels, count), expected, rtol=1e-12)


def test_rounding_has_no_bias_and_keeps_zero():
    quantiser, values = Quantiser(3, 3.0, 1), torch.tensor([0, 0.3, -1.75, 3, math.nan])
    uniform = (torch.arange(1000.0).double()[:, None] + 0.5) / 1000
    levels, clipped = quantiser.encode(values.expand(1000, -1), uniform)
    decoded = quantiser.decode(levels, 1)
    np.testing.assert_allclose(decoded.mean(0), [0, 0.3, -1.75, 3, 0], atol=1e-3)
    assert not decoded[:, 0].any() and clipped == 1000


def with_batch_norm():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))


CASES = [
    "algorithm.name=auxmom cohort.size=4 algorithm.probe_clients=6",
    "algorithm.name=fednova local.steps=12",  # τ is beyond the range of an update
    "algorithm.name=ifca",
    "algorithm.name=fedavg sync.fragments=2 local.steps=4",
    "algorithm.name=scaffold cohort.weighting=uniform",
    "algorithm.name=mimelite cohort.size=5 cohort.extra=1 system.examples_per_second=9",
    "algorithm.probe_clients=all cohort.size=4 cohort.sampling=by_size",
    "algorithm.name=target_only",
    "algorithm.name=fedavg attack.kind=sign_flip attack.clients=[1] cohort.size=4"
    " cohort.sampling=by_size",
    "algorithm.name=fedavg privacy.level=example privacy.clip=1 privacy.noise_multiplier=0",
]


@pytest.mark.parametrize("settings", thinned(CASES, every=2))
def test_every_kind_of_channel_gives_its_mean(settings):
    has_statistics = not any(word in settings for word in ("ifca", "privacy", "sync"))
    model = seeded(
        with_batch_norm
        if has_statistics
        else lambda: nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3))
    )
    objects = OBJECTS | {"model": model}
    plain, secure = (run(settings, each, **objects) for each in ("", ON))
    torch.testing.assert_close(secure.weights(), plain.weights(), rtol=0, atol=1e-4)
    assert not same_bits(secure.model, plain.model)
    assert not any(record["secure_clipped"] for record in secure.history)


def test_values_beyond_the_range_are_counted_and_warned_of(monkeypatch):
    settings = "algorithm.name=fedavg rounds=1 cohort.weighting=uniform"
    exchanges = sent_alone(monkeypatch)
    run(settings, **OBJECTS)
    moves = torch.stack([own["delta"] for own in exchanges[0][1].values()])
    result = run(settings, "aggregation.secure.range=0.05", **OBJECTS)
    assert result.history[0]["secure_clipped"] == (moves.abs() > 0.05).sum() > 0
    expected = flat(OBJECTS["model"]) + moves.clamp(-0.05, 0.05).mean(0)
    torch.testing.assert_close(flat(result.model), expected, rtol=0, atol=1e-7)
    assert "aggregation.secure.range" in result.warnings[0]


@pytest.mark.parametrize("count, size, growth", [(2**10, 2**20, 1.73), (2**14, 2**24, 1.98)])
def test_the_traffic_is_bonawitz_et_als(count, size, growth):
    bits = 8 * np.sum(Protocol("all", 2 / 3).traffic(count))
    assert bits == 256 * (7 * count - 4)
    bits += size * Quantiser(16, 8, count).modulus_bits
    assert bits / (16 * size) == pytest.approx(growth, abs=0.005)


def test_each_exchange_pays_for_four_trips():
    words = "rounds=1 system.latency_seconds=1 system.link_spread=0 aggregation.secure.neighbours=4"
    (record,) = run(words, **OBJECTS).history
    masked = math.ceil((18 + 1) * (22 + 3) / 8)
    assert record["bytes_up"] == 2 * 8 * (masked + 32 * (2 + 2 * 4 + 5))
    assert record["bytes_down"] == 2 * 8 * (18 * 8 + 32 * (2 * 4 + 2 * 4))
    assert record["exchanges"] == record["simulated_seconds"] == 8


def test_a_client_pays_for_each_key_that_any_sends():
    (record,) = run(ON, "algorithm.name=ifca rounds=1", **OBJECTS).history
    assert record["clusters_used"] == 2
    assert record["bytes_up"] == 8 * (2 * math.ceil(19 * 25 / 8) + 32 * (2 + 2 * 7 + 8))


@pytest.mark.parametrize("settings", ["", "privacy.clip_quantile=0 aggregation.secure.range=0.01"])
def test_rounding_takes_no_client_past_privacys_clip(settings, monkeypatch):
    exchanges = sent_alone(monkeypatch)
    words = "algorithm.name=fedavg cohort.size=2 rounds=12 aggregation.secure.bits=6"
    result, lengths = run(PRIVATE, words, settings, **OBJECTS), []
    for (_, alone, _), record in zip(exchanges, result.history, strict=True):
        clip = record.get("clip", 0.02)
        step = min(clip, result.experiment.aggregation.secure.range) / 31
        lengths += [(own["delta"] - 31).double().norm() * step / clip for own in alone.values()]
    assert 0.85 < max(lengths) <= 1
    assert min(len(record["clients"]) for record in result.history) < 2
    assert not any(record.get("skipped") for record in result.history)


def test_under_privacy_it_gives_the_same_sum():
    plain, secure = (run(PRIVATE, "cohort.size=4", each, **OBJECTS) for each in ("", ON))
    torch.testing.assert_close(flat(secure.model), flat(plain.model), rtol=0, atol=1e-6)


def test_it_resumes_exactly_and_needs_no_particular_chunks(tmp_path):
    words = "aggregation.secure.bits=10 system.late_dropout=0.2 compression.broadcast=sign"
    whole = run(words, "rounds=6 execution.engine=loop execution.chunk_size=1", **OBJECTS)
    run(words, "execution.engine=loop execution.chunk_size=3", out=tmp_path, **OBJECTS)
    resumed = resume(tmp_path, ["rounds=6"], progress=False, **OBJECTS)
    assert same_bits(resumed.model, whole.model)  # integers add up alike in any order
    assert [r["bytes_up"] for r in resumed.history] == [r["bytes_up"] for r in whole.history]


def test_a_switch_and_keys_mean_the_same():
    def secure(*overrides):
        return Experiment().override(overrides).aggregation.secure

    assert (
        not secure().enabled
        and not secure("aggregation.secure.bits=8", "aggregation.secure=no").enabled
    )
    assert secure(ON, "aggregation.secure.bits=8") == secure("aggregation.secure={bits: 8}")
    assert secure(ON).enabled and secure("aggregation.secure.threshold=0.5").enabled


class ReadsLosses(Algorithm):
    def aggregate(self, state, received):
        return state, received["delta"] * max(self.context.losses.values())


class ReadsWeights(Algorithm):
    def round(self, state, net):
        return state.step(state.x * net.exchange(self.train, [0, 1], x=state.x).weights()[0])


@pytest.mark.parametrize(
    "settings, algorithm, message",
    [
        ("aggregation.rule=median", None, "only sums .* a robust rule"),
        ("algorithm.name=feddf", None, "only sums .* a collected channel"),
        ("attack.kind=alie attack.clients=[1]", None, "reads honest messages"),
        ("local.lr=auto", None, "only sums .* local.lr: auto"),
        ("cohort.size=3 cohort.sampling=power_of_choice", None, "power_of_choice"),
        ("target.kind=client", None, "a client as the target"),
        ("compression.update=sign", None, "aggregation.secure.bits"),
        ("algorithm.name=fedavg asynchrony.buffer=2 asynchrony.concurrency=4", None, "together"),
        ("topology=ring", None, "a graph .* secure aggregation"),
        ("cohort.size=1", None, "cohort.size: secure aggregation needs 2 or more"),
        ("aggregation.secure.neighbours=2 aggregation.secure.threshold=4", None, "needs 4 shares"),
        ("aggregation.secure.neighbours=3", None, "aggregation.secure.neighbours"),
        ("aggregation.secure.threshold=1", None, "For all of them, write 1.0"),
        ("aggregation.secure.bits=33", None, "aggregation.secure.bits"),
        (f"{PRIVATE} system.late_dropout=0.1", None, "whether a round is lost"),
        (f"{PRIVATE} aggregation.secure.bits=4", None, "Use 5 or more"),
        ("", ReadsLosses(), "each client's context.losses"),
        ("", ReadsWeights(), "each client's weight"),
    ],
)
def test_whatever_needs_single_rows_is_refused(settings, algorithm, message):
    with pytest.raises(InputError, match=message):
        run(ON, settings, algorithm=algorithm, **OBJECTS)
