"""Both engines and the kernels against plain PyTorch, on random models, losses and settings.

FUZZ_SECONDS=3600 pytest -s tests/client/test_random_models.py -k long   # goes on past CI's seeds
"""

import collections
import itertools
import os
import random
import time
from functools import partial

import pytest
import torch
from torch.nn import functional

import plain
import random_models
from auxfed import DivergedError
from auxfed_client.capture import layer_rules
from auxfed_client.model import info as info
from auxfed_client.preflight import passes
from paths import slow
from support import clients, run

IN_CI = 40
IN_MAKE_TEST = (0, 1, 2, 3, 5, 6, 7)


def is_compiled(seed):
    return seed >= IN_CI or seed % 4 == 0  # compiling takes a second


def check(seed, monkeypatch):
    """Returns the engine that `auto` chose, and the kernels of the last run."""
    rng = random.Random(f"settings {seed}")
    make, loss = partial(random_models.model, seed), rng.choice(random_models.LOSSES)
    sizes = [rng.choice([rng.randint(2, 6), rng.randint(2, 20)]) for _ in range(rng.randint(1, 5))]
    data = clients(sizes, (random_models.STEPS, random_models.WIDTH), seed=seed)
    words = (
        f"seed={seed} rounds=2 evaluation.every=9 execution.chunk_size={rng.choice([1, 3, 5, 5])}",
        f"local.batch_size={rng.choice([2, 4, 6, 8, 'full'])} local.lr=0.02",
        rng.choice(["local.steps=2", "local.epochs=1"]),
        rng.choice(["algorithm.name=fedavg", "algorithm.a=1 algorithm.probe_batch_size=7"]),
        rng.choice(["", "", "local.weight_decay=0.1", "local.momentum=0.5"]),
    )
    if rng.random() < 0.2:
        words = *words[:-1], "local.optimizer=adam local.eps=1e-3 algorithm.form=per_client"
    # The preflight's comparison would hide a wrong graph, by sending the model to the loop engine.
    monkeypatch.setattr(passes, "_disagreement", lambda *_: None)
    if rng.random() < 0.3:  # as on a GPU
        monkeypatch.setattr(layer_rules, "WITHOUT_GROUPING", ())
    if rng.random() < 0.3:  # so that small tensors stay apart, as large ones do
        monkeypatch.setattr(layer_rules, "SMALL", 0)
    if huge := rng.random() < 0.15 and not draws(make(), loss, data[0]):
        monkeypatch.setattr(info.ModelInfo, "largest_batch", lambda _: 4)

    chosen = []
    engines = ["engine=auto", "engine=loop", f"kernels={rng.choice([256, 512])}-bit"]
    for engine in engines[: 3 if is_compiled(seed) else 2]:
        if engine.startswith("kernels") and chosen[0].engine == "loop":
            break
        result = run(*words, f"execution.{engine}", model=make, train=data, loss=loss)
        if not chosen:
            batch_loss = plain.usual(loss or functional.cross_entropy)
            expected = plain.train(result.experiment, make, data, batch_loss).state_dict()
        torch.testing.assert_close(result.model.state_dict(), expected, rtol=1e-9, atol=1e-9)
        chosen.append(result.experiment.execution)
    if chosen[0].engine == "loop" and random_models.is_capturable(seed, loss) and not huge:
        run(*words, "execution.engine=batched", model=make, train=data, loss=loss)  # it says why
    return chosen[0].engine, chosen[-1].kernels


def draws(model, loss, dataset):
    """A huge batch's pieces get dropout masks of the same law as the whole, but not the same."""
    before = torch.get_rng_state()
    plain.usual(loss or functional.cross_entropy)(model, dataset.tensors)
    return not before.equal(torch.get_rng_state())


@pytest.mark.parametrize(
    "seed", [seed if seed in IN_MAKE_TEST else slow(seed) for seed in range(IN_CI)]
)
def test_both_engines_give_plain_pytorchs_weights(seed, monkeypatch):
    check(seed, monkeypatch)


@pytest.mark.skipif("FUZZ_SECONDS" not in os.environ, reason="set FUZZ_SECONDS")
def test_for_a_long_time(monkeypatch):
    deadline = time.monotonic() + float(os.environ["FUZZ_SECONDS"])
    outcomes, failures = collections.Counter(), {}
    for seed in itertools.count(int(os.environ.get("FUZZ_FROM", IN_CI))):
        if time.monotonic() > deadline:
            break
        with monkeypatch.context() as patch:
            try:
                outcomes[check(seed, patch)] += 1
            except DivergedError:
                outcomes["diverged"] += 1
            except Exception as error:
                failures[seed] = error
                print(f"seed {seed}: {str(error)[-700:]}", flush=True)
    print(dict(outcomes))
    assert not failures
