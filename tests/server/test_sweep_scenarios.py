"""A sweep's scenarios, and what its result holds."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from auxfed import InputError, load, load_sweep
from auxfed.sweeps import sweep as sweeping
from auxfed.sweeps.spec import read_sweep
from studies import TINY, done_by, swept
from support import ROOT, records, run, same_bits

SCENARIOS = {"plain": {}, "slow": {"outer.alpha": 1e-4}}
ARMS = {"A": {"local.lr": [0.5, 5000]}, "B": {}}


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr(sweeping, "write_report", lambda *_: None)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The best step size of A is 5,000 only where the server takes a ten-thousandth of it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweeping, "write_report", lambda *_: None)
        out, words = tmp_path_factory.mktemp("study"), "rounds=2 evaluation.select=loss"
        return swept(out, words, arms=ARMS, scenarios=SCENARIOS, seeds=[0, 1], tuning_seeds=1)


def test_each_scenario_has_its_own_best(study):
    assert study.best == {
        ("A", "plain"): {"local.lr": 0.5},
        ("A", "slow"): {"local.lr": 5000},
        ("B", "plain"): {},
        ("B", "slow"): {},
    }
    alone = run(TINY, "rounds=2 evaluation.select=loss seed=1 local.lr=5000 outer.alpha=1e-4")
    assert same_bits(study.load("A", seed=1, scenario="slow").model, alone.model)


def test_a_folder_alone_gives_the_same_tables(study, tmp_path):
    stored = load_sweep(shutil.copytree(study.out, tmp_path / "moved"))
    assert stored.best == study.best
    pd.testing.assert_frame_equal(stored.table("test_loss"), study.table("test_loss"))
    pd.testing.assert_frame_equal(stored.curves(), study.curves())
    frame = stored.frame()
    assert len(frame) == 6 + 4 and frame["best"].sum() == 8
    loser = frame.query("not best and scenario == 'slow'").iloc[0]
    assert stored.load_run(loser["folder"]).experiment.local.lr == loser["local.lr"] == 0.5
    assert stored.load_run(loser["folder"].name).history == records(loser["folder"])


def test_the_table_and_the_curves_are_the_records(study):
    histories = [study.load("A", seed, "slow").history for seed in (0, 1)]
    finals = [min(h, key=lambda record: record["validation_loss"])["test_loss"] for h in histories]
    cell = study.table("test_loss").loc["A", "slow"]
    assert (cell["mean"], cell["sd"]) == pytest.approx((np.mean(finals), np.std(finals, ddof=1)))
    assert (cell["seeds"], cell["settings"]) == (2, "local.lr=5000")
    assert cell["picked on"] == "validation_loss"
    curve = study.curves().query("arm == 'A' and scenario == 'slow' and best and seed == 1")
    assert curve["round"].tolist() == [1, 2]
    assert curve["test_loss"].tolist() == [record["test_loss"] for record in histories[1]]
    sent = [record["bytes_up"] + record["bytes_down"] for record in histories[1]]
    assert curve["bytes"].tolist() == np.cumsum(sent).tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "arm: name one of 'A', 'B'"),
        ({"arm": "A"}, "scenario: name one of 'plain', 'slow'"),
        ({"arm": "A", "scenario": "slo"}, "Did you mean 'slow'"),
        ({"arm": "B", "scenario": "slow", "seed": 2}, "no seed 2. It has 0, 1"),
    ],
)
def test_a_run_that_isnt_named_or_isnt_there_is_refused(study, arguments, message):
    with pytest.raises(InputError, match=message):
        study.load(**arguments)


def test_a_folder_that_is_no_sweep_is_refused(study):
    with pytest.raises(InputError, match=r"not a sweep.*use `load`"):
        load_sweep(study.frame()["folder"][0])


def test_a_grid_over_the_problem_makes_scenarios_and_keeps_its_folders_names(tmp_path):
    result = swept(tmp_path, grid={"partition.kind": ["iid", "shards"], "local.lr": [1e-9, 0.5]})
    kinds = "partition.kind=iid", "partition.kind=shards"
    assert result.best == {("fedavg", kind): {"local.lr": 0.5} for kind in kinds}
    assert result.frame()["partition.kind"].tolist() == ["iid", "iid", "shards", "shards"]
    assert (tmp_path / "fedavg,partition.kind=shards,local.lr=0.5,seed=0").is_dir()


@pytest.mark.parametrize(
    ("words", "scenarios"),
    [
        ("data.subset=100,200", 2),
        ("data.source=digits,synthetic", 2),
        ("data.phases=[],[{round: 2, classes: [0, 1]}]", 2),
        ("partition.shift.rotate=0,[0,90]", 2),
        ("partition={kind: iid},{kind: shards}", 2),
        ("system.dropout=0,0.5", 2),
        ("data.augment=[],[RandomHorizontalFlip]", 1),
        ("data={normalize: true},{normalize: false}", 1),
        ("cohort.weighting=uniform,examples", 1),
    ],
)
def test_only_choices_of_method_are_tuned(words, scenarios):
    spec = read_sweep(ROOT / "server/auxfed/templates/defaults.yaml", [words])
    assert len({candidate.label.scenario for candidate in spec.candidates}) == scenarios


SHIFTED = """
sweep:
  scenarios:
    turned: {partition.shift.rotate: [0, 90]}
    own: {partition.shift: {function: "lighting:darken"}}
    later: {data.phases: [{round: 1, classes: [0, 1]}], data.subset: 200}
