"""The accounts against outside values, and the mechanism that they assume."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from aux_opt import algorithms
from auxfed import InputError, resume
from auxfed.network.dispatch import Dispatcher
from auxfed.network.population import Population
from auxfed.privacy.accountant import Accountant, Release, _opacus
from auxfed_client.aggregators.privacy import WITHIN
from auxfed_client.data.partition import Partition
from auxfed_client.data.sampling import Sampler
from auxfed_client.randomness import Purpose, derive
from paths import thinned
from support import ROOT, clients, flat, run, same_bits, seeded, untimed

ON = "privacy.clip=0.1 privacy.probe_clip=0.3 privacy.noise_multiplier=2 local.steps=2"
OBJECTS = {"model": seeded(lambda: nn.Linear(5, 3)), "train": clients([8] * 9 + [4])}
SEND_NO_PRIVATE_SUM = ("fednova", "local", "feddf", "fedproto", "fedrolex", "heterofl", "ifca")
SEND_NO_PRIVATE_SUM += ("fedbabu", "desloc", "data_parallel", "gradient_tracking", "mtgc")


def opacus_epsilon(*history, kind="RDPAccountant"):
    accountant = getattr(_opacus(), kind)()
    accountant.history = list(history)
    return pytest.approx(accountant.get_epsilon(1e-5), rel=1e-9)


@pytest.mark.parametrize(
    "q, z, steps, messages, rdp, tight",
    [
        (0.04, 1.5, 2250, 1, 7.329, 6.77),  # Opacus's tests
        (0.0025, 1.3, 6000, 1, 0.7242, None),  # TensorFlow Privacy's tests
        (0.01, 1, 1000, 1, 2.101, 1.829),  # this and the next are from dp-accounting
        (0.01, 1, 1000, 2, 5.261, 4.481),
    ],
)
def test_outside_values(q, z, steps, messages, rdp, tight):
    exposures = [[Release(("update",) * messages, q, steps)]]
    assert Accountant({"update": z}, 1e-5, "rdp").epsilon(exposures) == pytest.approx(rdp, abs=5e-3)
    if tight:
        found = Accountant({"update": z}, 1e-5, "prv").epsilon(exposures)
        assert found == pytest.approx(tight, abs=0.02)


@pytest.mark.parametrize(
    "settings, precision, q",
    [
        ("algorithm.name=fedavg", 1 / 4, 0.1),
        ("algorithm.name=feddyn", 1 / 4, 0.1),
        ("algorithm.name=auxmom", 1 / 4 + 1 / 16, 0.1),
        ("algorithm.form=per_client", 2 / 4, 0.1),
        ("algorithm.name=mime privacy.probe_share=0.1", 1 / 4 + 1 / 36, 0.1),
        ("algorithm.name=scaffold privacy.probe_noise_multiplier=1", 1 / 4 + 1, 0.1),
        ("algorithm.name=auxmvr", 3 / 4, 0.1),
        ("algorithm.probe_clients=all", 1 / 4 + 1 / 16, 1),
        ("target.kind=client", 1 / 4, 1),
        ("target.kind=server target.examples=3", 1 / 4, 0.1),
        ("algorithm.name=fedavg privacy.clip_quantile=0.5 privacy.count_noise=1", 2 / 4, 0.1),
        ("privacy.noise_cohort=100 privacy.population=100000", 1 / 4 + 1 / 16, 0.001),
    ],
)
def test_the_messages_of_a_round_are_one_sampled_gaussian(settings, precision, q):
    history = run(ON, "cohort.size=1", settings, **OBJECTS).history
    assert history[0]["epsilon"] < history[1]["epsilon"] < history[2]["epsilon"]
    assert history[2]["epsilon"] == opacus_epsilon((precision**-0.5, q, 3))


def test_each_example_is_charged_for_the_steps_that_its_client_took():
    settings = "privacy.level=example rounds=6 cohort.size=5 system.late_dropout=0.3"
    settings += " local.batch_size=1 algorithm.probe_batch_size=8 algorithm.probe_clients=all"
    history = run(ON, settings, **OBJECTS).history
    visits = np.bincount([c for record in history for c in record["clients"]], minlength=10)
    each = [(2, 1 / 8, 2 * visits[:9].max()), (2, 1 / 4, 2 * visits[9])]
    largest = max(opacus_epsilon(steps, (2, 1, 6)).expected for steps in each)
    assert history[-1]["epsilon"] == pytest.approx(largest)


@pytest.mark.parametrize("level", ["client", "example privacy.accountant=prv"])
@pytest.mark.slow
def test_a_target_calibrates_the_noise_and_is_a_budget(level, tmp_path):
    settings = f"privacy.level={level} privacy.noise_multiplier=null privacy.epsilon=3"
    settings += " local.batch_size=full privacy.rounds=4"
    run(ON, settings, out=tmp_path, **OBJECTS)
    assert (
        2.99 < resume(tmp_path, ["rounds=4"], progress=False, **OBJECTS).history[3]["epsilon"] <= 3
    )
    before = (tmp_path / "experiment.yaml").read_text()
    with pytest.raises(InputError, match=r"rounds: 5 would spend .* past the budget"):
        resume(tmp_path, ["rounds=5"], progress=False, **OBJECTS)
    assert (tmp_path / "experiment.yaml").read_text() == before


@pytest.mark.parametrize(
    "settings, deviation",
    [
        ("algorithm.name=fedavg cohort.size=1", 0.2),
        # Its update has z = 2, and with its probe's z = 4 it costs what FedAvg's 4/√5 would.
        ("cohort.size=1 privacy.probe_clip=9", 0.1 * 4 / 5**0.5),
        ("algorithm.name=fedavg cohort.size=2 privacy.noise_cohort=8", 0.2 / 8),
        ("algorithm.name=target_only privacy.clip=1e-9 privacy.probe_clip=9 local.lr=1e-18", 2e-10),
        ("algorithm.name=fedavg privacy.level=example local.batch_size=4", 0.05 * 0.2 / 4 / 5**0.5),
    ],
)
def test_the_noise_has_its_deviation_and_is_always_fresh(settings, deviation, tmp_path):
    data = [TensorDataset(torch.zeros(8, 1000), torch.arange(8) % 5) for _ in range(10)]
    objects = {"model": seeded(lambda: nn.Linear(1000, 5, bias=False)), "train": data}
    first = run(ON, settings, "rounds=1", out=tmp_path, **objects)  # every gradient is zero
    later = [resume(tmp_path, {"rounds": n}, progress=False, **objects) for n in (2, 3, 4)]
    noise = torch.stack([flat(objects["model"]), *(flat(r.model) for r in (first, *later))]).diff(
        dim=0
    )
    np.testing.assert_allclose(noise.std(1), deviation, rtol=0.04)
    np.testing.assert_allclose(noise.corrcoef(), np.eye(4), atol=0.06)
    whole = run(ON, settings, "rounds=4", **objects)
    assert same_bits(whole.model, later[-1].model)
    assert untimed(whole.history) == untimed(later[-1].history)


@pytest.mark.parametrize(
    "key", thinned([k for k in algorithms.ALGORITHMS if k not in SEND_NO_PRIVATE_SUM], every=7)
)
def test_one_client_moves_each_sum_by_at_most_its_clip(key, monkeypatch):
    reached = []

    def spy(self, request, seats):
        without = exchange(self, request, seats[1:]).sent.sums
        self.store.discard(only_exchange=True)
        found = exchange(self, request, seats)
        for channel in found.sent.sums.keys() - {WITHIN}:
            change = found.sent.sums[channel] - without.get(channel, 0)
            reached.append(4 * change.norm().item() / (1e-4 if channel == "delta" else 0.3))
        return found

    exchange = Dispatcher.run
    monkeypatch.setattr(Dispatcher, "run", spy)
    name, _, form = key.partition("/")
    words = f"algorithm.name={name} algorithm.form={form or 'shared'} cohort.size=4 rounds=2"
    words += " model.personal=*bias algorithm.head_passes=1" * (name == "fedrep")
    for number, kind in enumerate(["null", "topk", "randk", "qsgd", "eden", "sign"]):
        own = [
            f"kind={kind}",
            "fraction=0.2",
            "bits=2",
            f"error_feedback={(number + len(key)) % 2}",
        ]
        each = [f"compression.{m}.{w}" for m in ("update", "probe") for w in own if kind != "null"]
        run(ON, "privacy.clip=1e-4 execution.engine=loop", words, *each, **OBJECTS)
    assert max(reached) == pytest.approx(1, abs=1e-9)


@pytest.mark.parametrize("seed", thinned(range(6), every=3))
def test_private_auxmom_bounds_any_client_whatever_it_holds_or_remembers(seed, monkeypatch):
    """Each sum is compared with the one without each client, given the same released messages."""
    reached = {"delta": [], "/probe/x": []}

    def spy(self, request, seats):
        others = []
        for place in range(len(seats)):
            others.append(exchange(self, request, seats[:place] + seats[place + 1 :]).sent.sums)
            self.store.discard(only_exchange=True)
        found = exchange(self, request, seats)
        for channel in found.sent.sums.keys() - {WITHIN}:
            changes = (found.sent.sums[channel] - each.get(channel, 0) for each in others)
            reached[channel] += [3 * change.norm().item() for change in changes]
        return found

    exchange, rng = Dispatcher.run, np.random.default_rng(seed)
    monkeypatch.setattr(Dispatcher, "run", spy)
    data = clients(rng.integers(1, 9, 6).tolist(), seed=seed)
    for own, scale in zip(data, [1, 1, 1e-9, 1e6, 1e30, 1e200], strict=True):
        own.tensors[0].mul_(scale)
    words = f"privacy.clip=0.01 privacy.noise_multiplier={rng.choice([0.1, 30])} cohort.size=3"
    words += f" rounds=5 local.lr=0.5 local.steps=4 local.momentum={0.5 * (seed % 2)} seed={seed}"
    result = run(words, model=OBJECTS["model"], train=data)
    assert result.experiment.algorithm.form == "undo" and flat(result.model).isfinite().all()
    assert max(reached["delta"]) == pytest.approx(0.01, rel=1e-9)
    assert max(reached["/probe/x"]) == pytest.approx(0.01 / (2 * 4 * 0.5), rel=1e-9)


def test_each_client_joins_alone_and_the_probe_contains_the_cohort():
    population = Population(Partition.of_sizes([1] * 20), np.arange(20), "uniform", 0, poisson=True)
    joined = np.zeros((2, 2000, 20))
    for round in range(2000):
        joined[0, round, cohort := population.cohort(round, 4)] = 1
        joined[1, round, population.probed(round, cohort, 4, 10)] = 1
    assert (joined[1] >= joined[0]).all()
    for each, q in zip(joined, (0.2, 0.5), strict=True):
        np.testing.assert_allclose(each.mean(0), q, atol=0.04)
        assert each.sum(1).var() == pytest.approx(20 * q * (1 - q), rel=0.1)


def convolutions():
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(36, 3))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(9, 40), nn.LayerNorm(40)
        self.mix, self.head = nn.Linear(40, 40), nn.Linear(40, 3)

    def forward(self, ids):
        return self.head(self.mix(self.norm(self.embed(ids))).tanh().mean(1))


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("make", [convolutions, Tokens])
def test_example_level_steps_are_opacuss(make, engine):
    _opacus()
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    model, (data,) = seeded(make), clients([12], (2, 8, 8))
    inputs, labels = data.tensors
    inputs = (inputs[:, 0, 0, :5] * 3).long() % 9 if make is Tokens else inputs
    settings = "privacy.level=example privacy.clip=1.5 privacy.noise_multiplier=0 rounds=1"
    settings += f" algorithm.name=fedavg local.steps=4 local.batch_size=5 execution.engine={engine}"
    result = run(settings, model=model, train=[TensorDataset(inputs, labels)])

    theirs = GradSampleModule(copy.deepcopy(model))
    sgd = torch.optim.SGD(theirs.parameters(), lr=0.05)
    sgd = DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=1.5, expected_batch_size=5)
    for rows in Sampler(5, 4).draw_poisson(12, derive(0, Purpose.STEPS, 1, 0)):
        sgd.zero_grad()
        nn.functional.cross_entropy(theirs(inputs[rows]), labels[rows]).backward()
        sgd.step()
    assert result.history[0]["clipped_fraction"] > 0 and result.history[0]["epsilon"] is None
    # Opacus adds 1e-6 to each norm.
    torch.testing.assert_close(flat(result.model), flat(theirs), rtol=0, atol=1e-7)


def test_terms_that_cancel_carry_no_rounding_past_the_clip():
    (data,), model = clients([6], (40,)), seeded(lambda: nn.Linear(40, 30))
    data.tensors[0][0] *= 1e7
    settings = "privacy.level=example privacy.clip=0.01 privacy.noise_multiplier=0 dtype=float32"
    settings += " algorithm.form=shared local.steps=1 local.batch_size=full rounds=1"
    engines = "execution.engine=loop", "execution.engine=batched"
    loop, batched = (run(ON, settings, each, model=model, train=[data]) for each in engines)
    torch.testing.assert_close(flat(batched.model), flat(loop.model), rtol=0, atol=1e-7)


def test_a_target_and_its_helpers_each_take_one_gradient():
    settings = "privacy.level=example target.kind=client rounds=1"
    kinds = "helper.kind=own", "helper.kind=noisy_labels"
    own, noisy = (run(ON, settings, kind, **OBJECTS).history[0]["epsilon"] for kind in kinds)
    assert own == noisy


def test_no_attack_reaches_a_buffer():
    model = copy.deepcopy(OBJECTS["model"])
    model.register_buffer("table", torch.ones(3))
    attack = f"code={ROOT}/tests attack.kind=hooks:SendsNaN attack.fraction=0.5 cohort.size=1"
    result = run(ON, attack, "rounds=12", model=model, train=OBJECTS["train"])
    assert [] in [record["clients"] for record in result.history]
    assert result.model.table.tolist() == [1, 1, 1] and flat(result.model).isfinite().all()


def batch_norm():
    return nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))


def relative_loss(output, target):
    return nn.functional.cross_entropy(output - output.mean(0), target, reduction="none")


@pytest.mark.parametrize(
    "settings, objects, message",
    [
        ("", {"model": batch_norm}, "changes the buffer 1.num_batches_tracked"),
        ("privacy.level=example", {"model": batch_norm}, "BatchNorm"),
        ("system.upload_mbps=1 system.budget_seconds=9", {}, "one slow client"),
        ("data.validation_fraction=0.3 evaluation.patience=1", {}, "are the clients'"),
        ("privacy.level=example", {"loss": relative_loss}, "depends on the others"),
        ("privacy.level=example helper.kind=coreset", {}, "coreset"),
        ("privacy.level=example privacy.noise_cohort=9", {}, "privacy.noise_cohort is for"),
        ("algorithm.name=fednova", {}, "a channel of kind number .fednova"),
        ("aggregation.rule=median", {}, "client-level privacy .* a robust rule"),
        ("cohort.size=3 cohort.sampling=uniform", {}, "cohort.sampling"),
        ("privacy.probe_clip=null algorithm.name=mime", {}, "privacy.probe_clip"),
        ("privacy.probe_share=0.3 privacy.probe_noise_multiplier=1", {}, "at most one of"),
        ("privacy.level=example algorithm.form=undo", {}, "undo needs privacy.level: client"),
        ("privacy.clip=null", {}, "off without privacy.clip"),
        ("privacy.epsilon=1", {}, "set one of"),
        ("privacy.noise_multiplier=1e-9", {}, "privacy.noise_multiplier: it is too small"),
        ("privacy.noise_multiplier=0.01 privacy.accountant=prv", {}, "too small for"),
        ("privacy.noise_multiplier=null privacy.epsilon=0.01", {}, "privacy.epsilon: no noise"),
        ("attack.kind=mimic attack.clients=[1]", {}, "reads honest messages"),
        ("privacy.noise_cohort=11", {}, "more than the population"),
    ],
)
def test_what_privacy_cannot_cover_is_refused(settings, objects, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run(ON, settings, out=tmp_path / "run", **OBJECTS | objects)
    assert not (tmp_path / "run").exists()
