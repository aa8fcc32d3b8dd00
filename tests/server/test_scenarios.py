"""Shifts, phases, subsets and unequal work, against the same clients built by hand."""

import base64
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

import plain
from aux_opt.algorithms import ALGORITHMS
from auxfed import InputError, UserCodeError, load, resume
from auxfed.preparation.data import Objects
from auxfed.preparation.setup import assemble
from paths import covering, slow, thinned, traced_run
from support import clients, experiment, flat, records, run, same_bits, seeded, untimed

IMAGES = (1, 4, 4)
ENGINES = ["execution.engine=loop", "execution.engine=batched", "execution.kernels=256-bit"]
LOSS = plain.usual(nn.CrossEntropyLoss())


def small():
    return seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(16, 6), nn.Tanh(), nn.Linear(6, 3)))


def changed(datasets, change):
    return [TensorDataset(*change(*own.tensors, client)) for client, own in enumerate(datasets)]


def prepared(settings, *words, **objects):
    return assemble(experiment(*words).override(settings), Objects(**objects))


def whole(examples):
    return examples.take(torch.arange(len(examples)))


def held_by(problem, client):
    return problem.data.train.take(torch.from_numpy(problem.partition.indices(client)))


BY_HAND = {
    "rotate": ([0, 90, 180], lambda x, y, c: (x.rot90(c % 3, (2, 3)), y)),
    "permute_labels": ([[0, 1, 2], [1, 2, 0]], lambda x, y, c: (x, (y + c % 2) % 3)),
    "function": (
        ["shifts:negated", None],
        lambda x, y, c: (x, y) if c % 2 else (-x, (y + c) % 3),
    ),
}


@pytest.mark.parametrize(("key", "engine"), covering([*BY_HAND], ENGINES))
def test_the_probe_the_steps_and_a_clients_own_tests_see_its_shift(key, engine):
    values, change = BY_HAND[key]
    train, test = clients([20, 14, 9, 30], IMAGES), clients([6, 7, 8, 9], IMAGES, seed=1)
    words, shift = (engine, "algorithm.a=1 local.batch_size=8"), {f"partition.shift.{key}": values}
    result = run(*words, settings=shift, model=small(), train=train, test=test)
    plain.assert_matches(result, small, changed(train, change), LOSS)
    losses = [LOSS(result.model, own.tensors).item() for own in changed(test, change)]
    assert result.clients()["test_loss"].tolist() == pytest.approx(losses)


def test_label_noise_makes_its_share_of_each_clients_labels_wrong():
    data = clients([3000] * 3, classes=4)
    noisy = prepared({"partition.shift.label_noise": [0, 0.3, 1]}, train=data).problem
    moves = [(held_by(noisy, c)[1] - own.tensors[1]) % 4 for c, own in enumerate(data)]
    shares = torch.stack([move.bincount(minlength=4) / 3000 for move in moves])
    expected = torch.tensor([[1, 0, 0, 0], [0.7, 0.1, 0.1, 0.1], [0, 1 / 3, 1 / 3, 1 / 3]])
    torch.testing.assert_close(shares, expected, atol=0.03, rtol=0)
    assert shares[0, 0] == 1 and shares[2, 0] == 0


def test_input_noise_is_gaussian_in_the_units_that_the_model_sees():
    data = changed(clients([2000] * 2), lambda x, y, _: (x * torch.tensor([1, 2, 5, 50, 0.1]), y))
    setup = prepared({"partition.shift.input_noise": [0, 0.5]}, "data.normalize=true", train=data)
    clean, noisy = (
        setup.problem.scaling(whole(p.data.train)[0]) for p in (setup.source, setup.problem)
    )
    untouched, noise = (noisy - clean).split(2000)
    assert not untouched.any()
    torch.testing.assert_close(noise.T.cov(), 0.25 * torch.eye(5).double(), atol=0.03, rtol=0)
    assert noise.mean().abs() < 0.02 and (noise.abs() > 1).double().mean() == pytest.approx(
        0.0455, abs=0.01
    )


def test_clients_with_one_number_share_a_permutation_and_true_gives_each_its_own():
    data = [TensorDataset(torch.randn(8, 2), torch.arange(8))] * 6

    def permutations(values):
        problem = prepared({"partition.shift.permute_labels": values}, train=data).problem
        return [tuple(held_by(problem, client)[1].tolist()) for client in range(6)]

    numbered, own = permutations([0, 1, 2]), permutations(True)
    assert numbered[0] == (*range(8),) and numbered[:3] == numbered[3:] and len({*numbered}) == 3
    assert len({*own}) == 6 and all(sorted(each) == [*range(8)] for each in own + numbered)


