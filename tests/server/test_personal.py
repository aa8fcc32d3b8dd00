"""Personal weights and buffers, clients' own test sets, and fine-tuning."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import plain
from auxfed import DivergedError, InputError, load, resume
from auxfed.preparation.data import Objects
from auxfed.preparation.setup import prepare
from support import clients, experiment, flat, run, same_bits, seeded, untimed

COMPILED = pytest.param("execution.kernels=256-bit", marks=pytest.mark.slow)
ENGINES = ["execution.engine=loop", "execution.kernels=pytorch", COMPILED]
IMAGES = clients([9, 4, 7], (2, 6, 6))
TRAIN, TEST = clients([12, 7, 9]), clients([5, 3, 8], seed=1)
MLP = seeded(lambda: nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)))
OBJECTS = {"model": MLP, "train": TRAIN, "test": TEST}


NORMALISED = seeded(
    lambda: nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten(), nn.Linear(48, 3)
    )
)


def loss_on(model, dataset):
    return cross_entropy(model(dataset.tensors[0]), dataset.tensors[1]).item()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "patterns"),
    [
        pytest.param("fedavg", "1.", marks=pytest.mark.slow),
        ("auxmom", "0. 1."),
        ("auxmom", "1.running_ 1.num"),
        pytest.param("local", "", marks=pytest.mark.slow),
    ],
)
def test_personal_weights_and_buffers_are_plain_pytorchs(name, patterns, engine):
    starts = tuple(patterns.split() or [""])
    words = f"algorithm.name={name} algorithm.a=1 local.epochs=1 local.batch_size=3 {engine}"
    words += f" model.personal=[{','.join(f'{start}*' for start in patterns.split())}]"
    result = run(words, "execution.chunk_size=3", model=NORMALISED, train=IMAGES)
    first = {n: t for n, t in NORMALISED.state_dict().items() if n.startswith(starts)}
    personal, usual = [dict(first) for _ in IMAGES], plain.usual(cross_entropy)
    make = lambda: copy.deepcopy(NORMALISED)  # noqa: E731
    shared = plain.train(result.experiment, make, IMAGES, usual, personal=personal).state_dict()
    assert result.experiment.execution.engine == ("loop" if "loop" in engine else "batched")
    torch.testing.assert_close(result.model.state_dict(), shared | first, rtol=0, atol=1e-9)
    for client, own in enumerate(personal):
        found = result.client_model(client).state_dict()
        torch.testing.assert_close(found, shared | own, rtol=0, atol=1e-9)


@pytest.mark.parametrize("engine", ENGINES)
def test_ditto_without_a_pull_is_fedavg_beside_local_training(engine):
    def trained(name):
        words = f"algorithm.name={name} algorithm.mu=0 local.epochs=1 local.batch_size=3"
        return run(words, engine, model=NORMALISED, train=IMAGES)

    ditto, local = trained("ditto"), trained("local")
    torch.testing.assert_close(ditto.model.state_dict(), trained("fedavg").model.state_dict())
    for client in range(3):
        own, alone = (each.client_model(client).state_dict() for each in (ditto, local))
        torch.testing.assert_close(own, alone, rtol=0, atol=1e-9)


def test_what_is_personal_costs_no_traffic():
    def spent(words):
        record = run("local.steps=10", "rounds=1", words, model=NORMALISED, train=IMAGES).history[0]
        return record["exchanges"], record["bytes_up"], record["bytes_down"], record["h_calls"]

    shared = 3 * 8 * (len(flat(NORMALISED)) - 6)
    assert spent("algorithm.name=fedavg model.personal=1.*") == (1, shared, shared, 30)
    assert spent("model.personal=1.*") == (2, 2 * shared, 2 * shared, 30)
    assert spent("algorithm.name=fedrep model.personal=1.*") == (1, shared, shared, 330)
    assert spent("algorithm.name=local") == (0, 0, 0, 30)


def test_each_client_is_scored_with_its_own_model_and_pooled_over_examples():
    words = "model.personal=2.* cohort.size=1 rounds=2 evaluation.metrics=[grad_norm]"
    result = run(words, **OBJECTS)
    last, models = result.history[-1], [result.client_model(client) for client in range(3)]
    assert not [name for name in last if name.startswith(("test_", "validation_"))]
    for name, sets in {"personal_loss": TEST, "train_loss": TRAIN}.items():
        total = sum(loss_on(*pair) * len(pair[1]) for pair in zip(models, sets, strict=True))
        assert last[name] == pytest.approx(total / sum(map(len, sets)), abs=1e-12)
    assert result.clients()["test_loss"].tolist() == pytest.approx([*map(loss_on, models, TEST)])
    slope = 0
    for model, (x, y) in zip(models, (each.tensors for each in TRAIN), strict=True):
        cross_entropy(model(x), y, reduction="sum").backward()
        slope = slope + torch.cat([p.grad.flatten() for p in model[0].parameters()]) / 28
    assert last["grad_norm"] == pytest.approx(slope.norm().item())


@pytest.mark.parametrize(
    "words", [f"algorithm.name=ditto {COMPILED.values[0]}", "model.personal=0.*"]
)
def test_fine_tuning_is_plain_steps_and_leaves_no_trace(words):
    words += " local.batch_size=full"
    tuned, usual = run(words, "evaluation.fine_tune_steps=2", **OBJECTS), run(words, **OBJECTS)
    assert tuned.history[-1]["train_loss"] == usual.history[-1]["train_loss"]
    for client, found in enumerate(tuned.clients()["test_loss"]):
        model = tuned.client_model(client)
        assert same_bits(model, usual.client_model(client))
        optimizer, (x, y) = torch.optim.SGD(model.parameters(), 0.05), TRAIN[client].tensors
        for _ in range(2):
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step()
        assert found == pytest.approx(loss_on(model, TEST[client]), abs=1e-12)


def test_examples_are_held_out_of_each_client_alike_for_every_algorithm():
    def held(words, **more):
        rows = TensorDataset(torch.arange(200.0)[:, None], torch.arange(200) // 70)
        words += " partition.kind=dirichlet partition.clients=4 partition.min_examples=8"
        problem = prepare(
            experiment(words, "data.test_fraction=0.2"), Objects(train=rows, **more)
        ).problem
        owners = {"train": problem.partition.owners()} | dict(problem.data.own_held_out().values())
        each = {n: (problem.data.splits()[n].inputs.flatten(), o) for n, o in owners.items()}
        return [[set(x[o == c].tolist()) for x, o in each.values()] for c in range(4)]

    whole = held("data.test_fraction=0", test=TensorDataset(torch.ones(1, 1), torch.tensor([0])))
    words = "partition.test_fraction=0.25 data.validation_fraction=0.1"
    split = held(words)
    for (everything,), (train, test, validation) in zip(whole, split, strict=True):
        assert train | test | validation == everything
        assert len(train) + len(test) + len(validation) == len(everything)
        assert len(test) == min(round(len(everything) / 4), len(everything) - 8)
    assert held(f"{words} algorithm.name=local") == split


def test_a_sources_test_set_stays_beside_the_clients_own():
    words = "algorithm.name=ditto partition.test_fraction=0.25"
    result = run(words, model=MLP, train=TRAIN, test=TEST[0])
    assert result.history[-1]["test_loss"] == pytest.approx(loss_on(result.model, TEST[0]))
    assert result.clients()["test_examples"].tolist() == [3, 2, 2]


def test_clients_go_by_their_names_and_need_no_test_set():
    train = dict(zip("bca", TRAIN, strict=True))
    result = run("algorithm.name=local", model=MLP, train=train, test={"c": TEST[1]})
    table = result.clients().set_index("name")
    assert table["examples"].to_dict() == {"a": 9, "b": 12, "c": 7}
    assert table["test_loss"].isna().to_dict() == {"a": True, "b": True, "c": False}
    assert table["test_loss"]["c"] == pytest.approx(loss_on(result.client_model("c"), TEST[1]))
    for wrong in ("d", 3):
        with pytest.raises(InputError, match=f"{wrong}"):
            result.client_model(wrong)


@pytest.mark.parametrize(
    "words",
    ["model.personal=[0.*,1.*]", "algorithm.name=ditto local.momentum=0.5 local.state=keep"],
)
def test_it_resumes_and_loads_even_from_another_first_model(words, tmp_path):
    words += " cohort.size=1 partition.test_fraction=0.3 dtype=float32"
    run(words, "rounds=1", out=tmp_path, model=NORMALISED, train=IMAGES)
    other = copy.deepcopy(NORMALISED)
    nn.init.normal_(other[0].weight)
    resumed = resume(tmp_path, ["rounds=4"], model=other, train=IMAGES, progress=False)
    straight = run(words, "rounds=4", model=NORMALISED, train=IMAGES)
    for found in (resumed, load(tmp_path, model=other, train=IMAGES)):
        assert untimed(found.history) == untimed(straight.history)
        assert found.clients(2).equals(straight.clients(2))
        assert all(same_bits(found.client_model(c), straight.client_model(c)) for c in range(3))


def test_each_clients_model_is_exported(cli, tmp_path):
    words = "rounds=1 local.steps=1 model.name=linear model.personal=[*bias]"
    words += " partition.test_fraction=0.2 execution.backend=inline monitor.report=false"
    assert cli("run", *words.split(), "--out", "a")[0] == 0
    assert cli("export", "a", "models")[0] == 0 and len([*tmp_path.glob("models/*")]) == 10
    assert same_bits(load_file("models/client-7.safetensors"), load("a").client_model(7))
    assert json.loads((tmp_path / "a/run.json").read_text())["personal_weights"] == 10
    for more, named in {"models": "isn't empty", "b --best": "select", "b --client=x": "x"}.items():
        status, output = cli("export", "a", *more.split())
        assert status == 2 and named in output


def test_a_personal_model_that_diverges_ends_the_run():
    with pytest.raises(DivergedError):
        run("algorithm.name=ditto algorithm.mu=1e60", **OBJECTS)


def test_fedbn_goes_with_privacy_since_its_statistics_stay_home():
    words = "privacy.clip=1 privacy.noise_multiplier=1 algorithm.name=fedavg"
    assert run(words, "model.personal=1.*", model=NORMALISED, train=IMAGES).history[-1]["epsilon"]
    with pytest.raises(InputError, match="running_var"):
        run(words, "model.personal=[1.num*,1.*mean]", model=NORMALISED, train=IMAGES)


EXAMPLES = "privacy.level=example privacy.clip=1 privacy.probe_clip=1 privacy.noise_multiplier=1"


@pytest.mark.parametrize(
    ("words", "objects", "message"),
    [
        ("model.personal=2", {}, r"'2' matches no.* 2\.\*"),
        ("algorithm.name=fedrep", {}, "model.personal must name the head"),
        ("model.personal=*", {}, "algorithm.name: local"),
        ("algorithm.name=local compression.update=sign", {}, "compression: all the weights"),
        ("model.personal=2.* target.kind=client", {}, "target.kind"),
        ("model.personal=2.* algorithm.name=target_only", {}, "on the coordinator"),
        (f"algorithm.name=fedsam {EXAMPLES}", {}, r"steps of the algorithm's own \(fedsam\)"),
        (f"model.personal=2.* algorithm.form=shared {EXAMPLES}", {}, "model.personal"),
        ("algorithm.name=moon algorithm.layer=body", {}, "one of 0, 1, 2"),
        ("evaluation.fine_tune_steps=1", {"test": TEST[0]}, "partition.test_fraction"),
        ("partition.test_fraction=0.2", {}, "already have test sets"),
        ("", {"test": TEST[:2]}, "2 datasets, for 3 clients"),
        ("", {"train": TRAIN[0]}, "both lists"),
        ("", {"train": {"a": TRAIN[0]}, "test": {"b": TEST[0]}}, "no client 'b'"),
    ],
)
def test_what_has_no_meaning_is_refused(words, objects, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run(words, out=tmp_path / "a", **OBJECTS | objects)
    assert not (tmp_path / "a").exists()
