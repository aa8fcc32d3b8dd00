import errno
import itertools
import json
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from torch import nn

from auxfed import InputError, resume
from auxfed.evaluation.evaluator import Evaluator
from auxfed.storage import checkpoints, files
from paths import covering, thinned
from support import ROOT, clients, records, run, same_bits, untimed, wait_for, weights

DATA = clients([6, 9, 4, 8, 7])
EVERY_ROUND = "checkpoint.every_seconds=0 cohort.size=3"


def batch_norm():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))


def go_on(folder, *overrides, **objects):
    return resume(folder, overrides, progress=False, **(objects or {"train": DATA}))


@pytest.mark.slow
def test_kill_9_at_every_file_operation(tmp_path, cli):
    settings = [
        "rounds=3",
        "cohort.size=3",
        "checkpoint.every_seconds=0",
        "model.name=linear",
        "algorithm.a=0.7",
        "local.steps=2",
        "outer.optimizer=adam",
        "execution.backend=inline",
        "execution.device=cpu",
        "monitor.report=false",
    ]
    subprocess.run([sys.executable, ROOT / "tests/crashing.py", "runs", *settings], check=True)
    *killed, whole = sorted((tmp_path / "runs").iterdir(), key=lambda path: int(path.name))
    assert len(killed) > 30
    (tmp_path / "empty.yaml").touch()
    for folder in killed:
        assert cli("run", "empty.yaml", *settings, "--out", folder, "--resume")[0] == 0
        assert same_bits(weights(folder), weights(whole))
        assert untimed(records(folder)) == untimed(records(whole))


@pytest.mark.parametrize(
    "settings",
    thinned(
        [
            "outer.optimizer=yogi execution.state_memory_gb=0",
            "algorithm.form=shared outer.optimizer=nesterov",
            "algorithm.name=fedavg local.optimizer=adamw local.state=keep",
            "algorithm.name=auxmvr system.dropout=0.5 system.late_dropout=0.3 system.upload_mbps=1",
            "algorithm.name=auxmvr algorithm.form=shared target.kind=client",
            "target.kind=server target.examples=4 helper.kind=unlabeled helper.labels=predicted",
            "helper.kind=coreset helper.method=kmeans helper.fraction=0.6",
            "helper.kind=noisy_labels algorithm.name=naive",
            *(
                f"algorithm.name={name}"
                for name in ("scaffold", "feddyn", "fednova", "mime", "mimelite")
            ),
        ],
        every=4,
    ),
)
def test_an_extended_run_equals_a_longer_one(settings, tmp_path):
    objects = {"model": batch_norm, "train": DATA}
    whole = run(EVERY_ROUND, settings, "rounds=7", **objects)
    run(EVERY_ROUND, settings, out=tmp_path, **objects)
    extended = go_on(tmp_path, "rounds=7", **objects)
    assert same_bits(extended.model, whole.model) and same_bits(weights(tmp_path), whole.model)
    assert untimed(extended.history) == untimed(whole.history)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    covering(
        ["round-*4.safetensors", "clients-*4-0.safetensors"],
        [lambda b: b[:-9] + b"\xff" * 9, lambda b: b[:20], lambda b: b""],
    ),
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(pattern, damage, tmp_path, caplog):
    run(EVERY_ROUND, "rounds=4", out=tmp_path, train=DATA)
    (file,) = (tmp_path / "checkpoint").glob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    result = go_on(tmp_path, "rounds=6")
    assert "is damaged" in caplog.text
    assert same_bits(result.model, run(EVERY_ROUND, "rounds=6", train=DATA).model)
    assert [record["round"] for record in result.history] == [1, 2, 3, 4, 5, 6]


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def no_room(path, content):
        def parts():
            yield content[0][:100]
            raise OSError(errno.ENOSPC, "No space left on device")

        write(path, parts())

    write = files.write

    def fill(record):
        if record["round"] == 2:
            monkeypatch.setattr(files, "write", no_room)

    with pytest.raises(OSError, match="No space"):
        run(EVERY_ROUND, "rounds=5", out=tmp_path, train=DATA, callbacks=[fill])
    monkeypatch.undo()
    assert not list(tmp_path.rglob("*.partial"))
    assert same_bits(go_on(tmp_path).model, run(EVERY_ROUND, "rounds=5", train=DATA).model)


@pytest.mark.slow
def test_a_checkpoint_writes_the_rows_that_changed_and_not_the_population(tmp_path):
    def count(record):
        files = (tmp_path / "checkpoint").glob(f"clients-{record['round']:010d}-*")
        written.append(sum(len(safe_open(file, "pt").get_tensor("ids")) for file in files))

    written = []
    settings = "rounds=60 local.steps=1 model.name=linear evaluation.every=99"
    run(EVERY_ROUND, settings, out=tmp_path, train=clients([2] * 100), callbacks=[count])
    assert 3 * 60 <= sum(written) <= 2 * 3 * 60


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("local.lr=0.5", "local.lr: a resumed run can't change it"),
        ("execution.chunk_size=1", "allow_changes"),
        ("rounds=2", "already finished 3"),
    ],
)
def test_changes_to_the_result_are_refused(override, message, tmp_path):
    run(out=tmp_path, train=DATA)
    with pytest.raises(InputError, match=message):
        go_on(tmp_path, override)