def test_labels_move_only_among_the_classes_that_occur():
    data = [TensorDataset(torch.randn(300, 2), torch.tensor([1, 4, 6] * 100))]
    shift = {"partition.shift": {"label_noise": 0.5, "permute_labels": True}}
    problem = prepared(shift, train=data, model=nn.Linear(2, 10)).problem
    assert whole(problem.data.train)[1].unique().tolist() == [1, 4, 6]


def test_a_permutation_for_each_client_is_another_setting_than_number_1(tmp_path):
    run("rounds=1 partition.shift.permute_labels=true", out=tmp_path)
    with pytest.raises(InputError, match="permute_labels: a resumed run can't change it"):
        resume(tmp_path, {"rounds": 2, "partition.shift.permute_labels": 1})


class Pair(nn.Linear):
    def forward(self, a, b):
        return super().forward(torch.stack([a.sum(1), b.sum(1)], 1).double())


def test_a_function_gets_each_sequence_unpadded_and_may_reorder_a_mapping():
    data = [({"a": torch.arange(1, 2 + n), "b": torch.ones(1 + n).long()}, n % 2) for n in range(3)]
    settings = {"partition.shift.function": "shifts:backwards", "partition.clients": 1}
    inputs, _ = whole(prepared(settings, train=data, model=Pair(2, 2)).problem.data.train)
    assert inputs["a"].tolist() == [[1, 0, 0], [2, 1, 0], [3, 2, 1]]
    assert inputs["b"].tolist() == [[2, 0, 0], [2, 2, 0], [2, 2, 2]]


def test_privacys_noise_follows_what_a_function_returns(monkeypatch):
    settings = {"partition.shift.function": "shifts:negated"}
    words = "algorithm.name=fedavg privacy.clip=1 privacy.noise_multiplier=1"
    before = prepared(settings, words, train=clients([9, 9])).trial.privacy_seeds
    monkeypatch.setattr("shifts.negated", lambda x, y, client: (x, y))
    after = prepared(settings, words, train=clients([9, 9])).trial.privacy_seeds
    assert before.noise != after.noise and before.samples == after.samples


def test_null_turns_a_shift_off_for_a_phase():
    phases = [{"round": 2, "shift": {"rotate": None}}]
    setup = prepared({"partition.shift.rotate": 90, "data.phases": phases})
    assert [each.is_shifted for each in setup.problem.phases.values()] == [True, False]


def test_a_mask_turns_with_its_image():
    images = torch.rand(6, 1, 4, 4).double()
    data = [TensorDataset(images, (images[:, 0] > 0.5).long())]
    problem = prepared({"partition.shift.rotate": 90}, train=data, model=nn.Conv2d(1, 2, 1)).problem
    turned, masks = whole(problem.data.train)
    assert turned.equal(images.rot90(1, (2, 3))) and masks.equal((turned[:, 0] > 0.5).long())


EVERYTHING = {
    "rotate": [0, 33.3, 90],
    "input_noise": [0.2, 0],
    "label_noise": 0.3,
    "permute_labels": True,
    "function": [None, "shifts:speckled"],
}


@pytest.fixture(scope="module")
def shifted_digits():
    """The same shifted examples, in memory and as they are read."""
    words = "partition.clients=7", "data.subset=300"
    each = (
        prepared({"partition.shift": EVERYTHING}, *words, m) for m in ("", "data.memory_gb=1e-9")
    )
    stored, lazy = (setup.problem.data.train for setup in each)
    assert stored.is_stored and not lazy.is_stored
    return stored, lazy


@settings(max_examples=25)
@given(st.lists(st.integers(0, 299), min_size=1, max_size=40))
def test_an_example_is_the_same_in_any_batch_and_whatever_the_memory(shifted_digits, indices):
    (stored, lazy), indices = shifted_digits, torch.tensor(indices)
    assert all(map(torch.equal, stored.take(indices), lazy.take(indices)))
    assert lazy.targets_of(indices).equal(stored.targets_of(indices))


def test_only_a_shift_that_will_be_read_more_than_once_is_applied_ahead():
    phases = [{"round": n, "shift": {"rotate": n}} for n in (1, 2, 50)]
    problem = prepared({"data.phases": phases}, "rounds=9").problem
    assert [each.data.train.is_stored for each in problem.phases.values()] == [False, True, False]


