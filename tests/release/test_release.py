"""What release 0.1 computed and stored. The fixtures are never made again."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from auxfed import load, resume
from paths import thinned
from release.programs import PROGRAMS
from support import ROOT, records, same_bits, weights

STORED = ROOT / "tests/fixtures/release-0.1"
RESULTS = load_file(STORED / "results.safetensors")


@pytest.mark.parametrize("name", thinned(PROGRAMS, every=4))
def test_a_program_gives_the_releases_numbers(name):
    prefix = f"{name}/"
    expected = {k.removeprefix(prefix): v for k, v in RESULTS.items() if k.startswith(prefix)}
    found = PROGRAMS[name]()
    assert expected
    torch.testing.assert_close({k: found[k] for k in expected}, expected, rtol=1e-9, atol=1e-9)


def test_a_run_that_the_release_batched_goes_on(tmp_path):
    folder = shutil.copytree(STORED / "batched", tmp_path / "old")
    before = records(folder)
    result = resume(folder, ["rounds=6"], progress=False)
    assert result.history[:3] == before
    assert result.experiment.execution.engine == "loop"
    expected = load_file(folder / "after-round-6.safetensors")
    torch.testing.assert_close(result.model.state_dict(), expected, rtol=0, atol=1e-10)


@pytest.mark.slow
def test_a_run_that_the_release_took_through_the_loop_resumes_and_reports(tmp_path, cli):
    folder = shutil.copytree(STORED.parent / "format-1", tmp_path / "old")
    before, accuracies = (
        records(folder),
        json.loads((folder / "clients.json").read_text())["accuracy"],
    )
    assert cli("report", folder)[0] == 0
    assert load(folder).clients()["test_accuracy"].tolist() == accuracies
    assert (
        resume(folder, ["rounds=3"], progress=False).clients()["test_accuracy"].tolist()
        == accuracies
    )
    result = resume(folder, ["rounds=6"], progress=False)
    assert result.history[:3] == before
    expected = load_file(folder / "after-round-6.safetensors")
    torch.testing.assert_close(result.model.state_dict(), expected, rtol=0, atol=1e-10)


def test_a_stored_sweep_is_reported_and_goes_on(tmp_path, cli):
    folder = shutil.copytree(STORED / "sweep", tmp_path / "old")
    lost, unfinished = folder / "FedAvg,seed=0", folder / "AuxMOM,local.lr=0.1,seed=0"
    shutil.rmtree(lost)
    metadata = unfinished / "run.json"
    metadata.write_text(metadata.read_text().replace('"finished"', '"stopped"'))
    status, output = cli("sweep", folder / "sweep.yaml", "--out", folder)
    assert status == 0 and "2 runs to do; 1 are done already" in output
    assert "AuxMOM: local.lr=0.1  test accuracy 18.11%" in output
    assert same_bits(weights(unfinished), weights(STORED / "sweep" / unfinished.name))
    expected = weights(STORED / "sweep" / lost.name)
    torch.testing.assert_close(weights(lost), expected, rtol=0, atol=1e-10)
    assert (folder / "report.html").exists()


@pytest.mark.parametrize("name", ["misread-table", "misread-labels", "misread-faces"])
def test_a_run_goes_on_with_the_data_as_the_release_read_it(tmp_path, cli, name):
    folder = shutil.copytree(STORED / name, tmp_path / "old")
    assert cli("run", folder / "source.yaml", "rounds=4", "--out", folder, "--resume")[0] == 0
    expected = load_file(folder / "after-round-4.safetensors")
    torch.testing.assert_close(weights(folder), expected, rtol=0, atol=1e-10)
    assert same_bits(load(folder).model, weights(folder))
    status, output = cli("run", folder / "source.yaml", "--out", "new")
    assert status == 2 and re.search("missing value|decimal|binary_cross_entropy|images", output)
