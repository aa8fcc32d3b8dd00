"""A stored run is never lost, and never goes on as another run."""

import logging
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from safetensors.torch import save_file
from torch import nn

from aux_opt.algorithms.fedavg import FedAvg
from auxfed import InputError, load, resume
from auxfed.coordinator.rounds import Coordinator
from auxfed.reports.runs import Run
from auxfed.sweeps import sweep
from support import clients, records, run, same_bits, untimed, weights

DATA = clients([6, 9, 4])
QUICK = "execution.backend=inline", "monitor.report=false", "rounds=2", "local.steps=1"
QUICK += ("execution.engine=loop",)


def go_on(folder, *overrides, **options):
    return resume(folder, overrides, progress=False, **{"train": DATA, **options})


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def interrupt_after(round):
    def interrupt(record):
        if record["round"] == round:
            raise KeyboardInterrupt

    return [interrupt]


def edit(folder, old, new):
    text = (folder / "experiment.yaml").read_text()
    assert old in text
    (folder / "experiment.yaml").write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("lose", "named"),
    [
        (lambda folder: shutil.rmtree(folder / "checkpoint"), "there is no checkpoint"),
        (lambda folder: [f.write_bytes(b"") for f in folder.glob("checkpoint/*")], "damaged"),
        (lambda folder: (folder / "metrics.jsonl").unlink(), "has 0 of the run's 3 rounds"),
    ],
)
def test_a_run_that_has_lost_a_part_is_refused_and_left_as_it_is(lose, named, tmp_path):
    run(out=tmp_path, train=DATA)
    lose(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=named):
        go_on(tmp_path, "rounds=5")
    assert contents(tmp_path) == before


def test_an_older_checkpoint_never_takes_the_model_or_the_records_back(tmp_path, monkeypatch):
    def interrupted(coordinator, state, *rest):
        if state.round == 1:
            raise KeyboardInterrupt
        return one_round(coordinator, state, *rest)

    first, one_round, seen = run(out=tmp_path, train=DATA), Coordinator.round, []
    (tmp_path / "checkpoint/round-0000000003.safetensors").unlink()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Coordinator, "round", interrupted)
        go_on(tmp_path, "rounds=5")
    assert same_bits(weights(tmp_path), first.model) and records(tmp_path) == first.history
    result = go_on(tmp_path, callbacks=[seen.append])
    assert same_bits(result.model, run("rounds=5", train=DATA).model)
    assert result.history == first.history + seen and len(seen) == 2


def test_a_replay_that_ends_elsewhere_is_recorded_anew_and_loses_nothing(tmp_path, monkeypatch):
    first = run("algorithm.name=fedavg", out=tmp_path, train=DATA)
    (tmp_path / "checkpoint/round-0000000003.safetensors").unlink()
    monkeypatch.setattr(FedAvg, "aggregate", lambda _, state, got: (state, got["delta"] / 2))
    result, other = go_on(tmp_path), run("algorithm.name=fedavg", train=DATA)
    assert same_bits(weights(tmp_path), other.model) and not same_bits(other.model, first.model)
    assert untimed(result.history) == untimed(other.history)
    (kept,) = tmp_path.glob("replaced-*")
    assert same_bits(weights(kept), first.model) and records(kept) == first.history


