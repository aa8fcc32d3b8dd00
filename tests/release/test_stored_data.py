"""A stored run keeps the examples that it began with, whatever today's readers make of its data.

The release b5bc530 wrote the fixtures, and `after-round-4.safetensors` when it resumed each.
"""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from auxfed import InputError, resume
from auxfed.preparation.data import Objects
from auxfed.preparation.setup import prepare
from auxfed.storage import data_files
from auxfed.storage.folder import RunFolder
from auxfed_client.data import holdout, partition, row_ids
from auxfed_client.data.table import Table
from support import ROOT, run, same_bits, weights

STORED = ROOT / "tests/fixtures/release-0.1-data"


@pytest.mark.parametrize("name", ["test-file-as-client", "private-table", "row-number", "images"])
def test_a_run_of_format_1_goes_on_with_the_data_as_its_release_read_it(tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / "old")
    for rounds in (3, 4):  # the second time, it has stored its indices
        resume(folder, [f"rounds={rounds}"], progress=False)
    expected = load_file(folder / "after-round-4.safetensors")
    torch.testing.assert_close(weights(folder), expected, rtol=0, atol=1e-10)
    assert "rules" not in (folder / "experiment.yaml").read_text()


def test_a_new_run_may_inherit_the_old_readers_and_keeps_them(tmp_path):
    old = RunFolder(shutil.copytree(STORED / "row-number", tmp_path / "old"))
    experiment = old.experiment().override({"partition.seed": 1})
    setup = prepare(experiment, Objects(), None, data_files.read(old).inherited())
    assert setup.problem.data.encoding.features == ["patientid", "index", "x", "z"]
    assert prepare(experiment, Objects()).problem.data.encoding.features == [
        "index",
        "x",
        "z",
        "site",
    ]
    (new := tmp_path / "new").mkdir()
    RunFolder(new).write_metadata({})
    data_files.write(RunFolder(new), setup.stored)
    assert data_files.read(RunFolder(new)).readers == setup.stored.readers


def test_a_new_run_inherits_no_exemption_from_privacy(tmp_path):
    old = RunFolder(shutil.copytree(STORED / "private-table", tmp_path / "old"))
    with pytest.raises(InputError, match="under privacy"):
        prepare(old.experiment(), Objects(), None, data_files.read(old).inherited())


@pytest.fixture
def settings(tmp_path):
    rng = np.random.default_rng(0)
    columns = {"id": range(40), "x": rng.normal(size=40), "kind": rng.choice([*"pqr"], 40)}
    frame = pd.DataFrame(columns | {"site": rng.choice([*"abc"], 40), "label": np.arange(40) % 2})
    frame.loc[3, "x"] = None
    frame.to_csv(tmp_path / "t.csv", index=False)
    return (
        f"data.source=csv data.path={tmp_path / 't.csv'} data.client=site data.args.missing=fill "
        "data.args.categorical=kind data.test_fraction=0.2 data.validation_fraction=0.1 "
        "model.name=linear algorithm.name=fedavg cohort.size=2 execution.engine=loop rounds=2"
    )


@pytest.mark.parametrize(
    "division", ["", "partition.kind=dirichlet partition.clients=3 partition.test_fraction=0.2"]
)
def test_later_changes_to_the_readers_dont_reach_a_stored_run(
    tmp_path, monkeypatch, settings, division
):
    straight = run(settings, division)
    run(settings, division, "rounds=1", out=tmp_path / "run")

    def backwards(table, *args, ids=Table.ids, **kwargs):
        places, names = ids(table, *args, **kwargs)
        return len(names) - 1 - places, names[::-1]

    monkeypatch.setattr(Table, "ids", backwards)
    monkeypatch.setattr(row_ids, "is_id", lambda *_: False)
    for module in (holdout, partition):
        monkeypatch.setattr(module, "generator", lambda *_: np.random.default_rng(99))
    resumed = resume(tmp_path / "run", ["rounds=2"], progress=False)
    assert same_bits(resumed.model, straight.model)
    assert resumed.clients()["name"].equals(straight.clients()["name"])
    assert not same_bits(run(settings, division).model, straight.model)


def test_damaged_files_are_made_again_and_other_data_is_refused(tmp_path, caplog, settings):
    folder = tmp_path / "run"
    run(settings, "rounds=1", out=folder)
    whole = {f: f.read_bytes() for f in (folder / "partition.safetensors", folder / "inputs.json")}
    for file, content in whole.items():
        file.write_bytes(content[:-2] + bytes([content[-2] ^ 1, content[-1]]))
    assert same_bits(resume(folder, ["rounds=2"], progress=False).model, run(settings).model)
    assert caplog.text.count("is damaged") == 2
    assert {file: file.read_bytes() for file in whole} == whole
    assert json.loads(whole[folder / "inputs.json"])["features"][:2] == ["x", "kind=p"]
    frame = pd.read_csv(tmp_path / "t.csv", dtype=str)
    for changed in (frame[:30], frame.assign(site=frame["site"][::-1].to_numpy())):
        changed.to_csv(tmp_path / "t.csv", index=False)
        with pytest.raises(InputError, match="The data has changed"):
            resume(folder, ["rounds=3"], progress=False)
