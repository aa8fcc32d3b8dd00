"""The methods with rounds of their own, held to the independent implementation."""

import ast
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import aux_opt
from aux_opt.algorithms import ALGORITHMS
from auxfed import InputError, resume
from auxfed_client.data.sampling import Sampler
from auxfed_client.randomness import Purpose, derive, torch_generator
from paths import slow, traced_run
from reference_rounds import REFERENCES, FedAvg
from support import ROOT, clients, flat, run, same_bits, seeded, untimed

METHODS = {
    "fedproto": "lam=2",
    "ifca": "clusters=3",
    "heterofl": "widths=[0.75,0.5,0.2]",
    "fedrolex": "widths=[0.75,0.5,0.2]",
    "feddf": "public_fraction=0.2 distil_steps=4 distil_lr=0.01",
    "fedcm": "a=0.3",
    "scafcom": "beta=0.4",
    "pfedme": "lam=4 inner_steps=2 inner_lr=0.1",
    "per_fedavg": "inner_lr=0.2",
    "apfl": "mix=0.3",
    "fedbabu": "fine_tune_passes=2",
    "fedala": "sample=0.7 inner_lr=20",
}
PLAIN = "fedproto", "heterofl", "fedrolex"
"""Their steps are plain PyTorch, whatever the engine."""
LOOP, BATCHED = "execution.engine=loop", "execution.engine=batched"
KERNELS = f"{BATCHED} execution.kernels=256-bit"
ROUNDS = "cohort.size=3 execution.chunk_size=2 local.lr=0.2 evaluation.every=2"
EPOCHS = "local.epochs=1 local.batch_size=3 local.weight_decay=0.1"
MOMENTA = "rounds=4 local.steps=2 local.batch_size=2 local.momentum=0.5 cohort.weighting=uniform"
MOMENTA += " outer.optimizer=momentum outer.alpha=0.8 outer.beta=0.6"
SIZES = [4, 9, 6, 8, 3]


def problem(shape, make, sizes=SIZES):
    test = clients([2, 3, 1, 2, 4], shape, seed=1)
    return {"model": seeded(make), "train": clients(sizes, shape), "test": test}


def cnn():
    first = nn.Conv2d(2, 5, 3, padding=1), nn.BatchNorm2d(5, track_running_stats=False), nn.Tanh()
    second = nn.Conv2d(5, 4, 3), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*first, *second, nn.Linear(16, 6), nn.Tanh(), nn.Linear(6, 3))


def mlp(*between):
    rest = nn.Tanh(), nn.Linear(6, 4), nn.Sigmoid(), nn.Linear(4, 3)
    return nn.Sequential(nn.Linear(5, 6), *between, *rest)


SMALL, IMAGES = problem((5,), mlp), problem((2, 4, 4), cnn)
# The first layer is wide enough for the batched engine to keep it in low rank.
WIDE = problem((100,), lambda: nn.Sequential(nn.Linear(100, 80), nn.Tanh(), nn.Linear(80, 3)))


def method(name, prefix="algorithm"):
    keys = " ".join(f"{prefix}.{setting}" for setting in METHODS[name].split())
    return f"algorithm.name={name} algorithm.a=null {keys}"


class Draws:
    """The random numbers of a run with a seed of 0."""

    def __init__(self, local):
        self.sampler = Sampler(local.batch_size, local.steps, local.epochs)

    def batches(self, round, client, examples, draw, scoring):
        purpose = Purpose.FINE_TUNING if scoring else Purpose.STEPS
        seed = derive(0, purpose, round, *[draw] * bool(draw), client)
        rows, sizes = self.sampler.draw(examples, seed)
        return np.split(rows, np.cumsum(sizes)[:-1])

    def on_client(self, round, client):
        return torch_generator(0, Purpose.ALGORITHM, round, client)

    def at_start(self):
        return torch_generator(derive(0, Purpose.HOOKS, 0, 0))

    def on_coordinator(self, round):
        return torch_generator(derive(0, Purpose.HOOKS, "round", round))


def held_out(words, fraction, objects):
    """Returns what the clients keep, the public inputs, and the validation examples."""
    seen = []

    class Looks(aux_opt.Algorithm):
        public_fraction = fraction

        def round(self, state, net):
            public, validation = self.context.public, self.context.validation
            seen[:] = public.inputs, validation and (validation.inputs, validation.targets)
            return super().round(state, net)

    words = [word for word in " ".join(words).split() if word.startswith(("data.", "target."))]
    run(*words, "rounds=1 cohort.size=1 algorithm.a=null", LOOP, algorithm=Looks(), **objects)
    public, validation = seen
    gone = torch.cat([public, validation[0]]) if validation else public
    data = [dataset.tensors for dataset in objects["train"]]
    kept = [~torch.isin(inputs[:, 0], gone[:, 0]) for inputs, _ in data]
    assert sum(int((~rows).sum()) for rows in kept) == len(gone)
    return [(x[rows], y[rows]) for (x, y), rows in zip(data, kept, strict=True)], public, validation


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def assert_scores(record, reference, tests):
    logits = torch.cat([reference.predict(i, test.tensors[0]) for i, test in enumerate(tests)])
    labels = torch.cat([test.tensors[1] for test in tests])
    close(record["personal_loss"], cross_entropy(logits, labels).item())
    close(record["personal_accuracy"], (logits.argmax(1) == labels).double().mean().item())