def test_a_failed_run_without_its_records_is_refused(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(out=tmp_path, train=DATA, callbacks=[lambda record: 1 / (record["round"] - 2)])
    (tmp_path / "metrics.jsonl").unlink()
    with pytest.raises(InputError, match="has 0 of the run's 2 rounds"):
        go_on(tmp_path)


def test_a_sweep_checks_each_way_in_which_it_read_its_files(cli, monkeypatch):
    def save(boundary, frozen):
        lines = (f"{n % 7},{n % 5},{int(n < boundary)},{'ab'[n % 2]}" for n in range(40))
        Path("d.csv").write_text("\n".join(["u,v,site,label", *lines]))
        Path("frozen.txt").write_text(frozen)

    Path("net.py").write_text(
        "import pathlib, torch\n"
        "def make():\n"
        "    net = torch.nn.Linear(2, 2)\n"
        "    net.bias.requires_grad_(False).fill_(int(pathlib.Path('frozen.txt').read_text()))\n"
        "    return net\n"
    )
    monkeypatch.setattr(sweep, "write_report", lambda *_: None)
    words = "data={source: csv, path: d.csv, client: site, test_fraction: 0}", "--out", "s"
    words = "sweep", *QUICK, "model={name: 'net:make'}", "partition={kind: iid},{}", *words
    save(20, "1")
    assert cli(*words)[0] == 0
    save(10, "1")
    assert "who holds it" in cli(*words, "seed=0,1")[1]
    save(20, "2")
    assert "a frozen weight has changed" in cli(*words, "seed=0,1")[1]


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("lr: 0.05", "lr: 0.5", "local.lr"),
        ("name: auxmom", "name: scaffold", "algorithm.name"),
        ("threads: 1", "threads: 2", "execution.threads"),
    ],
)
def test_an_edited_experiment_is_refused_and_not_reported(old, new, key, tmp_path):
    run(out=tmp_path, train=DATA)
    reported = Run.read(tmp_path).settings
    edit(tmp_path, old, new)
    with pytest.raises(InputError, match=f"^{key}: "):
        go_on(tmp_path, "rounds=5")
    assert Run.read(tmp_path).settings == reported


def test_a_run_can_be_extended_by_editing_its_rounds(cli):
    assert cli("run", *QUICK, "--out", "a")[0] == 0
    edit(Path("a"), "\nrounds: 2", "\nrounds: 3")
    assert cli("resume", "a")[0] == 0 and len(records(Path("a"))) == 3


@pytest.mark.parametrize("edited", ["outer_net", "outer_widths"])
@pytest.mark.parametrize("place", ["library", "site-packages"])
@pytest.mark.slow
def test_a_model_edited_outside_the_code_folder_needs_allowing(
    place, edited, cli, tmp_path, monkeypatch
):
    (library := tmp_path / "elsewhere" / place).mkdir(parents=True)
    (library / "outer_widths.py").write_text("import torch\nclass Head(torch.nn.Linear): pass\n")
    source = "import torch, outer_widths\n"
    source += (
        "def make(): return torch.nn.Sequential(torch.nn.Flatten(), outer_widths.Head(64, 10))"
    )
    (library / "outer_net.py").write_text(source + "\n")
    monkeypatch.syspath_prepend(library)
    try:
        assert cli("run", *QUICK, "model={name: 'outer_net:make'}", "--out", "a")[0] == 0
        with (library / f"{edited}.py").open("a") as file:
            file.write("# edited\n")
        status, output = cli("resume", "a", "rounds=3")
        assert status == 2 and f"module {edited}" in output and "--allow-changes" in output
        assert cli("resume", "a", "rounds=3", "--allow-changes")[0] == 0
    finally:
        del sys.modules["outer_net"], sys.modules["outer_widths"]


