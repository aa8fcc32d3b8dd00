"""Flower apps for the tests to run, and a short way to run them."""

import json
import shutil
import textwrap

from support import ROOT, records, untimed

QUICK = "execution.backend=inline", "execution.device=cpu", "monitor.report=false"

_IMPORTS = """\
import functools, random
import numpy as np
import torch
from flwr.app import *
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

server, client = ServerApp(), ClientApp()

def answer(message, **metrics):
    return Message(RecordDict({"m": MetricRecord(metrics)}), reply_to=message)

def ask(grid, kind="query", nodes=None, **options):
    nodes = grid.get_node_ids() if nodes is None else nodes
    return grid.send_and_receive([Message(RecordDict(), n, kind, **options) for n in nodes])

"""


def study(folder, api="app"):
    """A copy of tests/flower/app. `api` is app, older or secure."""
    app = shutil.copytree(ROOT / "tests/flower/app", folder / "app")
    file = app / "pyproject.toml"
    file.write_text(file.read_text().replace(':app"', f':{api}"'))
    return app


def small_app(folder, source):
    """An app of one module, which already has a `server` and a `client`."""
    (app := folder / "small").mkdir()
    (app / "small_app.py").write_text(_IMPORTS + textwrap.dedent(source))
    (app / "pyproject.toml").write_text(
        "[tool.flwr.app.components]\n"
        'serverapp = "small_app:server"\nclientapp = "small_app:client"\n'
    )
    return app


def run_app(cli, app, out, *words, clients=4, status=0):
    """Runs it in this process, and returns what was printed."""
    code, printed = cli("flower", app, "--clients", clients, "--out", out, *QUICK, *words)
    assert code == status, printed
    return printed


def about(folder):
    return json.loads((folder / "run.json").read_text())


def outcome(folder):
    """All of a run that must repeat."""
    return untimed(records(folder)), (folder / "model.safetensors").read_bytes()
