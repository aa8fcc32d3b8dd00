"""Small problems and short ways to run them."""

import contextlib
import io
import json
import os
import shutil
import socket
import sys
import time
import urllib.request
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from auxfed import Experiment, simulate

ROOT = Path(__file__).parent.parent
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))
AUXFED = [sys.executable, "-m", "auxfed"]


def experiment(*overrides):
    """A short float64 run in this process. Overrides are "key=value" words."""
    base = "rounds=3 dtype=float64 data.test_fraction=0 monitor.report=false"
    base += " algorithm.a=0.7 local.lr=0.05"  # so that clients have state
    base += " execution.backend=inline execution.device=cpu"
    base += " local.steps=3" * ("local.epochs" not in " ".join(overrides))
    return Experiment().override(" ".join([base, *overrides]).split())


def run(*overrides, out=None, settings=None, **objects):
    """`settings` are overrides that no single word can hold."""
    return simulate(experiment(*overrides).override(settings or {}), out, progress=False, **objects)


def clients(sizes, shape=(5,), classes=3, seed=0):
    """A dataset for each size, each around a mean of its own."""
    rng = torch.Generator().manual_seed(seed)
    return [
        TensorDataset(
            torch.randn(size, *shape, generator=rng).double() + torch.randn(shape, generator=rng),
            torch.randint(classes, (size,), generator=rng),
        )
        for size in sizes
    ]


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    return file.getvalue()


def write_trace(folder, rows):
    pd.DataFrame(rows).to_csv(folder / "trace.csv", index=False)
    return folder / "trace.csv"


def seeded(make):
    """A model whose first weights the test knows."""
    torch.manual_seed(0)
    return make().double()


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def same_bits(a, b):
    a, b = (m.state_dict() if isinstance(m, nn.Module) else m for m in (a, b))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def untimed(records):
    return [
        {k: v for k, v in r.items() if k == "simulated_seconds" or "seconds" not in k}
        for r in records
    ]


def records(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def rounds_done(folder):
    file = folder / "metrics.jsonl"
    return file.read_bytes().count(b"\n") if file.exists() else 0


def alive(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]


_FIRST_PORT = 20000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_PORTS = iter(range(_FIRST_PORT, _FIRST_PORT + 500))


def free_port():
    """Above Ray's workers' ports and below the ephemeral ones, so no server takes it meanwhile."""
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is left")


def fetch(url):
    """The body, or None while nothing listens there."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            return response.read().decode()
    except OSError:
        return None


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def require(present, what):
    """Skips the test without something that .ci/run provides. In CI, that is a failure."""
    if not present and not os.environ.get("CI"):
        pytest.skip(f"needs {what}")
    assert present, f"needs {what}"
    return present


def tool(name):
    return require(shutil.which(name), name)
