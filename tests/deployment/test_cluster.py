"""A real head and worker nodes, started with `ray start` on loopback, with tokens on."""

import secrets
import shlex

import numpy as np
import pytest
from sklearn.datasets import load_digits

from processes import local_cluster
from support import AUXFED, free_port, records, rounds_done, same_bits, wait_for, weights

NET = """
import os, pathlib, torch

class Net(torch.nn.Sequential):
    def forward(self, x):
        if "NODE" in os.environ:
            pathlib.Path(os.environ["NODE"]).touch()
        return super().forward(x)

def make():  # large enough for its sums and its clients' rows to stay on the nodes
    layers = torch.nn.Linear(64, 400), torch.nn.Dropout(0.1), torch.nn.Linear(400, 10)
    return Net(torch.nn.Flatten(), *layers)
"""
EXPERIMENT = """
data: {source: npz, path: digits.npz}
model: {name: "net:make"}
algorithm: {a: 0.7}
local: {steps: 2}
execution: {chunk_size: 1, device: cpu, kernels: 256-bit}
monitor: {report: false}
"""


@pytest.mark.slow
@pytest.mark.ray
def test_a_job_spreads_over_nodes_that_share_no_files_and_outlives_one(
    processes, tmp_path, short_path, cli
):
    project, address, jobs = tmp_path / "project", f"127.0.0.1:{free_port()}", free_port()
    project.mkdir()
    (project / "net.py").write_text(NET)
    (project / "e.yaml").write_text(EXPERIMENT)
    np.savez(project / "digits.npz", **dict(zip("xy", load_digits(return_X_y=True), strict=True)))
    environment = local_cluster(tmp_path) | {"RAY_TMPDIR": str(short_path)}
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    environment["RAY_health_check_period_ms"] = "1000"  # so that a dead node is noticed in 5 s

    def node(*options, hidden=False, **extra):
        words = ["ray", "start", "--block", "--object-store-memory=100000000", *options]
        words += [f"--dashboard-agent-listen-port={free_port()}", "--include-log-monitor=false"]
        if hidden:  # this node sees an empty folder in the project's place
            hide = f'mount -t tmpfs none {shlex.quote(str(project))} && exec "$@"'
            words = ["unshare", "-rm", "sh", "-c", hide, "sh", *words]
        process = processes.start(words, environment | extra)
        processes.await_output(process, "runtime started")
        return process

    def worker(name):
        return node(f"--address={address}", "--num-cpus=1", hidden=True, NODE=str(tmp_path / name))

    ports = f"--port={address.partition(':')[2]}", f"--dashboard-port={jobs}"
    node("--head", *ports, "--num-cpus=0", "--no-monitor")
    first, out, control = worker("first"), project / "run", free_port()
    command = [*AUXFED, "run", project / "e.yaml", "rounds=100000", "execution.address=auto"]
    command += [f"monitor.control_port={control}", "--out", out]
    submit = ["ray", "job", "submit", f"--address=http://127.0.0.1:{jobs}", "--", *command]
    job = processes.start(submit, environment)
    wait_for(lambda: (tmp_path / "first").exists() and rounds_done(out) > 2)

    worker("second")  # it joins a run in progress
    wait_for((tmp_path / "second").exists)
    processes.kill(first)
    survived = rounds_done(out) + 10
    wait_for(lambda: rounds_done(out) > survived)
    assert cli("stop", f"127.0.0.1:{control}")[0] == 0
    assert job.wait() == 0
    assert "is being replaced" in processes.log(job).read_text()
    assert "Replaying from round" in processes.log(job).read_text()
    assert [record["round"] for record in records(out)] == [*range(1, rounds_done(out) + 1)]

    alone = f"rounds={rounds_done(out)}", "execution.backend=inline"
    assert cli("run", project / "e.yaml", *alone, "--out", "alone")[0] == 0
    assert same_bits(weights(out), weights("alone"))

    words = ["sweep", project / "e.yaml", "seed=0,1", "rounds=2", f"execution.address={address}"]
    assert processes.start([*AUXFED, *words, "--out", project / "sweep"], environment).wait() == 0
    assert rounds_done(project / "sweep/auxmom,seed=1") == 2
