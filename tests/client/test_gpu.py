"""The GPU path against the CPU's. These are skipped without a CUDA device."""

from dataclasses import replace

import pytest
import torch

import zoo
from auxfed import resume
from auxfed_client.engines.batched import BatchedEngine
from support import clients, run, same_bits, seeded

pytestmark = pytest.mark.gpu

CUDA = "execution.device=cuda"
UNEVEN = "local.epochs=2 local.batch_size=3 algorithm.probe_batch_size=4"
CNN = {"model": seeded(zoo.tutorial_cnn), "train": clients([9, 4, 7, 2], (2, 8, 8))}


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.form=per_client",
        "algorithm.form=shared algorithm.name=auxmvr",
        "algorithm.name=scaffold local.optimizer=adam local.eps=1e-3",
        "algorithm.name=moon",
        "algorithm.name=fedsam model.personal=*.bias",
        "algorithm.name=fedrep model.personal=*.bias",
        "algorithm.name=ditto partition.test_fraction=0.3 evaluation.fine_tune_steps=2"
        " evaluation.metrics=[auroc,f1,perplexity]",
        "helper.kind=unlabeled helper.labels=predicted evaluation.metrics=[grad_norm,drift]",
        "privacy.clip=0.1 privacy.probe_clip=1 privacy.noise_multiplier=1 compression.update=sign",
        "privacy.level=example privacy.clip=1 privacy.probe_clip=1 privacy.noise_multiplier=0",
        "compression.probe.kind=eden compression.probe.bits=4 aggregation.rule=median"
        " attack.kind=alie attack.clients=[1] attack.scale=1",
    ],
)
def test_it_agrees_with_the_cpu(engine, settings):
    words = UNEVEN, settings, f"execution.engine={engine}"
    on_gpu, on_cpu = run(*words, CUDA, **CNN).model, run(*words, **CNN).model
    torch.testing.assert_close(on_gpu.state_dict(), on_cpu.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("objects", [CNN, {"model": zoo.dropout, "train": clients([9, 4])}])
def test_it_repeats_bit_for_bit_through_a_resume(objects, tmp_path):
    words = UNEVEN, CUDA, "dtype=float32"
    run(*words, out=tmp_path, **objects)
    resumed = resume(tmp_path, ["rounds=5"], progress=False, **objects)
    assert same_bits(resumed.model, run(*words, "rounds=5", **objects).model)


def test_the_steps_never_wait_for_the_device(monkeypatch):
    def watched(engine, task):
        def batches(original=task.steps):
            for batch in original:  # the plan has gone to the device before the first
                torch.cuda.set_sync_debug_mode("error")
                steps.append(batch)
                yield batch
            torch.cuda.set_sync_debug_mode("default")

        return train(engine, replace(task, steps=batches()))

    train, steps = BatchedEngine.train, []
    monkeypatch.setattr(BatchedEngine, "train", watched)
    try:
        run(UNEVEN, CUDA, **CNN)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert steps and all(batch.batch(0).inputs.is_cuda for batch in steps)