def test_a_shift_that_is_read_late_leaves_the_augmentations_draws_alone():
    settings = {"partition.shift": EVERYTHING, "data.augment": ["RandomHorizontalFlip"]}
    stored, lazy = (
        run("data.subset=200", m, settings=settings) for m in ("", "data.memory_gb=1e-9")
    )
    assert same_bits(stored.model, lazy.model)


@pytest.mark.parametrize(
    ("which", "shared", "own"), [("own", False, True), ("all", True, True), ("none", False, False)]
)
def test_which_held_out_examples_follow_the_shift(which, shared, own):
    settings = {"partition.shift.rotate": 180, "partition.shift_held_out": which}
    for words, follows in (
        ("data.test_fraction=0.2", shared),
        ("partition.test_fraction=0.2", own),
    ):
        setup = prepared(settings, words, "data.validation_fraction=0.1")
        for split in ("test", "validation"):
            before, after = (
                whole(getattr(p.data, split))[0] for p in (setup.source, setup.problem)
            )
            assert after.equal(before.flip(2, 3) if follows else before)


def test_a_target_client_is_measured_under_its_own_shift():
    words = "data.test_fraction=0.2 target.kind=client target.client=1"
    setup = prepared({"partition.shift.rotate": [0, 180]}, words)
    assert whole(setup.problem.data.test)[0].equal(whole(setup.source.data.test)[0].flip(2, 3))


def test_a_shifted_clients_accuracy_isnt_guessed_from_its_labels():
    assert "test_accuracy" in run("data.test_fraction=0.2").clients()
    assert "test_accuracy" not in run("data.test_fraction=0.2 partition.shift.rotate=9").clients()


def test_clients_that_share_an_example_each_see_it_their_way(tmp_path):
    (tmp_path / "p.json").write_text('{"a": [0, 1, 2], "b": [1, 2, 3]}')
    words = f"partition.kind=file partition.path={tmp_path / 'p.json'}"
    problem = prepared({"partition.shift.rotate": [0, 180]}, words).problem
    assert held_by(problem, 0)[0][1:].equal(held_by(problem, 1)[0][:2].flip(2, 3))


PHASES = [
    {"round": 2, "classes": [0, 1]},
    {"round": 4, "classes": [2], "shift": {"rotate": 180}},
    {"round": 5, "shift": {"permute_labels": [[1, 2, 0]]}},
]


def in_round(datasets, round):
    """The clients of PHASES under a rotation of [0, 90], without those that have nothing."""
    held = []
    for client, (x, y) in enumerate(own.tensors for own in datasets):
        kept = {2: y < 2, 3: y < 2, 4: y == 2}.get(round, y >= 0)
        x = x.rot90(2 if round == 4 else client % 2, (2, 3))
        held += [(x[kept], (y[kept] + (round >= 5)) % 3)] if kept.any() else []
    return held


def phased_clients():
    datasets = clients([20, 14, 9, 30], IMAGES)
    datasets[2].tensors[1].clamp_(max=1)  # it sits round 4 out
    return datasets


@pytest.mark.parametrize(
    ("words", "tolerance"),
    [
        *((f"algorithm.name=fedavg {engine}", 1e-9) for engine in ENGINES),
        ("algorithm.a=1", 1e-9),
        slow("algorithm.name=fedavg aggregation.secure=true", 1e-4),
    ],
)
def test_each_phase_trains_and_tests_on_its_own_examples(words, tolerance):
    """With one full step, a round of FedAvg or of AuxMOM is a step of gradient descent on f."""
    train, test = phased_clients(), clients([16] * 4, IMAGES, seed=1)
    words += " rounds=6 local.steps=1 local.batch_size=full algorithm.probe_batch_size=full"
    settings = {"data.phases": PHASES, "partition.shift.rotate": [0, 90]}
    result = run(words, settings=settings, model=small(), train=train, test=test)
    model = small()
    for record in result.history:
        examples, tests = (
            [*map(torch.cat, zip(*in_round(d, record["round"]), strict=True))]
            for d in (train, test)
        )
        model.zero_grad()
        LOSS(model, examples).backward()
        torch.optim.SGD(model.parameters(), 0.05).step()
        assert record["train_loss"] == pytest.approx(LOSS(model, examples).item(), abs=tolerance)
        assert record["personal_loss"] == pytest.approx(LOSS(model, tests).item(), abs=tolerance)
        assert record["clients"] == ([0, 1, 3] if record["round"] == 4 else [0, 1, 2, 3])
    torch.testing.assert_close(flat(result.model), flat(model), atol=tolerance, rtol=0)


