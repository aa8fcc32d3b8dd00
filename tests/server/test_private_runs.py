"""Under privacy, training examples reach a run only through its noised messages."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from auxfed import load, resume
from auxfed_client.aggregators.privacy import Private
from auxfed_client.privacy.gradients import PrivateGradients
from auxfed_client.randomness import PrivacySeeds, Purpose, derive
from paths import thinned
from support import clients, flat, run, same_bits, seeded

ON = "privacy.clip=0.1 privacy.probe_clip=0.3 privacy.noise_multiplier=2 local.steps=2"
LEVELS = ["privacy.level=client cohort.size=3", "privacy.level=example local.batch_size=4"]


def regression(changed=None):
    """Six clients. `changed` takes the place of one example's values."""
    data = [TensorDataset(each.tensors[0], each.tensors[0][:, :1] * 2) for each in clients([8] * 6)]
    for tensor in data[0].tensors if changed is not None else ():
        tensor[0] = changed
    return data


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("changed", thinned([1e25, 1e38], every=2))
def test_with_the_noised_messages_fixed_no_example_changes_the_run(level, changed, monkeypatch):
    def taped(function):
        def call(*arguments):
            found = function(*arguments)
            if replaying:
                return tape.pop(0)
            tape.append(found.clone())
            return found

        return call

    owner, name = (Private, "decode") if "client" in level else (PrivateGradients, "__call__")
    monkeypatch.setattr(owner, name, taped(getattr(owner, name)))
    words = f"{ON} {level} loss=mse dtype=float32 rounds=4 model.name=linear execution.engine=loop"
    tape, replaying = [], False
    first = run(words, train=regression())
    replaying = True
    second = run(words, train=regression(changed))
    assert not tape and second.status == "finished" and same_bits(first.model, second.model)
    for key in ("clients", "epsilon"):
        assert first.frame()[key].tolist() == second.frame()[key].tolist()


@pytest.mark.parametrize("level", LEVELS)
def test_one_huge_value_moves_the_weights_no_further_than_the_clip_allows(level):
    words = f"{ON} {level} loss=mse dtype=float32 rounds=12 model.name=linear algorithm.name=fedavg"
    words += " privacy.noise_multiplier=0"
    plain, huge = (run(words, train=regression(changed)) for changed in (None, 1e25))
    assert len(huge.history) == 12
    assert (flat(plain.model) - flat(huge.model)).norm() < 12 * 2 * 0.1


def noise_of(*words, model, scale=1, out=None):
    """Every gradient is zero, so the weights move by the noise alone."""
    data = [TensorDataset(torch.zeros(8, 1000), torch.arange(8) % (4 + scale)) for _ in range(6)]
    result = run(ON, "algorithm.name=fedavg rounds=2", *words, model=model, train=data, out=out)
    return result, flat(result.model) - flat(model)


@pytest.mark.parametrize("level", LEVELS)
def test_another_start_data_or_setting_has_other_noise(level, tmp_path):
    model = seeded(lambda: nn.Linear(1000, 6, bias=False))
    first, noise = noise_of(level, model=model)
    warmer = copy.deepcopy(model)
    warmer.temperature = 2.0
    others = [
        noise_of(level, model=warmer),
        noise_of(level, model=first.model),
        noise_of(level, model=model, scale=2),
        noise_of(level, "local.lr=0.051", model=model),
        noise_of(level, "privacy.noise_multiplier=3", model=model),
    ]
    correlations = torch.stack([noise, *(each for _, each in others)]).corrcoef()
    np.testing.assert_allclose(correlations, np.eye(6), atol=0.06)
    if "client" in level:
        cohorts = [result.frame()["clients"].tolist() for result in (first, others[0][0])]
        assert cohorts[0] != cohorts[1]
    same = noise_of(level, "execution.engine=loop evaluation.every=2", model=model)[1]
    torch.testing.assert_close(same, noise)


def test_the_noise_is_the_same_whatever_the_memory():
    data = [Subset(each, range(8)) for each in clients([8] * 3)]
    kept, streamed = (run(ON, f"data.memory_gb={gb}", train=data) for gb in (1, 1e-9))
    assert same_bits(kept.model, streamed.model)


def test_a_run_from_private_weights_shows_their_epsilon_and_adds_to_it(tmp_path):
    def private(name, *words):
        return run(ON, "model.name=linear", *words, out=tmp_path / name, train=clients([8] * 6))

    spent = private("a").history[-1]["epsilon"]
    moved = shutil.copy(tmp_path / "a/model.safetensors", tmp_path / "moved.safetensors")
    second = private("b", f"model.weights={moved}")
    assert f"has spent ε = {spent:.4g} at δ = 1e-05" in second.warnings[0]
    second = resume(tmp_path / "b", ["rounds=4"], train=clients([8] * 6), progress=False)
    private("c", f"model.weights={tmp_path}/b/model.safetensors")
    (earlier,) = json.loads((tmp_path / "c/run.json").read_text())["earlier_privacy"]
    total = spent + second.history[-1]["epsilon"]
    assert earlier == {"level": "client", "epsilon": total, "delta": 2e-5}
    assert len(load(tmp_path / "b").warnings) == 1


def test_streams_whose_seeds_share_32_bits_differ():
    seen, keys = {}, None
    for round in range(1, 10**6):
        low = derive(0, Purpose.NOISE, round) % 2**32
        if low in seen:
            keys = seen[low], round
            break
        seen[low] = round
    draws = torch.empty(2, 1000)
    for key, row in zip(keys, draws, strict=True):
        row.normal_(0, 3, generator=PrivacySeeds.plain(0).noise_generator(key))
    assert abs(draws.corrcoef()[0, 1]) < 0.1
    np.testing.assert_allclose(draws.std(1), 3, rtol=0.1)


def test_a_stream_is_the_mersenne_twister_with_all_of_its_words_seeded():
    twister, words = np.random.MT19937(), np.random.SeedSequence(derive(0, Purpose.NOISE, 7))
    twister.state = twister.state | {"state": {"key": words.generate_state(624), "pos": 624}}
    stream = PrivacySeeds.plain(0).noise_generator(7)
    found = torch.empty(999, dtype=torch.int32).random_(2**16, generator=stream)
    assert found.tolist() == (twister.random_raw(999) % 2**16).tolist()


@pytest.mark.parametrize(
    "settings, tables",
    [
        (
            "privacy.level=example topology=file topology.path",
            ["source,target\n0,1\n1,2\n", "source,target\n0,1\n0,2\n"],
        ),
        ("system.trace", [f"client,upload_mbps\n0,1\n1,1\n2,{speed}\n" for speed in (1, 2)]),
    ],
)
def test_runs_that_differ_only_in_a_table_share_no_noise(settings, tables, tmp_path):
    def moves(name, table):
        (tmp_path / name).write_text(table)
        words = f"algorithm.name=fedavg privacy.noise_multiplier=1000 {settings}={tmp_path / name}"
        return flat(run(ON, words, model=model, train=data).model) - flat(model)

    model, data = seeded(lambda: nn.Linear(200, 3)), clients([4] * 3, (200,))
    first, second, moved = map(moves, ["a.csv", "a.csv", "b.csv"], [*tables, tables[0]])
    assert abs(torch.cosine_similarity(first, second, 0)) < 0.2
    assert first.equal(moved)
