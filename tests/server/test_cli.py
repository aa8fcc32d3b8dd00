import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from auxfed import Experiment, InputError, load, resume, simulate
from auxfed import cli as commands
from auxfed.sweeps.spec import read_sweep
from support import records, run, same_bits

INLINE = "execution.backend=inline"


def test_a_run_says_what_it_does_and_leaves_a_folder_that_repeats_it(cli):
    status, output = cli("demo", INLINE, "rounds=5", "evaluation.every=2", "--out", "é a")
    assert status == 0
    assert "auxmom (per_client" in output and "round 4/5" in output and "Results are in" in output
    history = records(Path("é a"))
    assert [r["round"] for r in history if "test_accuracy" in r] == [2, 4, 5]
    assert history[0]["clients"] == list(range(10))
    traffic = history[0]["exchanges"], history[0]["bytes_up"], history[0]["bytes_down"]
    assert traffic == (2, 2 * 10 * 4810 * 4, 2 * 10 * 4810 * 4)
    metadata = json.loads(Path("é a/run.json").read_text())
    assert (metadata["format_version"], metadata["status"], metadata["engine"]) == (
        2,
        "finished",
        "batched",
    )
    assert cli("run", "é a/experiment.yaml", "monitor.report=false", "--out", "b")[0] == 0
    assert same_bits(load_file("é a/model.safetensors"), load_file("b/model.safetensors"))


def test_without_a_file_the_command_has_the_defaults_of_python(cli):
    words = INLINE, "rounds=1", "local.steps=1", "monitor.report=false"
    assert cli("run", *words, "--out", "a")[0] == 0
    alone = simulate(Experiment().override(words), progress=False)
    assert same_bits(load_file("a/model.safetensors"), alone.model)
    (candidate,) = read_sweep(*commands._split(list(words))).candidates
    assert candidate.experiment.override({"code": None}) == Experiment().override(words)


def test_an_error_names_the_flag_on_the_command_line_and_the_argument_in_python(cli):
    run("rounds=1 model.name=linear", out="a")
    assert "--out: " in cli("run", INLINE, "--out", "a")[1]
    assert "--allow-changes" in cli("resume", "a", "execution.chunk_size=1")[1]
    with pytest.raises(InputError, match=r"^`out`: .* with `resume`$"):
        run(out="a")
    with pytest.raises(InputError, match="`allow_changes=True`"):
        resume("a", ["execution.chunk_size=1"])


def test_a_run_without_any_update_is_no_success(cli):
    words = INLINE, "rounds=2", "model.name=linear", "monitor.report=false", "system.dropout=1"
    status, output = cli("run", *words, "--out", "a")
    assert status == 2 and "No round had an update" in output and "system.dropout" in output
    assert load("a").status == "untrained" and "Finished" not in output
    assert cli("resume", "a")[0] == 2


def test_out_never_overwrites(cli):
    run("rounds=1 model.name=linear", out="a")
    before = Path("a/metrics.jsonl").read_bytes()
    assert cli("run", INLINE, "--out", "a")[0] == 2
    assert Path("a/metrics.jsonl").read_bytes() == before
    assert cli("run", INLINE, "--out", ".")[0] == 2


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("missing.yaml", "missing.yaml"),
        ("local.lrr=1", "local.lrr"),
        ("rounds=2 oops", "'oops' isn't an override"),
        ("data.source=npz data.path=gone.npz", "gone.npz"),
        ("data.source=mnist data.path=.", "train-images-idx3-ubyte"),
        ("model.name=resnet81 model.args={}", "resnet81"),
        ("model.name=lenet model.args={}", "at least 16 × 16"),
        ("model.name=nowhere:make", "nowhere"),
        ("model.args.width=3", "width"),
        ("model.weights=gone.safetensors", "gone.safetensors"),
        ("data.augment=[RandomFlop]", "RandomFlop"),
        ("partition.clients=5000", "partition.clients"),
        ("execution.workers=9999", "9999 workers were asked for, but this machine has"),
        pytest.param(
            "execution.device=cuda",
            "0 GPUs",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_bad_input_exits_2_before_ray_starts(cli, monkeypatch, arguments, named):
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    status, output = cli("run", *arguments.split())
    assert status == 2
    assert named in output and len(output) < 400
    assert not Path("runs").exists()


def test_a_diverged_run_exits_3_with_finite_weights_and_advice(cli):
    status, output = cli("demo", INLINE, "local.lr=20", "monitor.report=false", "--out", "a")
    assert status == 3
    assert "lower local.lr (now 20)" in output
    assert all(weights.isfinite().all() for weights in load_file("a/model.safetensors").values())
    assert json.loads(Path("a/run.json").read_text())["status"] == "diverged"


def test_init_writes_a_project_that_runs_and_is_never_overwritten(cli):
    assert cli("init", "mine")[0] == 0
    assert cli("run", "mine/experiment.yaml", INLINE, "rounds=2", "monitor.report=false")[0] == 0
    assert cli("init", "mine")[0] == 2


def test_partition_shows_who_holds_what(cli):
    status, output = cli("partition", "partition.kind=iid", "partition.clients=2")
    assert status == 0
    rows = [line.split() for line in output.splitlines()[1:3]]
    assert [(row[1], sum(map(int, row[2:12]))) for row in rows] == [("719", 719)] * 2
