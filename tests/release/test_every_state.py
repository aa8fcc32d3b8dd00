"""Runs and a sweep in the last form of format 1, which hold every kind of state between them.

expected.safetensors has what that release gave after three rounds and after six.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from auxfed import Experiment, load, resume
from auxfed.sweeps.spec import read_sweep
from support import ROOT, records, same_bits, weights

STORED = ROOT / "tests/fixtures/format-1-every-state"
EXPECTED = load_file(STORED / "expected.safetensors")
RUNS = sorted(path.parent.name for path in STORED.glob("*/run.json"))


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def assert_as_released(model, key):
    found = torch.cat([tensor.double().flatten() for tensor in model.state_dict().values()])
    torch.testing.assert_close(found, EXPECTED[key], rtol=0, atol=1e-10)


def assert_models(result, name):
    models = {"model": result.model, "client": result.client_model(2)}
    if result.best_round:
        models |= {"best": result.best_model, "best_client": result.client_model(2, best=True)}
    prefix = f"{name}/{len(result.history)}/"
    assert {prefix + kind for kind in models} == {key for key in EXPECTED if key.startswith(prefix)}
    for kind, model in models.items():
        assert_as_released(model, prefix + kind)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_and_goes_on_as_it_would_have(name, stored):
    folder, before = stored / name, records(stored / name)
    loaded = load(folder)
    assert loaded.history == before and same_bits(loaded.weights(), weights(folder))
    assert_models(loaded, name)
    assert resume(folder, {"rounds": 4}, progress=False).history[:3] == before
    assert json.loads((folder / "run.json").read_text())["format_version"] == 2
    resume(folder, {"rounds": 6}, progress=False)
    assert_models(load(folder), name)


def test_a_crash_in_the_middle_of_the_upgrade_loses_nothing(stored):
    resume(stored / "private-clients", {"rounds": 3}, progress=False)
    shutil.copy(STORED / "private-clients/run.json", stored / "private-clients")
    result = resume(stored / "private-clients", {"rounds": 6}, progress=False)
    assert_models(result, "private-clients")


def test_a_stored_experiment_is_still_a_file_to_run_or_to_sweep():
    file = STORED / "ditto/experiment.yaml"
    assert read_sweep(file, []).candidates[0].experiment == Experiment.from_file(file)


def test_a_run_with_an_algorithm_of_the_users_goes_on_from_its_own_file(stored, cli):
    words = "run", stored / "own.yaml", "rounds=6", "--out", stored / "own", "--resume"
    assert cli(*words)[0] == 0
    assert_models(load(stored / "own"), "own")


@pytest.mark.slow
def test_a_sweep_gains_a_seed_that_is_pooled_with_its_own(stored, cli):
    status, output = cli("sweep", stored / "sweep.yaml", "seed=0,1", "--out", stored / "sweep")
    assert status == 0 and "3 runs to do; 3 are done" in output, output
    rows = (stored / "sweep/summary.csv").read_text().splitlines()[1:]
    assert len(rows) == 3 and all(",2,finished," in row for row in rows)
    assert_as_released(load(stored / "sweep/plain,seed=1").model, "sweep/plain,seed=1")