@pytest.mark.slow
def test_a_model_edited_in_the_script_needs_allowing(tmp_path):
    script = """
import pathlib, torch, auxfed
class Net(torch.nn.Linear):
    def forward(self, x): return super().forward(x.flatten(1)) * 1
objects = {"model": Net(64, 10), "progress": False}
auxfed.simulate(auxfed.Experiment().override(WORDS), "a", **objects)
file = pathlib.Path(__file__)
file.write_text(file.read_text() + "# only the script")
auxfed.resume("a", ["rounds=3"], **objects)
file.write_text(file.read_text().replace(" * 1", " * 22", 1))
auxfed.resume("a", ["rounds=4"], **objects)
"""
    (tmp_path / "main.py").write_text(script.replace("WORDS", repr(QUICK)))
    ended = subprocess.run(
        [sys.executable, "main.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "module __main__.Net" in ended.stderr and len(records(tmp_path / "a")) == 3


@pytest.mark.parametrize(("section", "kind"), [("local", "cosine"), ("outer", "linear")])
@pytest.mark.slow
def test_a_schedule_that_has_ended_at_zero_cant_be_extended(section, kind, tmp_path, caplog):
    run(f"{section}.schedule={kind}", out=tmp_path / "a", train=DATA)
    with pytest.raises(InputError, match=rf"^{section}\.schedule\.rounds: .* after round 3"):
        go_on(tmp_path / "a", "rounds=4")
    run(f"{section}.schedule={kind} {section}.schedule.final=0.1", out=tmp_path / "b", train=DATA)
    assert len(go_on(tmp_path / "b", "rounds=4").history) == 4 and not caplog.text
    with pytest.raises(InputError, match=rf"^{section}\.schedule\.rounds: .* after round 2"):
        run(f"{section}.schedule={kind} {section}.schedule.rounds=2", train=DATA)


@pytest.mark.parametrize("every", [2, 5])
def test_a_stopped_run_that_is_resumed_at_its_rounds_is_evaluated(every, tmp_path):
    objects, words = {"train": DATA, "test": DATA[0]}, f"evaluation.every={every}"
    with pytest.raises(KeyboardInterrupt):
        run(words, "rounds=9", out=tmp_path / "a", callbacks=interrupt_after(2), **objects)
    result = go_on(tmp_path / "a", "rounds=2", **objects)
    whole = run(words, "rounds=2", out=tmp_path / "b", **objects)
    assert result.status == "finished" and "test_accuracy" in result.history[-1]
    assert untimed(result.history) == untimed(whole.history)
    assert result.clients().equals(whole.clients()) and set(result.clients()["round"]) == {2}


def test_a_truncated_list_of_clients_is_written_again(cli):
    assert cli("run", *QUICK, "--out", "a")[0] == 0
    whole = Path("a/clients.json").read_bytes()
    Path("a/clients.json").write_bytes(whole[:40])
    assert "Resuming the run writes it again" in cli("report", "a")[1]
    assert cli("resume", "a")[0] == 0 and Path("a/clients.json").read_bytes() == whole


@pytest.mark.filterwarnings("always:of Python")
def test_warnings_are_kept_across_a_resume_and_reported(tmp_path):
    def warn(record):
        logging.getLogger("auxfed").warning("<b>in round %s", record["round"])
        warnings.warn("of Python's", stacklevel=1)

    run("rounds=1", out=tmp_path, train=DATA, callbacks=[warn])
    result = go_on(tmp_path, "rounds=2", "monitor.report=true", callbacks=[warn])
    assert (
        result.warnings
        == load(tmp_path).warnings
        == ["<b>in round 1", "of Python's", "<b>in round 2"]
    )
    assert (tmp_path / "report.html").read_text().count("&lt;b&gt;in round") == 2


def test_a_results_history_is_its_own(tmp_path):
    first = run(out=tmp_path / "a", train=DATA)
    second = go_on(tmp_path / "a", "rounds=5")
    shutil.rmtree(tmp_path / "a")
    assert (len(first.history), len(second.history)) == (3, 5)


def test_two_runs_that_start_in_one_second_get_two_folders(cli, monkeypatch):
    from auxfed.runs import driver

    def overtaken(*arguments):  # the first has chosen its folder, and has written nothing yet
        monkeypatch.setattr(driver, "assemble", assemble)
        assert cli("run", *QUICK)[0] == 0
        return assemble(*arguments)

    assemble = driver.assemble
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    monkeypatch.setattr(driver, "assemble", overtaken)
    assert cli("run", *QUICK)[0] == 0
    assert [len(records(folder)) for folder in Path("runs").iterdir()] == [2, 2]


@pytest.mark.parametrize("more", ["seed=1", "local.lr=0.1,0.2"])
@pytest.mark.parametrize(("clients", "scale"), [(3, 1), (2, 2)])
@pytest.mark.slow
def test_a_sweep_refuses_other_clients_or_first_weights(clients, scale, more, cli, monkeypatch):
    def save(clients, scale):
        lines = (f"{n % 7},{n % 5},{n % clients},{'ab'[n % 4 // 2]}" for n in range(40))
        Path("d.csv").write_text("\n".join(["u,v,site,label", *lines]))
        first = {"1.weight": scale * nn.init.eye_(nn.Linear(2, 2).weight).detach()}
        save_file(first, "w.safetensors")

    monkeypatch.setattr(sweep, "write_report", lambda *_: None)
    words = "data={source: csv, path: d.csv, client: site}", "model.weights=w.safetensors"
    words = "sweep", *QUICK, *words, "model.name=linear", "model.args={bias: false}", "--out", "s"
    save(2, 1)
    assert cli(*words)[0] == 0
    save(clients, scale)
    status, output = cli(*words, more)
    assert status == 2 and re.search("who holds it" if scale == 1 else "model.weights", output)
    save(2, 1)
    assert cli(*words, more)[0] == 0
