"""Whole runs on auxfed's kernels: what they compute, and when a run takes them."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import zoo
from auxfed import InputError, UserCodeError, resume
from auxfed.preparation import kernels
from auxfed_client.kernels import masks
from paths import slow, traced_run
from support import clients, flat, run, same_bits, seeded, untimed

OWN = "execution.kernels=256-bit"
UNEVEN = "local.epochs=2 local.batch_size=4 algorithm.probe_batch_size=4 execution.chunk_size=3"
BUSY = "rounds=1 dtype=float32 model.args.hidden=[400] local.steps=30 local.batch_size=32"


def metadata(folder):
    return json.loads((folder / "run.json").read_text())


def assert_as_on_the_loop_engine(*words, **objects):
    """Returns the paths that the run on kernels took."""
    own, taken = traced_run("rounds=2", *words, OWN, **objects)
    loop = run("rounds=2", *words, "execution.engine=loop", **objects)
    close = {"rtol": 1e-10, "atol": 1e-10}
    torch.testing.assert_close(own.model.state_dict(), loop.model.state_dict(), **close)
    torch.testing.assert_close(untimed(own.history), untimed(loop.history), **close)
    return taken


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.name=auxmvr algorithm.form=shared local.weight_decay=0.1",
        "algorithm.name=scaffold",
        "algorithm.name=fednova local.momentum=0.5",
        slow("algorithm.name=fedavg"),
        slow("algorithm.name=auxmom local.weight_decay=0.1"),
        slow("algorithm.form=shared"),
        slow("algorithm.name=fedprox"),
        slow("algorithm.name=feddyn"),
        slow("algorithm.name=mime"),
        slow("local.optimizer=adam local.eps=1e-3 local.clip=1 local.state=keep"),
    ],
)
def test_every_kind_of_step_agrees_with_the_loop_engine(settings):
    data = clients([28, 28, 28, 10], (2, 8, 8))
    words = UNEVEN, settings, "local.epochs=1 evaluation.metrics=[drift] local.lr=0.02"
    taken = assert_as_on_the_loop_engine(*words, model=seeded(zoo.tutorial_cnn), train=data)
    assert (taken["kernels"] or taken["joined steps"]) and not taken["loop"]


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.name=fedavg local.momentum=0.9 local.weight_decay=0.1",
        "local.optimizer=adamw local.weight_decay=0.1 local.clip=0.5 local.state=keep",
        "algorithm.name=fedavg local.momentum=0.9 local.nesterov=true local.epochs=[1,3,2]",
        slow("local.optimizer=rmsprop local.momentum=0.5 local.lr=0.01 local.state=keep"),
        slow("algorithm.name=fedprox local.optimizer=adam local.weight_decay=0.1"),
        slow("algorithm.name=fedcm local.momentum=0.5 local.weight_decay=0.1 local.state=keep"),
        slow("algorithm.name=fedavg local.clip=0.3"),
        slow("algorithm.name=fedprox local.momentum=0.5 local.clip=0.3 model.personal=3.*"),
        slow("algorithm.name=ditto local.momentum=0.5 local.state=keep"),
        slow("algorithm.name=local local.optimizer=adamw"),
    ],
)
def test_an_optimizers_steps_are_compiled_with_the_pass(settings):
    """One client's last batch has a rare size, so its steps go to and fro between the two forms."""
    data = clients([32, 32, 32, 34])
    words = UNEVEN, settings, "local.lr=0.02 local.eps=1e-4" if "adam" in settings else ""
    model = seeded(lambda: nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Dropout(), nn.Linear(7, 3)))
    taken = assert_as_on_the_loop_engine(*words, model=model, train=data, test=data)
    assert taken["optimizer"] and taken["joined steps"] and taken["graph"]


def test_a_rare_size_of_batch_takes_the_same_step_on_pytorchs_kernels():
    words = UNEVEN, "local.epochs=1 algorithm.name=scaffold"
    taken = assert_as_on_the_loop_engine(*words, model=zoo.dropout, train=clients([32, 32, 32, 2]))
    assert taken["kernels"] and taken["graph"]


def pytorch_draws_masks_from_the_mersenne_twister():
    """Where it doesn't, the kernels leave the masks to it."""
    words = np.random.RandomState(1).randint(2**32, size=200, dtype="u4")
    mask = torch.empty(100).bernoulli_(0.5, generator=torch.Generator().manual_seed(1))
    return mask.tolist() == (words[::2] % 2**21 < 2**20).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.name=fedprox",
        "algorithm.a=0.7 local.weight_decay=0.1",
        "algorithm.form=shared local.weight_decay=0.1",
        "algorithm.name=fedavg privacy.clip=0.2 privacy.noise_multiplier=0",
    ],
)
def test_alike_clients_take_turns_in_one_vector_with_their_own_masks(settings):
    words = UNEVEN, settings, "evaluation.metrics=[drift]"
    taken = assert_as_on_the_loop_engine(*words, model=zoo.dropout, train=clients([16] * 3))
    assert taken["in turn"] == 1
    assert bool(taken["masks"]) == pytorch_draws_masks_from_the_mersenne_twister()


