import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from auxfed.backends import pace
from auxfed.preparation import data
from auxfed.reports.grouping import grouped
from auxfed.reports.runs import Run
from auxfed.storage.journal import FolderJournal
from auxfed.sweeps import sweep, workers
from auxfed_client.engines.fused import FusedPass
from support import records, same_bits, untimed, weights

QUICK = ["execution.backend=inline", "monitor.report=false", "rounds=3", "local.steps=2"]
SMALL = [*QUICK, "model.name=linear", "partition.clients=2", "rounds=1"]
SWEEP = """
model: {name: linear}
partition: {clients: 2}
data: {validation_fraction: 0.2}
sweep:
  seeds: [3, 4]
  tuning_seeds: 1
  grid: {outer: [{optimizer: lookahead}, {optimizer: nesterov}]}
  arms:
    ../Plain: {algorithm.name: fedavg, local.lr: [1e-4, 0.1, 1e9]}
    Prox: {algorithm.name: fedprox, algorithm.mu: 0.5}
"""


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr(sweep, "write_report", lambda *_: None)


@pytest.mark.slow
def test_each_combination_is_the_run_that_it_names(cli, monkeypatch):
    reads, read = [], data.read
    monkeypatch.setattr(data, "read", lambda *given: reads.append(1) or read(*given))
    grid = "algorithm.name=fedavg,auxmom", "model.args.hidden=[4,4],[8]", "seed=0,1"
    status, output = cli("sweep", *QUICK, *grid, "--out", "s")
    assert status == 0 and "set data.validation_fraction" in output
    assert len(list(Path("s").glob("*/run.json"))) == 8 and len(reads) == 1
    assert cli("run", *QUICK, "model.args.hidden=[8]", "seed=1", "--out", "one")[0] == 0
    (folder,) = Path("s").glob("auxmom,model.args.hidden=_8_*,seed=1")
    assert same_bits(weights(folder), weights("one"))


@pytest.mark.slow
def test_arms_have_their_own_grids_and_are_chosen_on_validation(cli, monkeypatch):
    Path("sweep.yaml").write_text(SWEEP)
    final = sweep.Run.final  # below, the test set is made to mislead anyone who consults it
    monkeypatch.setattr(sweep.Run, "final", lambda r, m: final(r, m) * (-1 if "test" in m else 1))
    status, output = cli("sweep", "sweep.yaml", *QUICK, "--out", "s")
    assert status == 0 and output.count("diverged") == 2
    manifest = json.loads(Path("s/sweep.json").read_text())
    assert len(manifest["runs"]) == 6 + 2 + 2
    chosen = manifest["best"]["../Plain"]
    assert all("nesterov" in name and "local.lr=0.1" in name for name in chosen)
    assert [len(records(Path("s", name))) for name in chosen] == [3, 3]
    assert cli("run", "sweep.yaml")[0] == 2


