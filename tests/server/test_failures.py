"""A failure is named for what it is, and users' text stays text."""

import io
import json
import os
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from auxfed import InputError, RunError, UserCodeError
from auxfed_client.exchange import local as descents
from support import clients, fetch, free_port, run, same_bits

DATA = clients([6, 9, 4])
QUICK = "execution.backend=inline", "rounds=1", "local.steps=1"


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_our_own_bug_is_not_called_the_users(engine, monkeypatch):
    monkeypatch.setattr(descents, "LocalTraining", None)
    with pytest.raises(RunError, match=r"(?s)TypeError.*in round 1.*fault in auxfed itself"):
        run(f"execution.engine={engine}", model=lambda: nn.Linear(5, 3), train=DATA)


@pytest.mark.parametrize("kernels", ["pytorch", "256-bit"])
def test_the_users_error_inside_a_graph_is_theirs(kernels):
    def model():
        return nn.Sequential(nn.Embedding(5, 3), nn.Flatten())

    labels = torch.arange(4) % 3
    data = [TensorDataset(torch.full((4, 1), 99 if c == 4 else c % 5), labels) for c in range(9)]
    with pytest.raises(UserCodeError, match=r"(?s)sparse\.py.*index.*clients? .*4.* in round 1"):
        run(f"execution.engine=batched execution.kernels={kernels}", model=model, train=data)


@pytest.mark.parametrize(
    "exhaust",
    [
        lambda: torch.empty(2**50),
        lambda: bytearray(2**60),
        lambda: (_ for _ in ()).throw(torch.OutOfMemoryError("CUDA out of memory.")),
    ],
)
def test_running_out_of_memory_is_called_that(exhaust):
    def loss(output, target):
        if len(target) == 4:
            exhaust()
        return nn.functional.cross_entropy(output, target)

    with pytest.raises(RunError, match=r"(?s)^Memory ran out on client 2 in round 1.*batch_size"):
        run("execution.engine=loop", loss=loss, train=clients([9, 9, 4, 9, 9]))


@pytest.mark.parametrize("hook", ["broadcast", "correct", "send", "aggregate"])
def test_a_hook_that_returns_the_wrong_thing_is_named(hook):
    with pytest.raises(InputError, match=f"In the algorithm's {hook}, .*in round 1"):
        run(f"algorithm.name=hooks:Wrong algorithm.args.hook={hook}", train=DATA)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("local.steps=1000000000", "local.steps"),
        ("local.steps=null local.epochs=1000000000", "local.epochs"),
        ("local.steps=9000000", "288,000,000 examples"),
        ("local.lr=1e300", "local.lr"),
        ("local.clip=1e300", "local.clip"),
        ("local.lr=1e20 local.weight_decay=1e20", "local.weight_decay"),
        ("outer.optimizer=adam outer.tau=1e20", "outer.tau"),
        ("outer.alpha=1e300", "outer.alpha"),
        ("local.weight_decay=1e300", "local.weight_decay"),
        ("algorithm.name=fedprox algorithm.mu=1e300", "algorithm.mu"),
    ],
)
def test_an_absurd_size_exits_2_at_a_stated_limit(cli, words, named):
    status, output = cli("run", *QUICK, *words.split())
    assert status == 2 and named in output and "limit" in output


def test_a_sweep_is_counted_before_it_is_built(cli, monkeypatch):
    arms = {f"arm{number}": {"local.steps": number + 1} for number in range(100)}
    grid = {"local.lr": [*range(1, 101)], "outer.alpha": [*range(1, 101)]}
    Path("s.yaml").write_text(json.dumps({"sweep": {"grid": grid, "arms": arms}}))
    monkeypatch.setattr("auxfed.sweeps.spec.Candidate", None)
    assert cli("sweep", "s.yaml") == (
        2,
        "error: The sweep has 1,000,000 runs; the limit is 10,000\n",
    )


@pytest.mark.parametrize("name", ["a\x1b[2Jb", "a\x9b2Jb", "aπb", os.fsdecode(b"a\xffb")])
@pytest.mark.slow
def test_names_are_shown_as_text_on_a_latin_1_terminal(name, cli, monkeypatch):
    Path(f"{name} project").mkdir()
    monkeypatch.chdir(f"{name} project")
    for label, shade in {name: 0, "other": 255}.items():
        Path("images", label).mkdir(parents=True)
        for number in range(6):
            Image.new("L", (4, 4), shade).save(Path("images", label, f"{number}.png"))
    screen = io.TextIOWrapper(io.BytesIO(), "latin-1", write_through=True)
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setattr(sys, "stderr", screen)
    data = "data.source=image_folder", "data.path=images", "partition.clients=2"
    assert cli("partition", *data)[0] == cli("run", *QUICK, *data, "--out", name)[0] == 0
    assert cli("report", name)[0] == cli("resume", name, "rounds=2", "monitor.report=false")[0] == 0
    assert cli("run", f"{name}.yaml")[0] == cli("run", f"model.name={name}", *QUICK)[0] == 2
    shown = screen.buffer.getvalue().decode("latin-1")
    assert shown.replace("\n", "").isprintable() and shown.count(ascii(name)[1:-1]) >= 5


def test_a_folder_whose_name_isnt_utf_8_has_metrics(tmp_path):
    port, pages = free_port(), []
    run(
        f"monitor.metrics_port={port} monitor.linger_seconds=0 rounds=1",
        out=tmp_path / os.fsdecode(b"a\xff"),
        train=DATA,
        callbacks=[lambda _: pages.append(fetch(f"http://127.0.0.1:{port}/metrics"))],
    )
    assert r'auxfed_rounds_total{run="a\\udcff"} 1.0' in pages[0]


@pytest.mark.parametrize(
    "engine", ["engine=loop", "kernels=pytorch", "kernels=256-bit algorithm.name=fedavg"]
)
@pytest.mark.slow
def test_observers_change_no_bit_and_no_record(engine, tmp_path):
    def meddle(record):
        record["clients"].clear()
        torch.set_num_threads(2), torch.set_grad_enabled(False), torch.manual_seed(time.time_ns())

    words, data = f"dtype=float32 model.args.hidden=[300] execution.{engine}", clients([8] * 4)
    watching = f"monitor.metrics_port={free_port()} monitor.control_port={free_port()}"
    plain = run(words, train=data)
    watched = run(words, watching, "monitor.linger_seconds=0", train=data, callbacks=[meddle])
    assert same_bits(watched.model, plain.model)
    for name in ("clients", "local_loss", "train_loss", "bytes_up"):
        assert [r[name] for r in watched.history] == [r[name] for r in plain.history]