def test_other_data_code_or_format_is_refused(tmp_path, cli):
    def save(first):
        np.savez("d.npz", x=np.arange(first, first + 40.0).reshape(20, 2), y=np.arange(20) % 2)

    save(0)
    Path("net.py").write_text("import torch\ndef make(): return torch.nn.Linear(2, 2)\n")
    Path("e.yaml").write_text("data: {source: npz, path: d.npz}\nmodel: {name: 'net:make'}\n")
    quick = "rounds=1", "execution.backend=inline", "monitor.report=false"
    assert cli("run", "e.yaml", *quick, "--out", "a")[0] == 0
    assert cli("resume", "a") == (0, "a has finished its 1 rounds. Extend it with rounds=N.\n")
    save(1)
    assert "The data has changed" in cli("resume", "a", "rounds=2")[1]
    save(0)
    Path("net.py").write_text(Path("net.py").read_text() + "# edited\n")
    assert "module net" in cli("resume", "a", "rounds=2")[1]
    assert cli("resume", "a", "rounds=2", "--allow-changes")[0] == 0
    Path("a/run.json").write_text(json.dumps({"format_version": 99}))
    status, output = cli("resume", "a", "rounds=3")
    assert status == 2 and "format_version is 99" in output


@pytest.mark.parametrize("dropped", ["local.clip=0.1", "partition.seed=7", "model.args.outputs=11"])
@pytest.mark.slow
def test_run_with_resume_refuses_a_setting_that_has_gone(dropped, cli):
    words = "run", "execution.backend=inline", "monitor.report=false", "--out", "a", "--resume"
    words += "local.steps=1", "partition.clients=2"
    assert cli(*words, "rounds=1", dropped)[0] == cli(*words, "rounds=2", dropped)[0] == 0
    status, output = cli(*words, "rounds=3")
    assert status == 2 and dropped.partition("=")[0] in output


SELDOM = "data.source=synthetic partition.clients=60 cohort.size=4 model.name=linear"


@pytest.fixture
def small_segments(monkeypatch):
    """A segment holds a round's states. It gives the names of the segments that a thread wrote."""
    ahead, write = [], files.write

    def noting(path, *contents):
        if threading.current_thread() is not threading.main_thread():
            ahead.append(path.name)
        write(path, *contents)

    monkeypatch.setattr(checkpoints.Checkpoints, "_segment_size", 4)
    monkeypatch.setattr(files, "write", noting)
    return ahead


@pytest.mark.slow
def test_states_that_were_written_ahead_resume_exactly(tmp_path, small_segments):
    """Writing ahead stops once clients come back often, and their earlier states go stale."""
    run(SELDOM, "rounds=14", out=tmp_path)
    assert 2 <= len(small_segments) < 12
    resumed = resume(tmp_path, ["rounds=30"], progress=False)
    assert same_bits(resumed.model, run(SELDOM, "rounds=30").model)


@pytest.mark.slow
def test_segments_that_no_checkpoint_lists_dont_count(tmp_path, small_segments):
    def copy_as_if_killed(record):
        if record["round"] == 4:
            wait_for(lambda: len([*(tmp_path / "a/checkpoint").glob("clients-*s")]), 10)
            shutil.copytree(
                tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("*.partial")
            )

    whole = run(SELDOM, "rounds=20", out=tmp_path / "a", callbacks=[copy_as_if_killed])
    assert same_bits(resume(tmp_path / "b", progress=False).model, whole.model)


@pytest.mark.slow
def test_a_failure_to_write_ahead_ends_the_run_and_loses_no_state(
    tmp_path, small_segments, monkeypatch
):
    def failing(path, *contents):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, *contents)

    write = files.write
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(files, "write", failing)
        run(SELDOM, "rounds=20", out=tmp_path)
    assert same_bits(resume(tmp_path, progress=False).model, run(SELDOM, "rounds=20").model)


def interrupted(words, out, at=None):
    """Sends Ctrl-C at that call of a function in round 3 or 4. Returns how many there were."""
    calls = itertools.count()

    def count(frame, event, _):
        if event == "call" and "auxfed" in frame.f_code.co_filename and next(calls) == at:
            signal.raise_signal(signal.SIGINT)

    def watch(record):
        sys.setprofile(count if record["round"] in (2, 3) else None)

    try:
        run(words, out=out, callbacks=[watch])
    except KeyboardInterrupt:
        assert at is not None
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.name=auxmom",
        "algorithm.name=ditto data.validation_fraction=0.2 evaluation.select=loss",
        "algorithm.name=scaffold compression.update.kind=sign local.momentum=0.5",
        "execution.backend=auto execution.kernels=256-bit execution.chunk_size=1",
    ],
)
@pytest.mark.slow
def test_ctrl_c_anywhere_in_a_round_leaves_a_run_that_resumes_exactly(settings, tmp_path):
    words = f"rounds=5 model.name=linear partition.clients=3 cohort.size=2 {settings}"
    calls = interrupted(words, tmp_path / "whole")
    for at in np.linspace(0, calls - 50, 17).astype(int).tolist():
        interrupted(words, out := tmp_path / str(at), at)
        assert len(records(out)) < 5
        resume(out, progress=False)
        assert same_bits(weights(out), weights(tmp_path / "whole")), at
        assert untimed(records(out)) == untimed(records(tmp_path / "whole"))


def test_ctrl_c_before_a_round_is_committed_saves_none_of_its_states(tmp_path, monkeypatch):
    def interrupting(evaluator, state, is_last):
        if state.round == 2:
            raise KeyboardInterrupt
        return evaluate(evaluator, state, is_last)

    evaluate = Evaluator.__call__
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Evaluator, "__call__", interrupting)
        run("model.name=linear", out=tmp_path)
    assert same_bits(resume(tmp_path, progress=False).model, run("model.name=linear").model)
