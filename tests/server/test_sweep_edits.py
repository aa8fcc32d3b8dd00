"""A study that is edited: what is run again, what is refused, and what is kept."""

import itertools
import random
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from auxfed import InputError, load_sweep
from auxfed.storage.journal import FolderJournal
from auxfed.sweeps import sweep as sweeping
from studies import TINY, done_by, stamps, swept
from support import same_bits, weights

METHODS = """
from aux_opt import Algorithm, Correction

def shared(): return 0.5

class First(Algorithm):
    def correct(self, message, clients): return Correction(proximal=shared())

class Second(Algorithm):
    def correct(self, message, clients): return Correction(proximal=2 * shared())
"""
ARMS = {
    "plain": {},
    "first": {"algorithm.name": "methods:First"},
    "it's second": {"algorithm.name": "methods:Second"},
}


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(sweeping, "write_report", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    Path("methods.py").write_text(METHODS)


def edit(old, new):
    Path("methods.py").write_text(Path("methods.py").read_text().replace(old, new))


@pytest.fixture
def interrupted(monkeypatch):
    """Sweeps until so many rounds have been done."""

    def sweep(rounds, *overrides, **options):
        def interrupt(journal):
            save(journal)
            if next(calls) == rounds:
                raise KeyboardInterrupt

        save, calls = FolderJournal.save_if_due, itertools.count(1)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(FolderJournal, "save_if_due", interrupt)
            swept("s", *overrides, **options)

    return sweep


def test_a_value_that_becomes_the_best_gets_the_other_seeds_and_the_old_best_keeps_its_own():
    options = {"seeds": [0, 1], "tuning_seeds": 1}
    swept("s", arms={"A": {"local.lr": 1e-9}}, **options)
    result, done = done_by("s", arms={"A": {"local.lr": [1e-9, 0.5]}}, **options)
    assert done == ["A,local.lr=0.5,seed=0", "A,local.lr=0.5,seed=1"]
    assert result.best == {"A": {"local.lr": 0.5}} and len(result.frame()) == 4
    result, done = done_by("s", arms={"A": {"local.lr": 1e-9}}, **options)
    assert done == [] and result.load().experiment.local.lr == 1e-9


@pytest.mark.slow
def test_a_renamed_arm_keeps_its_runs_and_a_dropped_one_comes_back():
    fast, slow = {"local.lr": 0.5}, {"local.lr": 0.001}
    means = swept("s", arms={"A": fast, "B": slow}).table()["mean"]
    result, done = done_by("s", arms={"a": fast})
    assert done == [] and result.table()["mean"].to_dict() == {"a": means["A"]}
    result, done = done_by("s", arms={"B": fast, "A": {"local.lr": 0.1}, "C": slow})
    assert done == ["A-2,seed=0"] and result.load("A").experiment.local.lr == 0.1
    assert result.table()["mean"][["B", "C"]].tolist() == means.tolist()
    assert done_by("s", arms={"C": slow}, rerun="C")[1] == ["C,seed=0"]
    assert [folder.name for folder in Path("s").glob("replaced-*/*")] == ["B,seed=0"]


@pytest.mark.parametrize("arms", [None, {"A": {}}])
def test_a_new_arm_may_hold_other_examples_out(arms):
    swept("s", arms=arms)
    distilled = {"algorithm.name": "feddf"}
    options = {"arms": arms | {"feddf": distilled}} if arms else {"grid": distilled}
    assert done_by("s", **options)[1] == ["feddf,seed=0"]


def test_without_arms_each_command_adds_to_the_sweep():
    swept("s")
    assert [*swept("s", "algorithm.name=scaffold").table().index] == ["fedavg", "scaffold"]


def test_without_arms_the_best_is_picked_from_all_the_commands_and_keeps_all_its_seeds():
    good = swept("s", grid={"local.lr": [0.3, 1.0]}, seeds=[0, 1])
    study = swept("s", grid={"local.lr": [1e-5, 1e-4]}, seeds=[0, 1])
    assert study.best == good.best and study.table().equals(good.table())
    study = swept("s", grid={"local.lr": [0.3, 1.0]}, seeds=[2])
    assert study.best == good.best and study.table()["seeds"].item() == 3


def test_a_shift_that_returns_other_examples_is_an_edit():
    Path("gain.py").write_text("def f(x, y, client):\n    return x * float(open('g').read()), y\n")
    Path("g").write_text("1")
    swept("s", "data.subset=50 partition.shift.function=gain:f", seeds=[0])
    Path("g").write_text("0")
    with pytest.raises(InputError, match=r"what partition\.shift\.function returns has changed"):
        swept("s", "data.subset=50 partition.shift.function=gain:f", seeds=[0, 1])


@pytest.mark.slow
def test_any_edits_give_the_study_that_is_run_at_once_and_repeat_no_run():
    def some(values):
        return rng.sample(values, rng.randint(1, len(values)))

    rng, seen = random.Random(1), set()
    for step in range(5):
        methods, kinds = some(["fedavg", "scaffold"]), some(["iid", "shards"])
        arms = {
            name: {"algorithm.name": method, "local.lr": some([0.01, 0.5])}
            for name, method in zip(rng.sample("ABC", 2), methods, strict=False)
        }
        scenarios = {kind + rng.choice("12"): {"partition.kind": kind} for kind in kinds}
        options = {"arms": arms, "scenarios": scenarios, "seeds": some([0, 1]), "tuning_seeds": 1}
        edited, done = done_by("s", **options, allow_changes=True)
        seen &= {*stamps("s")}
        assert seen.isdisjoint(done)
        seen |= {*done}
        stored = [edited.load_run(name).experiment for name in seen]
        distinct = {(e.algorithm.name, e.local.lr, e.partition.kind, e.seed) for e in stored}
        assert len(distinct) == len(stored)
        if step % 2 == 0:
            whole = swept(None, **options)
            assert edited.best == whole.best
            pd.testing.assert_frame_equal(edited.table("test_loss"), whole.table("test_loss"))


def test_an_edit_names_its_arm_and_rerun_redoes_that_alone():
    swept("s", "local.steps=2", arms=ARMS)
    before = weights("s/first,seed=0")
    edit("proximal=shared()", "proximal=9 * shared()")
    with pytest.raises(InputError, match=r'rerun=\["first"\]') as refusal:
        swept("s", "local.steps=2", arms=ARMS)
    assert str(refusal.value).count("Arm ") == 1
    assert "Arm first: algorithm.name (methods:First" in str(refusal.value)
    result, done = done_by("s", "local.steps=2", arms=ARMS, rerun=["first"])
    (aside,) = Path("s").glob("replaced-*/*")
    assert done == ["first,seed=0"] and same_bits(weights(aside), before)
    assert not same_bits(result.load("first").weights(), before)


@pytest.mark.slow
def test_an_edit_to_shared_code_names_every_arm_with_flags_that_work(cli):
    Path("e.yaml").write_text(f"sweep: {{arms: {ARMS}}}")
    words = "sweep", "e.yaml", *TINY.split()[:-1], "execution.backend=inline", "--out", "s"
    assert cli(*words)[0] == 0
    edit("return 0.5", "return 0.75")
    before = stamps("s")
    status, output = cli(*words)
    assert status == 2 and output.count("algorithm.name (methods:shared) has changed") == 2
    status, partly = cli(*words, "--rerun", "first")
    assert status == 2 and "Arm it's second" in partly and "Arm first" not in partly
    assert stamps("s") == before
    flags = shlex.split(output.partition("again, pass ")[2].splitlines()[0])
    assert flags == ["--rerun", "first", "--rerun", "it's second"]
    assert "2 runs to do; 1 are done" in cli(*words, *flags)[1]
    assert "--rerun: the sweep has no arm 'frist'. Did" in cli(*words, "--rerun", "frist")[1]
    assert "--rerun needs --out" in cli(*words[:-2], "--rerun", "first")[1]


def test_an_unchanged_arm_is_run_again_with_the_runs_that_it_had_dropped():
    swept("s", arms={"A": {"local.lr": [0.1, 0.2]}, "B": {}})
    _, done = done_by("s", arms={"A": {"local.lr": [0.1, 0.3]}, "B": {}}, rerun="A")
    assert done == ["A,local.lr=0.1,seed=0", "A,local.lr=0.3,seed=0"]
    assert len([*Path("s").glob("replaced-*/A,*/run.json")]) == 2


@pytest.mark.slow
def test_an_interrupted_rerun_goes_on_unless_the_code_changes_again(interrupted):
    options = {"arms": {"first": ARMS["first"]}, "seeds": [0, 1, 2]}
    swept("s", "rounds=2", **options)
    options["rerun"] = ["first"]
    interrupted(3, "rounds=2", **options)
    assert done_by("s", "rounds=2", **options)[1] == ["first,seed=1", "first,seed=2"]
    assert len([*Path("s").glob("replaced-*")]) == 1
    interrupted(3, "rounds=2", **options)
    edit("return 0.5", "return 0.75")
    assert len(done_by("s", "rounds=2", **options)[1]) == 3
    assert len([*Path("s").glob("replaced-*/*/run.json")]) == 3 + 3 + 2


def test_an_unfinished_sweep_shows_what_is_missing_and_picks_nothing_yet(interrupted):
    arms = {"A": {"local.lr": [0.1, 0.2]}, "B": {}}
    interrupted(5, "rounds=2", arms=arms, seeds=[0, 1])
    stored = load_sweep("s")
    assert stored.best == {}
    assert stored.frame()["status"].tolist() == [*["finished"] * 2, "stopped", *["waiting"] * 3]
    table = stored.table()
    assert table["status"].to_dict() == {
        "A, local.lr=0.1": "finished",
        "A, local.lr=0.2": "2 of 2 unfinished",
        "B": "2 of 2 unfinished",
    }
    assert table["mean"].isna().tolist() == [False, True, True] and len(stored.curves()) == 5
    stored.report("t.md")
    assert "2 of 2 unfinished" in Path("t.md").read_text()
    with pytest.raises(InputError, match="yet to be run"):
        stored.load("B")


@pytest.mark.slow
def test_new_values_of_an_edited_arm_are_not_put_beside_its_old_ones():
    words = "algorithm.name=methods:First"
    swept("s", grid={"algorithm.name": ["fedavg", "methods:First"], "local.lr": [0.1, 0.2]})
    edit("return 0.5", "return 0.75")
    with pytest.raises(InputError, match=r"Arm methods:First: algorithm\.name \(methods:shared"):
        swept("s", words, grid={"local.lr": [0.3, 0.4]})
    frame = swept("s", words, grid={"local.lr": [0.3, 0.4]}, rerun="methods:First").frame()
    assert frame.query("arm != 'fedavg'")["local.lr"].tolist() == [0.3, 0.4]


def test_a_run_that_is_moved_back_in_is_checked_like_any_other():
    arms = {"first": ARMS["first"]}
    swept("s", arms=arms, seeds=[1])
    edit("return 0.5", "return 0.75")
    swept("s", arms=arms, seeds=[0], rerun="first")
    (aside,) = Path("s").glob("replaced-*/*")
    aside.rename(Path("s", aside.name))
    with pytest.raises(InputError, match=r"methods:shared\) has changed since .*seed=1"):
        swept("s", arms=arms, seeds=[0, 1])


def test_a_dropped_arms_code_may_change_or_go():
    swept("s", arms=ARMS)
    Path("methods.py").unlink()
    result, done = done_by("s", arms={"plain": {}, "new": {"local.lr": 0.3}})
    assert done == ["new,seed=0"] and [*result.table().index] == ["plain", "new"]


@pytest.mark.parametrize("edit", ["", "local.lr=0.2"])
def test_rerun_doesnt_admit_other_data(edit):
    def save(first):
        np.savez("d.npz", x=np.arange(first, first + 40.0).reshape(20, 2), y=np.arange(20) % 2)

    save(0)
    swept("s", "data.source=npz data.path=d.npz")
    save(1)
    with pytest.raises(InputError, match="The data, or who holds it, has changed"):
        swept("s", "data.source=npz data.path=d.npz", edit, rerun=["fedavg"])
    assert not [*Path("s").glob("replaced-*")]
