import itertools
import json
from pathlib import Path

import pytest

from auxfed.preparation import data
from auxfed.runs.journal import FolderJournal
from auxfed.sweeps import sweep
from support import records, same_bits, weights

QUICK = ["execution.backend=inline", "monitor.report=false", "rounds=3", "local.steps=2"]
SWEEP = """
model: {name: linear}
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


def test_each_combination_is_the_run_that_it_names(cli, monkeypatch):
    reads, read = [], data.read
    monkeypatch.setattr(data, "read", lambda *given: reads.append(1) or read(*given))
    grid = "algorithm.name=fedavg,auxmom", "model.args.hidden=[4,4],[8]", "seed=0,1"
    status, output = cli("sweep", *QUICK, *grid, "--out", "s")
    assert status == 0 and "set data.validation_fraction" in output
    assert len(list(Path("s").glob("*/run.json"))) == 8 and len(reads) == 1
    cli("run", *QUICK, "model.args.hidden=[8]", "seed=1", "--out", "one")
    (folder,) = Path("s").glob("auxmom,model.args.hidden=_8_*,seed=1")
    assert same_bits(weights(folder), weights("one"))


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


def test_an_interrupted_sweep_goes_on_and_a_changed_one_is_refused(cli, monkeypatch):
    def interrupt(journal, state, record):
        add(journal, state, record)
        if next(calls) == 4:
            raise KeyboardInterrupt

    add, calls = FolderJournal.add, itertools.count()
    words = "sweep", *QUICK, "local.lr=0.1,0.2,0.3", "--out"
    with monkeypatch.context() as patch:
        patch.setattr(FolderJournal, "add", interrupt)
        assert cli(*words, "s")[0] == 130
    assert "2 runs to play; 1 are done" in cli(*words, "s")[1]
    cli(*words, "whole")
    for folder in Path("whole").glob("*seed=0"):
        assert same_bits(weights(folder), weights(Path("s", folder.name)))
    status, output = cli(*words, "s", "local.batch_size=8")
    assert status == 2 and "other settings" in output


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("local.lr=0.1,-1", "local.lr"),
        ("local.lr=0.1,0.10", "twice"),
        ("sweep.seedz=1", "sweep.seedz"),
        ("execution.workers=1,2", "one pool"),
        ("data.source=npz data.path=gone.npz", "gone.npz"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(cli, words, named):
    status, output = cli("sweep", *words.split(), "--out", "s")
    assert status == 2 and named in output and not Path("s").exists()