def test_a_move_that_isnt_finite_is_clipped_to_nothing():
    data = clients([16] * 3)
    data[1].tensors[0][:, 0] = 1e200
    words = UNEVEN, "rounds=2 algorithm.name=fedavg privacy.clip=0.2 privacy.noise_multiplier=0"
    objects = {"model": zoo.dropout, "train": data, "test": data[0]}
    own, taken = traced_run(*words, OWN, **objects)
    assert taken["kernels"] and flat(own.model).isfinite().all()
    loop = run(*words, "execution.engine=loop", **objects)
    torch.testing.assert_close(flat(own.model), flat(loop.model), rtol=0, atol=1e-10)


def test_steps_that_share_a_call_keep_their_own_masks():
    words = UNEVEN, "algorithm.name=scaffold"
    taken = assert_as_on_the_loop_engine(*words, model=zoo.dropout, train=clients([16] * 3))
    assert taken["joined steps"] == 1
    assert bool(taken["masks"]) == pytorch_draws_masks_from_the_mersenne_twister()


@pytest.mark.slow
def test_the_bits_are_the_same_where_pytorch_draws_the_masks(monkeypatch):
    objects = {"model": zoo.dropout, "train": clients([16, 16, 9])}
    own = run(UNEVEN, OWN, **objects)
    monkeypatch.setattr(masks, "_agrees_with_pytorch", lambda: False)
    assert same_bits(run(UNEVEN, OWN, **objects).model, own.model)


def images(count, seed):
    rng = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (count, 3, 7, 5), generator=rng, dtype=torch.uint8)
    return TensorDataset(pixels, torch.randint(3, (count,), generator=rng))


def with_statistics(middle):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), middle, nn.Flatten(), nn.Linear(60, 3)
    return seeded(lambda: nn.Sequential(*layers))


@pytest.mark.parametrize(
    ("middle", "in_pieces", "normalize"),
    [
        (nn.ReLU(), True, "true"),
        (zoo.Lambda(lambda m, x: x if m.training else x - x.mean(0)), False, "false"),
        (zoo.Lambda(lambda m, x: x * 2 if len(x) > 200 else x), False, "false"),
    ],
)
def test_an_evaluation_is_taken_in_pieces_only_where_that_is_exact(middle, in_pieces, normalize):
    objects = {"train": [images(20, 1), images(12, 2)], "test": images(301, 3)}
    words = f"algorithm.name=fedavg local.steps=2 local.batch_size=4 data.normalize={normalize}"
    taken = assert_as_on_the_loop_engine(words, model=with_statistics(middle), **objects)
    assert bool(taken["outputs"]) == in_pieces


@pytest.mark.parametrize("steps", [1, 40])
def test_a_label_out_of_range_is_pytorchs_error(steps):
    def loss(output, target):
        return functional.cross_entropy(output, target + (target == 2), reduction="none")

    data = clients([40, 40], classes=2)
    data[1].tensors[1][7] = 2
    words = f"rounds=50 evaluation.every=99 local.batch_size=2 local.steps={steps}"
    with pytest.raises(UserCodeError, match=r"(?s)out of bounds.* in round"):
        run(OWN, words, "algorithm.name=fedavg", model=nn.Linear(5, 3), train=data, loss=loss)


def test_auto_compiles_a_long_round_and_not_a_short_one(tmp_path):
    run("rounds=1 model.args.hidden=[64]", out=tmp_path)
    assert metadata(tmp_path)["kernels"] == "pytorch"
    assert "short" in metadata(tmp_path)["kernels_reason"]
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        assert run(BUSY).experiment.execution.kernels in ("256-bit", "512-bit")


SMALL = {"model": zoo.dropout, "train": clients([16] * 3)}


def test_a_resumed_run_keeps_its_kernels(tmp_path):
    words = UNEVEN, "algorithm.name=fedprox execution.kernels=512-bit"
    run(*words, "rounds=1", out=tmp_path, **SMALL)
    resumed = resume(tmp_path, ["rounds=2"], progress=False, **SMALL)
    assert same_bits(resumed.model, run(*words, "rounds=2", **SMALL).model)
    assert metadata(tmp_path)["kernels"] == "512-bit"
    with pytest.raises(InputError, match=r"execution\.kernels.*allow.changes"):
        resume(tmp_path, ["rounds=3", "execution.kernels=pytorch"], progress=False, **SMALL)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("execution.engine=loop", "the loop engine"),
        ("execution.precision=bfloat16 dtype=float32", "bfloat16"),
    ],
)
def test_kernels_that_are_named_and_cant_run_are_refused(settings, cause):
    with pytest.raises(InputError, match=f"execution.kernels: 256-bit can't be used.*{cause}"):
        run(OWN, settings, **SMALL)


def test_without_the_compiler_a_stored_run_is_told_how_to_go_on(tmp_path, monkeypatch):
    def missing():
        raise ImportError("No module named 'llvmlite'")

    run(UNEVEN, "algorithm.name=fedprox rounds=1", OWN, out=tmp_path, **SMALL)
    monkeypatch.setattr(kernels, "library", missing)
    with pytest.raises(InputError, match=r"llvmlite.*execution\.kernels=pytorch.*allow_changes"):
        resume(tmp_path, ["rounds=2"], progress=False, **SMALL)
    changes = ["rounds=2", "execution.kernels=pytorch"]
    assert len(resume(tmp_path, changes, allow_changes=True, progress=False, **SMALL).history) == 2
    assert metadata(tmp_path)["kernels"] == "pytorch"