def assert_exact(name, *words, objects=SMALL):
    """Compares the bills, the scores, the models and the state. Returns the reference."""
    result, taken = traced_run(ROUNDS, method(name), *words, **objects)
    if name not in PLAIN:
        assert taken["loop"] if LOOP in words else taken.keys() - {"loop", "outputs"}
    experiment, data = result.experiment, [dataset.tensors for dataset in objects["train"]]
    if name == "feddf":
        data, *held = held_out(words, experiment.algorithm.public_fraction, objects)
    setting = experiment, objects["model"], data, Draws(experiment.local)
    reference, fedavg = REFERENCES[name](*setting), FedAvg(*setting)
    if name == "feddf":
        reference.public, reference.validation = held
    for record in result.history:
        for each in (reference, fedavg):
            each.play(record["round"], record["clients"])
        bill = record["exchanges"], record["bytes_down"], record["bytes_up"]
        assert bill == (1, reference.down, reference.up)
        if record["round"] in (2, experiment.rounds):
            assert_scores(record, reference, objects["test"])
    close(flat(result.model), reference.x)
    close(dict(result.model.named_buffers()), reference.buffers)
    close(result.state, reference.state)
    for i in range(len(data)):
        close(flat(result.client_model(i)), reference.weights_of(i))
    assert max((reference.weights_of(i) - fedavg.x).abs().max() for i in range(len(data))) > 1e-3
    assert name == "apfl" or (reference.x - fedavg.x).abs().max() > 1e-4  # APFL's x is FedAvg's
    return reference


@pytest.mark.parametrize("engine", [LOOP, slow(BATCHED)])
@pytest.mark.parametrize("name", METHODS)
def test_methods(name, engine):
    assert_exact(name, engine, EPOCHS)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_methods_with_local_and_outer_momentum(name):
    assert_exact(name, BATCHED, MOMENTA)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_methods_with_kernels(name):
    assert_exact(name, KERNELS, "local.epochs=1 local.batch_size=3 local.lr=0.05", objects=WIDE)


@pytest.mark.parametrize("name, engine", [("fedrolex", LOOP), slow("heterofl", BATCHED)])
def test_narrow_convolutional_models(name, engine):
    assert_exact(name, engine, EPOCHS, objects=IMAGES)


@pytest.mark.parametrize(
    "name, setting",
    [
        ("scafcom", "compression.update.kind=topk compression.update.fraction=0.3"),
        slow("fedrolex", "rounds=8"),  # every window comes round again
        slow("heterofl", "algorithm.widths=[1,0.5]"),
        slow("ifca", "algorithm.spread=0.1"),
        slow("apfl", "algorithm.adaptive=false"),
        slow("feddf", "algorithm.distil_batch_size=3"),
        slow("feddf", "target.kind=server target.examples=5"),
        slow("fedala", "algorithm.sample=1 local.batch_size=full"),
    ],
)
def test_other_settings(name, setting):
    assert_exact(name, LOOP, EPOCHS, setting)


def test_scafcom_without_momentum_is_scaffold_in_one_upload():
    words = ROUNDS, LOOP, "local.batch_size=2"
    scaffold = run(*words, "algorithm.name=scaffold", **SMALL)
    scafcom = run(*words, "algorithm.name=scafcom algorithm.beta=1", **SMALL)
    close(flat(scafcom.model), flat(scaffold.model))
    close(scafcom.state, scaffold.state)
    assert 2 * scafcom.history[-1]["bytes_up"] == scaffold.history[-1]["bytes_up"]


@pytest.mark.slow
def test_ifca_with_models_that_share_a_round_and_models_that_sit_one_out():
    chosen = assert_exact("ifca", LOOP, MOMENTA, "algorithm.clusters=4").chosen
    assert max(map(len, chosen)) > 1
    assert set().union(*chosen[:-1]) - chosen[-1]


@pytest.mark.slow
def test_apfl_clamps_its_mix():
    reference = assert_exact("apfl", LOOP, EPOCHS, "rounds=5 local.lr=2 algorithm.mix=0.9")
    assert {0, 1} & {*reference.alpha.values()}


@pytest.mark.slow
def test_fedala_goes_on_until_its_loss_settles():
    reference = assert_exact("fedala", LOOP, EPOCHS, "local.lr=3 algorithm.inner_lr=0.1")
    assert {1, 11} < reference.passes


@pytest.mark.slow
def test_feddf_with_batch_norm():
    objects = problem((5,), lambda: mlp(nn.BatchNorm1d(6)), [7, 12, 6, 9, 8])
    assert_exact("feddf", BATCHED, EPOCHS, objects=objects)