@pytest.mark.slow
def test_an_interrupted_sweep_goes_on_and_a_changed_one_is_refused(cli, monkeypatch):
    def interrupt(journal):
        save(journal)
        if next(calls) == 4:
            raise KeyboardInterrupt

    save, calls = FolderJournal.save_if_due, itertools.count()
    words = "sweep", *SMALL, "rounds=3", "local.lr=0.1,0.2,0.3", "--out"
    with monkeypatch.context() as patch:
        patch.setattr(FolderJournal, "save_if_due", interrupt)
        assert cli(*words, "s")[0] == 130
    assert "2 runs to do; 1 are done" in cli(*words, "s")[1]
    assert cli(*words, "whole")[0] == 0
    folders = [*Path("whole").glob("*seed=0")]
    assert len(folders) == 3
    for folder in folders:
        assert same_bits(weights(folder), weights(Path("s", folder.name)))
    status, output = cli(*words, "s", "local.batch_size=8")
    assert status == 2 and "Arm auxmom: local.batch_size has changed" in output


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("local.lr=0.1,-1", "local.lr"),
        ("local.lr=0.1,0.10", "twice"),
        ("model.name=mlp,linaer", "linaer"),
        ("sweep.seedz=1", "sweep.seedz"),
        ("execution.workers=1,2", "one pool"),
        ("data.source=npz data.path=gone.npz", "gone.npz"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(cli, words, named):
    status, output = cli("sweep", *words.split(), "--out", "s")
    assert status == 2 and named in output and not Path("s").exists()


def test_a_fixed_partition_is_one_setting_and_engines_are_two(cli):
    words = "seed=0,1", "partition.seed=0", "execution.engine=loop,batched"
    assert cli("sweep", *SMALL, *words, "data.validation_fraction=0.1", "--out", "s")[0] == 0
    rows = list(csv.reader(Path("s/summary.csv").read_text().splitlines()))[1:]
    assert [(row[0].rpartition("=")[2], row[1]) for row in rows] == [
        ("loop", "2"),
        ("batched", "2"),
    ]


@pytest.mark.slow
def test_runs_on_other_data_or_code_are_not_mixed_in(cli):
    def save(first):
        np.savez("d.npz", x=np.arange(first, first + 40.0).reshape(20, 2), y=np.arange(20) % 2)

    save(0)
    Path("net.py").write_text("import torch\ndef make(): return torch.nn.Linear(2, 2)\n")
    Path("e.yaml").write_text("data: {source: npz, path: d.npz}\nmodel: {name: 'net:make'}\n")
    words = "sweep", "e.yaml", *QUICK, "--out", "s"
    assert cli(*words)[0] == 0
    save(1)
    assert "The data, or who holds it, has changed" in cli(*words, "seed=0,1")[1]
    assert "The data, or who" in cli(*words, "algorithm.name=fedavg", "model.name=linear")[1]
    save(0)
    Path("net.py").write_text(Path("net.py").read_text() + "# a comment changes nothing\n")
    assert cli(*words, "seed=0,1")[0] == 0
    Path("net.py").write_text(Path("net.py").read_text().replace("(2, 2)", "(2, 2, True)"))
    assert "model.name (net:make) has changed" in cli(*words, "seed=0,1,2")[1]
    assert "Arm fedavg is new, and model.name" in cli(*words, "algorithm.name=fedavg")[1]


METHODS = """
from aux_opt import Algorithm, Correction

def pull(): return Correction(proximal=PULL)
PULL = 0.25

class First(Algorithm):
    def correct(self, message, clients): return Correction(proximal=0.5)

class Second(Algorithm):
    def correct(self, message, clients): return pull()
"""


def summary():
    return list(csv.DictReader(Path("s/summary.csv").read_text("utf-8-sig").splitlines()))


def test_an_edit_to_one_method_names_its_arm_and_is_never_pooled(cli):
    Path("methods.py").write_text(METHODS)
    words = "sweep", *SMALL, "algorithm.name=fedavg,methods:First,methods:Second", "--out", "s"
    assert cli(*words)[0] == 0
    before = {folder.name: weights(folder) for folder in Path("s").glob("*seed=0")}
    Path("methods.py").write_text(METHODS.replace("PULL = 0.25", "PULL = 3"))
    status, output = cli(*words, "seed=1")
    assert status == 2 and "Arm methods:Second: algorithm.name (methods:PULL) has" in output
    status, output = cli(*words, "seed=0,1", "--allow-changes")
    assert status == 0 and "4 runs to do; 2 are done" in output
    assert [row["seeds"] for row in summary()] == ["2", "2", "2"]
    (aside,) = Path("s").glob("replaced-*/*")
    assert "Second" in aside.name and same_bits(weights(aside), before[aside.name])
    assert cli("run", *SMALL, "algorithm.name=methods:Second", "--out", "alone")[0] == 0
    assert same_bits(weights(Path("s", aside.name)), weights("alone"))
    groups = grouped(map(Run.read, [aside, Path("s", aside.name.replace("=0", "=1"))]))
    assert [len(group.runs) for group in groups] == [1, 1]


@pytest.mark.parametrize(
    ("varied", "names"),
    [
        ("monitor.name=a,b", ["a", "b"]),
        ("model.save=all,trainable", ["auxmom, model.save=all", "auxmom, model.save=trainable"]),
    ],
)
def test_runs_with_one_seed_are_never_pooled_as_seeds(cli, varied, names):
    assert cli("sweep", *SMALL, varied, "--out", "s")[0] == 0
    assert [(row[""], row["seeds"]) for row in summary()] == [(name, "1") for name in names]


def test_a_grid_that_gains_a_key_lists_each_run_once(cli):
    assert cli("sweep", *SMALL, "local.lr=0.1", "--out", "s")[0] == 0
    assert cli("sweep", *SMALL, "local.lr=0.1,0.2", "--out", "s")[0] == 0
    assert [row[""] for row in summary()] == ["auxmom, local.lr=0.1", "auxmom, local.lr=0.2"]


def test_a_key_may_go_unused_in_an_arm_if_another_arm_chooses_its_feature(cli):
    arms = "sweep: {arms: {clean: {}, noisy: {helper.kind: noisy_labels}}}"
    Path("e.yaml").write_text(f"helper: {{noise: 0.3}}\n{arms}")
    assert cli("sweep", "e.yaml", *SMALL, "--out", "s")[0] == 0
    status, output = cli("sweep", *SMALL, "helper.noise=0.1,0.2", "--out", "t")
    assert status == 2 and "helper.kind" in output


def test_a_run_without_any_update_is_a_result_that_is_never_chosen(cli):
    words = "system.latency_seconds=1", "system.deadline_seconds=0.5,9", "--out", "s"
    status, output = cli("sweep", *SMALL, "data.validation_fraction=0.2", *words)
    assert status == 0 and "auxmom: system.deadline_seconds=9 " in output
    assert [row["status"] for row in summary()] == ["untrained", "finished"]


def contents(folder):
    """A run's files, without the times that it measured, its name and its page."""
    found = {f.relative_to(folder).as_posix(): f.read_bytes() for f in folder.rglob("*.*")}
    about = json.loads(found["run.json"]) | {"checkpoint_seconds": 0}
    found.pop("report.html", None)
    for name in (name for name in found if name.endswith(".safetensors")):
        end = 8 + int.from_bytes(found[name][:8], "little")  # its header's keys come in any order
        found[name] = json.loads(found[name][8:end]), hash(found[name][end:])
    return found | {"metrics.jsonl": untimed(records(folder)), "run.json": about}


IN_THREADS = ["rounds=3", "model.args.hidden=[8]", "local.steps=2", "execution.kernels=256-bit"]


def test_a_runs_folder_is_what_it_gives_alone_even_after_one_that_diverged(cli, monkeypatch):
    translated, translate = [], FusedPass.__init__
    monkeypatch.setattr(
        FusedPass, "__init__", lambda *given: translated.append(1) or translate(*given)
    )
    monkeypatch.setattr(pace, "START_SECONDS", float("inf"))
    assert cli("sweep", *IN_THREADS, "local.lr=1e30,0.1", "--out", "s")[0] == 0
    in_the_sweep, statuses = (
        len(translated),
        [Run.read(p.parent).status for p in Path("s").glob("*/run.json")],
    )
    assert cli("run", *IN_THREADS, "local.lr=0.1", "monitor.name=auxmom", "--out", "one")[0] == 0
    assert contents(Path("s/auxmom,local.lr=0.1,seed=0")) == contents(Path("one"))
    assert sorted(statuses) == ["diverged", "finished"]
    assert len(translated) == 2 * in_the_sweep  # its two runs shared their translations


@pytest.mark.ray
@pytest.mark.slow
def test_a_sweep_that_moves_to_ray_within_a_run_keeps_its_bits(cli, monkeypatch):
    words, opened = ["rounds=5", "local.steps=2", "execution.workers=2"], []
    monkeypatch.setattr(pace, "START_SECONDS", 0)
    monkeypatch.setattr(workers, "_ENOUGH_SECONDS", 0)
    monkeypatch.setattr(pace.Pace, "exchange_pays", False)
    monkeypatch.setattr(pace.Pace, "rounds_pay", lambda *_: False)
    original = workers.open_pool
    monkeypatch.setattr(
        workers,
        "open_pool",
        lambda *given: opened.append(len(records(Path("s/auxmom,seed=0")))) or original(*given),
    )
    assert cli("sweep", *words, "seed=0,1", "--out", "s")[0] == 0
    assert opened == [1]
    for seed in (0, 1):
        assert cli("run", *words, f"seed={seed}", "monitor.report=false", "--out", seed)[0] == 0
        assert same_bits(weights(f"s/auxmom,seed={seed}"), weights(str(seed)))
