"""Whole runs on auxfed's kernels: what they compute, and when a run takes them."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import zoo
from auxfed import InputError, UserCodeError, resume
from auxfed.preparation import kernels
from auxfed_client.engines import native
from auxfed_client.engines.fused import FusedPass
from auxfed_client.engines.outputs import CompiledOutputs
from auxfed_client.kernels import masks
from support import clients, run, same_bits, seeded, untimed

OWN = "execution.kernels=256-bit"
UNEVEN = "local.epochs=2 local.batch_size=4 algorithm.probe_batch_size=4 execution.chunk_size=3"
BUSY = "rounds=1 dtype=float32 model.args.hidden=[400] local.steps=30 local.batch_size=32"


def metadata(folder):
    return json.loads((folder / "run.json").read_text())


def assert_as_on_the_loop_engine(*words, tolerance=1e-10, **objects):
    own, loop = (run(*words, last, **objects) for last in (OWN, "execution.engine=loop"))
    assert own.experiment.execution.kernels == "256-bit"
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(own.model.state_dict(), loop.model.state_dict(), **close)
    torch.testing.assert_close(untimed(own.history), untimed(loop.history), **close)


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.name=fedavg",
        "algorithm.name=auxmom local.weight_decay=0.1",
        "algorithm.form=shared",
        "algorithm.name=auxmvr algorithm.form=shared local.weight_decay=0.1",
        "algorithm.name=fedprox",
        "algorithm.name=scaffold",
        "algorithm.name=feddyn",
        "algorithm.name=mime",
        "algorithm.name=fednova local.momentum=0.5",
        "local.optimizer=adam local.eps=1e-3 local.clip=1 local.state=keep",
    ],
)
def test_every_kind_of_step_agrees_with_the_loop_engine(settings):
    data = clients([40, 40, 40, 9, 14, 2], (2, 8, 8))
    words = UNEVEN, settings, "rounds=2 evaluation.metrics=[drift] local.lr=0.02"
    assert_as_on_the_loop_engine(*words, model=seeded(zoo.tutorial_cnn), train=data)


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.name=fedavg",
        "algorithm.name=fedprox",
        "algorithm.a=0.7 local.weight_decay=0.1",
        "algorithm.form=shared local.weight_decay=0.1",
    ],
)
def test_alike_clients_take_turns_in_one_vector_with_their_own_masks(settings, monkeypatch):
    turns, original = [], native.train_in_turn
    monkeypatch.setattr(native, "train_in_turn", lambda *a: turns.append(original(*a)) or turns[-1])
    words = UNEVEN, settings, "rounds=2 evaluation.metrics=[drift]"
    assert_as_on_the_loop_engine(*words, model=zoo.dropout, train=clients([16] * 3))
    assert len(turns) == 2


def test_steps_that_share_a_call_keep_their_own_masks(monkeypatch):
    lengths, original = [], FusedPass.take_steps
    monkeypatch.setattr(
        FusedPass, "take_steps", lambda *a: lengths.append(len(a[1])) or original(*a)
    )
    words = UNEVEN, "algorithm.name=scaffold"
    assert_as_on_the_loop_engine(*words, model=zoo.dropout, train=clients([16] * 3))
    assert max(lengths) == 7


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
    ("middle", "in_pieces"),
    [
        (nn.ReLU(), True),
        (zoo.Lambda(lambda m, x: x - x.mean(0)), False),
        (zoo.Lambda(lambda m, x: x * 2 if len(x) > 200 else x), False),
    ],
)
@pytest.mark.parametrize("normalize", ["true", "false"])
def test_an_evaluation_is_taken_in_pieces_only_where_that_is_exact(
    middle, in_pieces, normalize, monkeypatch
):
    def watched(outputs, x, buffers, batch):
        found = original(outputs, x, buffers, batch)
        taken.append(len(batch) == 301 and found is not None)
        return found

    taken, original = [], CompiledOutputs.__call__
    monkeypatch.setattr(CompiledOutputs, "__call__", watched)
    objects = {"train": [images(20, 1), images(12, 2)], "test": images(301, 3)}
    words = f"rounds=2 local.steps=2 local.batch_size=8 data.normalize={normalize}"
    assert_as_on_the_loop_engine(words, model=with_statistics(middle), **objects)
    assert any(taken) == in_pieces


@pytest.mark.parametrize("steps", [1, 40])
def test_a_label_out_of_range_is_pytorchs_error(steps):
    def loss(output, target):
        return functional.cross_entropy(output, target + (target == 2), reduction="none")

    data = clients([40, 40], classes=2)
    data[1].tensors[1][7] = 2
    words = f"rounds=50 evaluation.every=99 local.batch_size=2 local.steps={steps}"
    with pytest.raises(UserCodeError, match=r"(?s)out of bounds.* in round"):
        run(OWN, words, "algorithm.name=fedavg", model=nn.Linear(5, 3), train=data, loss=loss)


def test_a_short_round_does_not_wait_for_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "library", None)
    run("model.args.hidden=[64]", out=tmp_path)  # the demo
    assert (
        metadata(tmp_path)["kernels"] == "pytorch"
        and "short" in metadata(tmp_path)["kernels_reason"]
    )


def test_a_resumed_run_keeps_its_kernels_on_another_processor(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "_native_width", lambda: "512-bit")
    straight = run(BUSY, "rounds=2")
    run(BUSY, out=tmp_path)
    monkeypatch.setattr(kernels, "_native_width", lambda: "256-bit")
    assert same_bits(resume(tmp_path, ["rounds=2"], progress=False).model, straight.model)
    assert metadata(tmp_path)["kernels"] == "512-bit"
    with pytest.raises(InputError, match=r"execution\.kernels.*--allow-changes"):
        resume(tmp_path, ["rounds=3", "execution.kernels=pytorch"], progress=False)


def test_without_the_compiler_a_run_says_so_and_goes_on(tmp_path, monkeypatch, caplog):
    def missing():
        raise ImportError("No module named 'llvmlite'")

    run(BUSY, OWN, out=tmp_path)
    monkeypatch.setattr(kernels, "library", missing)
    assert len(resume(tmp_path, ["rounds=2"], progress=False).history) == 2
    assert "takes PyTorch's instead, since llvmlite" in caplog.text
    assert metadata(tmp_path)["kernels"] == "pytorch"