"""


@pytest.mark.slow
def test_a_scenario_holds_lists_and_code_and_an_edit_redoes_only_its_runs(cli):
    Path("study").mkdir()
    Path("study/e.yaml").write_text(SHIFTED)
    Path("study/lighting.py").write_text("def darken(x, y, client):\n    return x / 2, y\n")
    words = "sweep", "study/e.yaml", *TINY.split(), "execution.backend=inline", "--out", "s"
    status, output = cli(*words)
    assert status == 0 and "3 runs to do" in output, output
    assert load_sweep("s").load(scenario="turned").experiment.partition.shift.rotate == [0, 90]
    Path("study/lighting.py").write_text("def darken(x, y, client):\n    return x / 30, y\n")
    assert "(lighting:darken) has changed" in cli(*words)[1]
    assert "1 runs to do; 2 are done" in cli(*words, "--allow-changes")[1]


def test_a_scenarios_paths_start_from_its_file(tmp_path):
    text = "sweep: {scenarios: {a: {data: {source: csv, path: d.csv}}}}"
    (tmp_path / "e.yaml").write_text(text)
    (candidate,) = read_sweep(tmp_path / "e.yaml", []).candidates
    assert candidate.experiment.data.path == tmp_path / "d.csv"


def test_a_first_scenario_takes_the_runs_that_the_sweep_had_without_any(tmp_path):
    swept(tmp_path)
    result, done = done_by(tmp_path, scenarios=SCENARIOS)
    assert done == ["fedavg,scenario=slow,seed=0"]
    assert result.load(scenario="plain").out == tmp_path / "fedavg,seed=0"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scenarios": {"a": {"seed": 1}}}, "sweep.scenarios.a: all scenarios share their seeds"),
        ({"scenarios": {" ": {}}}, "needs a name"),
        ({"scenarios": ["a"]}, "sweep.scenarios: expected"),
        ({"scenarios": {"a": {"local.lr": [1, 2]}}}, "local.lr(.|\n)*in the scenario a"),
        ({"scenarios": {"a": {"local.lr": 1}}, "grid": {"local.lr": 2}}, "a: it sets local.lr"),
        (
            {"scenarios": {"a": {"data.subset": 9}}, "arms": {"b": {"data": {"normalize": True}}}},
            "it sets data.subset, which the grid of arm b",
        ),
        ({"scenarios": {"a": {"data.source": "mnist"}}, "train": []}, "takes its place"),
    ],
)
def test_a_scenario_that_makes_no_sense_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        swept(tmp_path / "s", **options)
    assert not (tmp_path / "s").exists()


def test_a_refusal_names_its_arm_and_its_scenario(tmp_path):
    scenarios = {"plain": {}, "drift": {"data.phases": [{"round": 1, "classes": [0, 1]}]}}
    with pytest.raises(InputError, match="in the arm B, in the scenario drift"):
        swept(tmp_path, arms={"A": {}, "B": {"algorithm.name": "scaffold"}}, scenarios=scenarios)


def test_a_sweep_file_and_its_runs_show_their_partitions_and_a_pick_at_the_edge_is_named(cli):
    scenarios = "{two: {partition.clients: 2}, three: {partition.clients: 3}}"
    Path("s.yaml").write_text(f"sweep: {{scenarios: {scenarios}}}")
    status, output = cli("partition", "s.yaml")
    assert not status and re.findall(r"(\w+), with seed 0|(\d) clients hold", output) == [
        *(("two", ""), ("", "2"), ("three", ""), ("", "3"))
    ]
    words = [*TINY.split(), "execution.backend=inline", "local.lr=1e-6,1e-5,1", "--out", "s"]
    assert "at the edge of the grid in local.lr" in cli("sweep", *words)[1]
    assert "2 clients hold" in cli("partition", next(Path("s").glob("*seed=0")))[1]


def test_without_validation_nothing_is_picked(tmp_path):
    arms = {"A": {"local.lr": [1e-9, 0.5]}, "B": {}}
    result = swept(tmp_path, "data.validation_fraction=0", arms=arms, seeds=[0, 1])
    table = result.table()
    assert result.best == {} and [*table.index] == ["A, local.lr=1e-09", "A, local.lr=0.5", "B"]
    assert not table["lead"].any() and "No settings were picked for A" in table.attrs["note"]
    assert result.load("B", 1).experiment.seed == 1
    with pytest.raises(InputError, match="No best settings have been picked for A"):
        result.load("A")


def test_a_sweep_of_format_1_opens_unchanged():
    folder = ROOT / "tests/fixtures/release-0.1/sweep"
    before = {file: file.stat().st_mtime_ns for file in folder.rglob("*")}
    stored = load_sweep(folder)
    assert stored.best == {"AuxMOM": {"local.lr": 0.1}, "FedAvg": {}}
    assert stored.table()["mean"]["AuxMOM"] == pytest.approx(0.1811, abs=1e-4)
    assert len(stored.frame()) == 3 and len(stored.curves()) == 6
    assert same_bits(stored.load("FedAvg").weights(), load(folder / "FedAvg,seed=0").weights())
    assert before == {file: file.stat().st_mtime_ns for file in folder.rglob("*")}


@pytest.mark.slow
def test_a_sweep_of_format_1_gains_a_value_and_runs_only_that(cli, tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/release-0.1/sweep", tmp_path / "old")
    file = folder / "sweep.yaml"
    file.write_text(re.sub("fedavg}", "fedavg, outer.alpha: [1, 0.5]}", file.read_text()))
    status, output = cli("sweep", file, "--out", folder)
    assert status == 0 and "1 runs to do; 3 are done" in output, output
