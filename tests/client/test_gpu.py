"""What only a real GPU can show. The tests that take `any_gpu` run on it too."""

from dataclasses import replace

import pytest
import torch

from auxfed import resume
from auxfed.studies.check.jobs import MODELS
from auxfed_client.engines.flat import FlatEngine
from support import clients, run, same_bits

pytestmark = pytest.mark.gpu

CUDA = "execution.device=cuda dtype=float32"
PICTURES = clients([9, 4, 7, 5], (1, 28, 28))
MODEL_NAMES = ["mlp", "cnn", "resnet", "group_norm", "lstm", "transformer"]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_it_repeats_bit_for_bit_through_a_resume(name, tmp_path):
    objects = {"model": MODELS[name], "train": PICTURES}
    run(CUDA, "local.lr=0.01", out=tmp_path, **objects)
    resumed = resume(tmp_path, ["rounds=5"], progress=False, **objects)
    assert same_bits(resumed.model, run(CUDA, "local.lr=0.01 rounds=5", **objects).model)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_the_steps_never_wait_for_the_device(name, monkeypatch):
    def watched(steps):
        for step in steps:
            yield step  # the first may record a graph
            torch.cuda.set_sync_debug_mode("error")
            taken.append(step)
        torch.cuda.set_sync_debug_mode("default")

    train, taken = FlatEngine.train, []
    monkeypatch.setattr(
        FlatEngine, "train", lambda e, t: train(e, replace(t, steps=watched(t.steps)))
    )
    try:
        run(CUDA, "local.lr=0.01 local.batch_size=4", model=MODELS[name], train=PICTURES)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert taken


@pytest.mark.ray
@pytest.mark.parametrize("share", [1, 0.5], ids=["nccl", "gloo"])
def test_two_workers_keep_their_states_and_add_up_to_one_workers_bits(share, monkeypatch):
    from auxfed.backends.residence import Residence  # the other tests need no Ray

    if torch.cuda.device_count() < 2 * share:
        pytest.skip("needs two GPUs")
    reduce, reduced = Residence.reduce, []
    monkeypatch.setattr(Residence, "reduce", lambda *a: reduced.append(a) or reduce(*a))
    words = CUDA, "local.optimizer=adamw local.state=keep local.lr=0.001 execution.chunk_size=1"
    objects = {"model": MODELS["wide_cnn"], "train": PICTURES[:2]}
    ray = f"execution.backend=ray execution.workers=2 execution.gpus_per_worker={share}"
    assert same_bits(run(*words, ray, **objects).model, run(*words, **objects).model) and reduced