def test_fedproto_scores_a_class_that_has_no_prototype():
    reference = assert_exact(
        "fedproto", LOOP, EPOCHS, objects=SMALL | {"train": clients(SIZES, classes=2)}
    )
    assert {*reference.state} == {0, 1}


@pytest.mark.parametrize(
    "name, words, said",
    [
        ("ifca", "", "would share statistics"),
        ("heterofl", "", "needs track_running_stats=False"),
        ("feddf", "model.personal=0.*", "no weight may be personal"),
        ("fedala", "model.personal=0.*", "no personal weights"),
        ("fedproto", "algorithm.layer=1", "must name the linear layer"),
    ],
)
def test_a_model_that_a_method_would_get_wrong_is_refused(name, words, said):
    with pytest.raises(InputError, match=said):
        run(method(name), words, **problem((5,), lambda: mlp(nn.BatchNorm1d(6))))


def test_feddf_stops_when_validation_stops_gaining():
    words = "data.validation_fraction=0.2 algorithm.distil_steps=12 algorithm.patience=2"
    endings = assert_exact("feddf", LOOP, EPOCHS, words, "algorithm.distil_lr=0.1").endings
    assert (0, 2) in endings
    assert any(0 < kept < taken < 12 for kept, taken in endings)


@pytest.mark.slow
def test_heterofl_bills_the_weights_of_flowers_cnn():
    layers = []
    for before, after in [(1, 64), (64, 128), (128, 256), (256, 512)]:
        norm = nn.BatchNorm2d(after, track_running_stats=False)
        layers += [nn.Conv2d(before, after, 3, padding=1), norm, nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
    counts = [1_556_874, 391_370, 98_922, 25_274, 6_594]
    words = "algorithm.name=heterofl dtype=float32 local.steps=1 cohort.size=3"
    history = run(words, LOOP, model=model, train=clients([2] * 5, (1, 2, 2), 10)).history
    assert {i for record in history for i in record["clients"]} == {*range(5)}
    for record in history:
        size = 4 * sum(counts[i] for i in record["clients"])
        assert (record["bytes_down"], record["bytes_up"]) == (size, size)


def test_ifca_recovers_two_mixed_regressions():
    rng, noise = torch.Generator().manual_seed(0), 0.1
    truths = torch.randn(2, 4, generator=rng).double()
    train = []
    for i in range(8):
        inputs = torch.randn(30, 4, generator=rng).double()
        targets = inputs @ truths[i % 2] + noise * torch.randn(30, generator=rng)
        train.append(TensorDataset(inputs, targets[:, None]))
    words = "algorithm.name=ifca algorithm.spread=1 loss=mse rounds=4 local.lr=0.2"
    model = seeded(lambda: nn.Linear(4, 1, bias=False))
    result = run(words, LOOP, "local.batch_size=full", model=model, train=train)
    errors = torch.cdist(truths, torch.stack([*result.state.values()]))
    assert errors.min(1).values.max() < 0.6 * noise


def assert_same_run(a, b):
    assert untimed(a.history) == untimed(b.history)
    assert same_bits(a.model, b.model)
    assert same_bits(a.state, b.state)
    assert all(same_bits(a.client_model(i), b.client_model(i)) for i in range(len(SIZES)))


@pytest.fixture(scope="module", params=METHODS)
def straight(request):
    """A method's name, and its run in this process from start to end."""
    return request.param, run(ROUNDS, MOMENTA, method(request.param), **SMALL)


@pytest.mark.slow
@pytest.mark.ray
def test_ray_gives_the_same_bits(running_ray, straight):
    name, expected = straight
    on_ray = "execution.backend=ray execution.workers=1"
    assert_same_run(run(ROUNDS, MOMENTA, method(name), on_ray, **SMALL), expected)


@pytest.mark.slow
def test_a_resumed_run_has_the_same_bits(tmp_path, straight):
    name, expected = straight
    run(ROUNDS, MOMENTA, method(name), "rounds=2", out=tmp_path, **SMALL)
    assert_same_run(resume(tmp_path, ["rounds=4"], progress=False, **SMALL), expected)


@pytest.mark.slow
def test_a_copy_of_the_file_runs_as_a_users_own(tmp_path, straight):
    name, expected = straight
    file, kind = ALGORITHMS[name].split(":")
    shutil.copy(ROOT / f"aux_opt/algorithms/{file}.py", tmp_path / f"own_{file}.py")
    own = method(name, "algorithm.args"), f"algorithm.name=own_{file}:{kind} code={tmp_path}"
    assert_same_run(run(ROUNDS, MOMENTA, *own, **SMALL), expected)


@pytest.mark.parametrize("name", METHODS)
def test_a_method_imports_only_public_names(name):
    file = ROOT / f"aux_opt/algorithms/{ALGORITHMS[name].split(':')[0]}.py"
    imported = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names}
    allowed = {f"aux_opt.{public}" for public in aux_opt.__all__}
    allowed |= {"aux_opt.algorithms.heterofl.HeteroFL"} if name == "fedrolex" else set()
    ours = {each for each in imported if each.startswith((".", "aux_opt", "auxfed"))}
    assert ours and ours <= allowed
