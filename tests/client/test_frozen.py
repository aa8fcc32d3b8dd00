"""Large pretrained models: shared frozen weights, 16-bit passes and small files."""

import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import plain
from auxfed import InputError, resume
from auxfed.backends.payloads import pack, unpack
from auxfed.preparation.data import Objects
from auxfed.preparation.setup import prepare
from auxfed_client.workers.worker import Worker
from support import clients, experiment, flat, run, same_bits, seeded, weights
from zoo import Lambda

SETTINGS = "rounds=2 algorithm.a=1 local.steps=3 local.batch_size=8 execution.chunk_size=3"


def adapted(dtype=torch.float64):
    """A frozen layer between trained ones, so that gradients pass through it."""

    def forward(m, x):
        x = m.first(x)
        return m.head(m.norm(m.body(x) + m.up(m.down(x))).tanh())

    def make():
        parts = {"first": nn.Linear(5, 64), "norm": nn.BatchNorm1d(64), "head": nn.Linear(64, 3)}
        low_rank = {"down": nn.Linear(64, 2), "up": nn.Linear(2, 64)}
        return Lambda(forward, body=nn.Linear(64, 64), **parts, **low_rank)

    model = seeded(make)
    model.body.requires_grad_(False).to(dtype)
    return model


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("as_instance", [False, True])
def test_workers_read_the_one_copy_that_was_sent(dtype, as_instance):
    model = adapted(dtype) if as_instance else partial(adapted, dtype)
    setup = prepare(experiment(), Objects(model, clients([9])))
    payload = pack(setup.problem)
    size = 64 * 64 * dtype.itemsize
    (sent,) = (raw for raw in payload[1] if memoryview(raw).nbytes == size)
    for _ in range(2):
        held = Worker(unpack(payload), setup.plan, "cpu").network.frozen()["body.weight"]
        assert held.dtype == dtype
        assert held.data_ptr() == torch.frombuffer(sent, dtype=dtype).data_ptr()


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_frozen_weights_act_as_the_runs_type(dtype, engine):
    data, words = clients([20, 9, 5]), f"execution.engine={engine}"
    result = run(SETTINGS, words, model=partial(adapted, dtype), train=data)
    loss = plain.usual(functional.cross_entropy)
    plain.assert_matches(result, lambda: adapted(dtype).double(), data, loss)


def test_a_model_that_writes_to_frozen_weights_is_refused():
    def forward(m, x):
        m.teacher.weight.data.lerp_(m.net.weight.data, 0.1)
        return m.net(x)

    model = Lambda(forward, net=nn.Linear(5, 3), teacher=nn.Linear(5, 3).requires_grad_(False))
    with pytest.raises(InputError, match="overwrites frozen weights"):
        run(model=model, train=clients([9]))


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_bfloat16_is_torchs_autocast_around_float32_weights(engine):
    def make():
        model = adapted().float()
        model.body.bfloat16()
        return model

    def batch_loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return functional.cross_entropy(model(batch[0].float()), batch[1])

    data, words = clients([20, 9, 5]), f"dtype=float32 execution.engine={engine} rounds=1"
    narrow = run(SETTINGS, words, "execution.precision=bfloat16", model=make, train=data)
    tolerance = 1e-6 if engine == "loop" else 3e-3  # 16 bits round to 1 part in 256
    plain.assert_matches(narrow, make, data, batch_loss, tolerance=tolerance)
    full = run(SETTINGS, words, model=make, train=data)
    assert (narrow.model.head.weight - full.model.head.weight).abs().max() > 1e-5


def test_a_run_keeps_its_precision(tmp_path):
    run("dtype=float32 rounds=1 execution.precision=bfloat16", out=tmp_path)
    with pytest.raises(InputError, match=r"execution\.precision"):
        resume(tmp_path, {"rounds": 2, "execution.precision": "full"}, allow_changes=True)
    with pytest.raises(InputError, match="needs dtype float32"):
        run("execution.precision=bfloat16")


def test_a_file_of_trainable_weights_restores_the_model_and_starts_a_run(tmp_path):
    objects = {"model": adapted, "train": clients([20, 9])}
    words = "algorithm.name=fedavg local.batch_size=full model.save=trainable"
    first = run(words, "rounds=1 checkpoint.snapshot_every=1", out=tmp_path, **objects)
    restored = adapted()
    missing = restored.load_state_dict(weights(tmp_path), strict=False).missing_keys
    assert missing == ["body.weight", "body.bias"] and same_bits(restored, first.model)
    (snapshot,) = (tmp_path / "snapshots").iterdir()
    assert load_file(snapshot).keys() == weights(tmp_path).keys()

    onward = run(words, f"rounds=2 model.weights={tmp_path}/model.safetensors", **objects)
    torch.testing.assert_close(flat(onward.model), flat(run(words, **objects).model))


def test_trainable_weights_load_only_beside_the_frozen_ones_that_they_were_trained_with(tmp_path):
    def with_a_frozen_head():
        model = adapted()
        model.head.requires_grad_(False)
        return model

    words, data = f"rounds=1 model.weights={tmp_path}/model.safetensors", clients([9])
    first = run("rounds=1 model.save=trainable", out=tmp_path, model=adapted, train=data)
    assert same_bits(run(words, model=with_a_frozen_head, train=data).model.head, first.model.head)
    with pytest.raises(InputError, match="trained beside other frozen weights"):
        run(words, model=partial(adapted, torch.float16), train=data)


def test_the_users_own_model_is_left_as_it_was():
    model = adapted(torch.bfloat16)
    before = copy.deepcopy(model)
    result = run(model=model, train=clients([9]))
    result.model.body.weight.zero_()
    assert same_bits(model, before)