def test_a_cohort_shrinks_to_those_who_hold_a_phases_classes():
    words = "partition.kind=shards partition.shards_per_client=1 cohort.size=6"
    result = run(words, settings={"data.phases": [{"round": 2, "classes": ["3"]}]})
    assert len(result.history[0]["clients"]) == 6
    assert result.history[1]["clients"] == result.history[2]["clients"]
    assert 1 <= len(result.history[1]["clients"]) <= 3


def test_scaffolds_mean_over_the_clients_outlasts_a_change_of_classes():
    """After one full step c_i is the gradient at x, and c is their mean over all the clients."""
    train = phased_clients()
    words = "algorithm.name=scaffold cohort.weighting=uniform local.steps=1 local.batch_size=full"
    settings = {"data.phases": [{"round": 2, "classes": [2]}]}
    first, second = (
        run(words, f"rounds={n}", settings=settings, model=small(), train=train) for n in (1, 2)
    )
    gradients = []
    for x, y in (own.tensors for own in train):
        model, batch = (
            (first.model, (x[y == 2], y[y == 2])) if (y == 2).any() else (small(), (x, y))
        )
        gradients.append(torch.cat([g.flatten() for g in plain.gradients(model, LOSS, batch)]))
    torch.testing.assert_close(second.state["c"], torch.stack(gradients).mean(0))


NEEDS = {
    "fedrep": "model.personal=3.*",
    "desloc": "local.optimizer=adam local.state=keep local.steps=2",
    "data_parallel": "local.steps=2",
    "gradient_tracking": "topology=ring local.steps=2",
    "mtgc": "topology.kind=hierarchy topology.groups=2 local.steps=2",
    "feddf": "algorithm.distil_steps=2",
}
METHODS = [
    f"algorithm.name={key.replace('/', ' algorithm.form=')} {NEEDS.get(key, '')}"
    for key in ALGORITHMS
    if key != "auxmom/undo"  # it needs privacy, under which the classes can't change
]
FEATURES = [
    "topology=ring",
    "topology.kind=hierarchy topology.groups=2",
    "local.lr=auto",
    "local.accumulate=2 local.sampling=stream",
    "helper.kind=coreset helper.fraction=0.5",
    "helper.kind=unlabeled helper.labels=predicted",
    "target.kind=client",
    "target.kind=server target.examples=8",
    "cohort.size=2 cohort.sampling=power_of_choice",
    "cohort.size=2 cohort.extra=1 system.examples_per_second=50 system.dropout=0.2",
    "aggregation.rule=median attack.kind=label_flip attack.fraction=0.25",
    "compression.update.kind=topk compression.update.fraction=0.5",
    "evaluation.fine_tune_steps=2",
]


@pytest.mark.parametrize(
    "words",
    thinned(METHODS + FEATURES, every=15),
)
def test_every_method_and_feature_takes_a_scenario_alike_on_each_engine(tmp_path, words):
    phases = [{"round": 2, "classes": [0, 1]}, {"round": 3, "shift": {"label_noise": 0.5}}]
    settings = {"data.phases": phases, "partition.shift.input_noise": [0, 0.3]}
    words = "local.steps=[1,3,2] local.batch_size=4 cohort.weighting=uniform", words
    objects = {"model": small(), "train": clients([20, 14, 17, 30], IMAGES)}
    objects["test"] = clients([12] * 4, IMAGES, seed=1)
    looped = run(*words, ENGINES[0], settings=settings, **objects)
    run(*words, ENGINES[1], "rounds=2", settings=settings, out=tmp_path, **objects)
    batched = resume(tmp_path, {"rounds": 3}, progress=False, **objects)
    for expected, found in zip(untimed(looped.history), untimed(batched.history), strict=True):
        assert found.pop("clients") == expected.pop("clients")
        assert found == pytest.approx(expected, abs=1e-8)


SCENARIO = {
    "data.subset": 400,
    "data.augment": ["MixUp", "CutMix"],
    "partition.shift": EVERYTHING,
    "partition.test_fraction": 0.2,
    "data.phases": [{"round": 3, "classes": [1, 2, 3]}, {"round": 5, "shift": {"rotate": 10}}],
    "local.steps": [1, 4, 2],
    "local.schedule.milestones": [3],
    "rounds": 6,
}


@pytest.mark.parametrize("stop", [slow(1), 2, slow(3), slow(4), slow(5)])
def test_a_scenario_resumes_exactly(tmp_path, stop):
    straight = run("local.schedule.rounds=6", settings=SCENARIO, out=tmp_path / "straight")
    run("local.schedule.rounds=6", settings=SCENARIO | {"rounds": stop}, out=tmp_path / "cut")
    resumed = resume(tmp_path / "cut", {"rounds": 6}, progress=False)
    assert same_bits(resumed.model, straight.model)
    assert untimed(records(tmp_path / "cut")) == untimed(records(tmp_path / "straight"))
    assert same_bits(load(tmp_path / "cut").model, straight.model)


@pytest.mark.slow
@pytest.mark.ray
def test_a_scenario_has_the_same_bits_on_ray(running_ray):
    lazy = SCENARIO | {"data.memory_gb": 1e-9, "code": __file__.rpartition("/server")[0]}
    on_ray = run("execution.backend=ray execution.workers=2", settings=lazy)
    assert same_bits(on_ray.model, run(settings=SCENARIO).model)


@pytest.mark.slow
def test_a_gpu_takes_a_scenario_as_a_cpu_does(any_gpu):
    words = "model.args.hidden=[8] local.optimizer=rmsprop local.lr=0.001 local.eps=1e-3"
    expected = run(words, settings=SCENARIO)
    with any_gpu():
        found = run(words, "execution.device=cuda", settings=SCENARIO)
    torch.testing.assert_close(found.weights(), expected.weights(), rtol=0, atol=1e-9)


def test_the_report_draws_each_clients_shift_in_each_phase(tmp_path, cli):
    settings = {"partition.shift.rotate": [0, 90], "local.steps": [1, 2], "data.phases": PHASES[:2]}
    run("rounds=5 monitor.report=true data.subset=100", settings=settings, out=tmp_path)
    section = (tmp_path / "report.html").read_text().partition("What each client sees")[2]
    figure, table = map(base64.b64decode, re.findall(r'base64,([^"]+)', section)[:2])
    rows = table.decode("utf-8-sig").splitlines()
    assert rows[0] == "client,from round,classes,shift,steps" and len(rows) == 1 + 2 * 3
    assert {"0,1,all,no shift,1", '1,2,"0, 1",rotated by 90°,2'} < {*rows}
    assert all(words in figure.decode() for words in ("rotated by 180°", "0, 1", "local steps"))
    assert not cli("report", tmp_path, "--out", "f.svg", "--metric", "train_loss")[0]
    assert (tmp_path / "f.svg").read_text().count('id="phase') == 2


def test_an_edited_shift_stops_a_resume(tmp_path, cli):
    (tmp_path / "own_shift.py").write_text("def f(x, y, client):\n    return x * 2, y\n")
    words = "rounds=1", "execution.backend=inline", "monitor.report=false"
    assert not cli(
        "run", *words, "data.phases=[{round: 2, shift: {function: 'own_shift:f'}}]", "--out", "r"
    )[0]
    (tmp_path / "own_shift.py").write_text("def f(x, y, client):\n    return x * 30, y\n")
    status, output = cli("resume", "r", "rounds=2")
    assert status == 2 and "own_shift" in output


def test_a_subset_has_its_size_lies_in_any_larger_one_and_leaves_the_test_set_alone():
    small, large, full = (
        prepared({"data.subset": n}, "data.test_fraction=0.2").problem for n in (100, 500, None)
    )
    assert (small.partition.sizes.sum(), len(large.data.train)) == (100, 500)
    assert {*small.data.rows} < {*large.data.rows} < {*full.data.rows}
    assert whole(small.data.test)[0].equal(whole(full.data.test)[0])


def test_a_subset_leaves_each_of_the_datas_clients_an_example():
    data = clients([500, 2, 2, 2])
    sizes = prepared({"data.subset": 20}, train=data).problem.partition.sizes
    assert sizes.sum() == 20 and sizes.min() >= 1
    with pytest.raises(InputError, match=r"data.subset: it must be from 4, one for each .* 506"):
        prepared({"data.subset": 3}, train=data)


@pytest.mark.parametrize(
    ("work", "words", "engine"),
    covering(
        ["local.steps=[1,5,2]", "local.epochs=[1,3]"],
        ["algorithm.name=fedavg", "algorithm.a=1", "algorithm.name=fedavg local.momentum=0.5"],
        ENGINES,
    ),
)
def test_each_client_does_the_work_that_it_is_dealt(work, words, engine):
    data = clients([24, 9, 16, 5, 40], IMAGES)
    result, taken = traced_run(work, words, engine, "local.batch_size=8", model=small(), train=data)
    plain.assert_matches(result, small, data, LOSS)
    assert bool(taken["loop"]) == (engine == ENGINES[0])
    steps = 1 + 5 + 2 + 1 + 5 if "steps" in work else 3 + 3 + 2 + 3 + 5
    assert result.history[0]["h_calls"] == steps


def test_a_client_with_more_steps_comes_later_under_asynchrony():
    words = "algorithm.name=fedavg rounds=8 asynchrony.concurrency=2 asynchrony.buffer=1"
    words += " local.steps=[1,7] system.examples_per_second=100 system.speed_spread=0"
    history = run(words, train=clients([40, 40])).history
    assert [record["clients"] for record in history[:6]] == [[0]] * 6
    assert sum(record["h_calls"] for record in history) == 14


def test_example_level_privacy_charges_the_client_with_the_most_steps():
    words = "algorithm.name=fedavg privacy.level=example privacy.clip=1 privacy.noise_multiplier=1"
    spent = [
        run(words, f"local.batch_size=4 local.steps={steps}", train=clients([40] * 3)).history[-1]
        for steps in ("[1,6,2]", "6")
    ]
    assert spent[0]["epsilon"] == spent[1]["epsilon"]
    assert [record["h_calls"] for record in spent] == [9, 18]


FEDBUFF = {"algorithm.name": "fedavg", "asynchrony": {"concurrency": 2, "buffer": 1}}
TRACKING = {"algorithm.name": "gradient_tracking", "topology": "ring"}
CLASSES = {"data.phases": [{"round": 2, "classes": [0, 1]}]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"partition.shift.rotate": True}, "partition.shift.rotate: expected a number"),
        ({"partition.shift.label_noise": 2}, "partition.shift.label_noise: expected less"),
        ({"partition.shift.function": "f"}, "must look like module:function"),
        ({"partition.shift.function": "shifts:cropped"}, r"must return .*\[1, 8, 8\].*\[1, 8, 7\]"),
        ({"partition.shift.function": "shifts:input_alone"}, r"must return \(input, target\)"),
        ({"partition.shift.function": "shifts:relabelled_too_high"}, "returned the label 99"),
        ({"partition.shift.permute_labels": [[1, 0]]}, "each of the 10 classes once"),
        ({"partition.shift.label_noise": 0.1, "loss": "mse"}, "one class for each example"),
        ({"partition.shift.rotate": 9, "data.source": "synthetic"}, "rotate: it needs images"),
        ({"partition.shift_held_out": "all"}, "shift_held_out: it has no effect"),
        ({"data.phases": [{"round": 2}, {"round": 2}]}, "must begin after the one before"),
        ({"data.phases": [{"round": 2, "clases": [1]}]}, r"phases\[0\].clases: .* 'classes'"),
        ({"data.phases": [{"classes": [1]}]}, r"phases\[0\].round: it must be given"),
        ({"data.phases": [{"round": 2, "classes": [11]}]}, "no class '11'"),
        ({"data.subset": 5000}, "data.subset: it must be from 1 to the 1,797"),
        (CLASSES | {"algorithm.name": "scaffold"}, "Set cohort.weighting to uniform"),
        (CLASSES | {"privacy": {"clip": 1, "noise_multiplier": 1}}, "the same examples in every"),
        (CLASSES | FEDBUFF, "data.phases, asynchrony"),
        (CLASSES | {"topology": "ring", "partition.kind": "shards"}, "too few examples to train"),
        ({"local.steps": [1, 2], "algorithm.name": "data_parallel"}, "local.steps to one number"),
        ({"local.steps": [1, 2], "local.schedule.unit": "step"}, "local.steps, as one number"),
        (TRACKING | {"local.steps": [1, 2]}, "as many steps"),
    ],
)  # fmt: skip
def test_a_scenario_without_a_meaning_is_refused_before_the_run(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        run(settings=settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_error_in_a_shift_names_the_function_and_the_client():
    with pytest.raises(UserCodeError, match="shifts:broken, on an example of client"):
        run(settings={"partition.shift.function": "shifts:broken", "data.memory_gb": 1e-9})
