"""Clusters that grow, and those that only look as if they might.

Ray's own autoscaler runs with its fake provider, which starts nodes as processes on loopback.
AUTOSCALER_VERSION=1 tests the older one.
"""

import json
import os
import secrets

import pytest

from auxfed import InputError
from auxfed.backends.connection import private_ray
from auxfed.backends.opening import open_backend
from auxfed_common.settings.operation import ExecutionSettings
from processes import local_cluster
from support import AUXFED, free_port, rounds_done, same_bits, wait_for, weights

HEAD = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
NET = """
import os, pathlib, torch

class Net(torch.nn.Sequential):
    def forward(self, x):
        if "RAY_NODE_TYPE_NAME" in os.environ:
            pathlib.Path(__file__).with_name("node-" + os.environ["RAY_CLOUD_INSTANCE_ID"]).touch()
        return super().forward(x)

def make():
    return Net(torch.nn.Flatten(), torch.nn.Linear(64, 10))
"""
EXPERIMENT = """
partition: {clients: 2}
model: {name: "net:make"}
local: {steps: 1}
execution: {chunk_size: 1, device: cpu, engine: loop}
monitor: {report: false}
"""


@pytest.mark.slow
@pytest.mark.ray
def test_a_run_makes_a_cluster_without_cores_grow(processes, tmp_path, short_path, cli):
    port, control = free_port(), free_port()
    node = {"resources": {"CPU": 1, "object_store_memory": 10**8}, "node_config": {}}
    head = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
    # As "fake_multinode" it would need a file of defaults that Ray's wheel lacks.
    provider = {"type": "external", "module": PROVIDER}
    provider |= {"gcs_address": f"127.0.0.1:{port}", "head_node_id": HEAD}
    provider |= dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters"], True)
    provider |= dict.fromkeys(["disable_launch_config_check", "launch_multiple"], True)
    config = {
        "cluster_name": "fake",
        "max_workers": 4,
        "provider": provider,
        "available_node_types": {"ray.head.default": head, "one": node | {"max_workers": 4}},
        "head_node_type": "ray.head.default",
        "upscaling_speed": 10,
        "idle_timeout_minutes": 5,
        "file_mounts": {},
        "cluster_synced_files": [],
        "auth": {},
    }
    config |= {f"{role}_start_ray_commands": [] for role in ("head", "worker")}
    config |= {f"{role}setup_commands": [] for role in ("", "head_", "worker_")}
    for name, text in {"c.json": json.dumps(config), "net.py": NET, "e.yaml": EXPERIMENT}.items():
        (tmp_path / name).write_text(text)
    environment = local_cluster(tmp_path) | {"RAY_TMPDIR": str(short_path)}
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    fake = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    if os.environ.get("AUTOSCALER_VERSION", "2") == "2":
        fake |= {"RAY_enable_autoscaler_v2": "1", "RAY_CLOUD_INSTANCE_ID": HEAD}
        fake |= {"RAY_NODE_TYPE_NAME": "ray.head.default"}
    words = ["ray", "start", "--block", "--head", f"--port={port}", "--num-cpus=0"]
    words += ["--include-dashboard=false", "--object-store-memory=100000000"]
    started = processes.start(
        [*words, f"--autoscaling-config={tmp_path}/c.json"], environment | fake
    )
    processes.await_output(started, "runtime started")

    command = [*AUXFED, "run", tmp_path / "e.yaml", "rounds=100000", "--out", tmp_path / "run"]
    command += [f"execution.address=127.0.0.1:{port}", f"monitor.control_port={control}"]
    job = processes.start(command, environment)
    wait_for(lambda: job.poll() or started.poll() or len([*tmp_path.glob("node-*")]) == 2)
    assert cli("stop", f"127.0.0.1:{control}")[0] == job.wait() == 0
    raylets = [p for p in processes.family(started) if p.name() == "raylet"]
    assert len(raylets) == 1 + 2  # a node for each chunk, and not the four that are allowed
    alone = f"rounds={rounds_done(tmp_path / 'run')}", "execution.backend=inline"
    assert cli("run", "e.yaml", *alone, "--out", "alone")[0] == 0
    assert same_bits(weights(tmp_path / "run"), weights("alone"))


def kuberay(*options):
    """What KubeRay sets on a head pod, with or without an autoscaler."""
    return {
        "RAY_USAGE_STATS_KUBERAY_IN_USE": "1",
        "RAY_CLOUD_INSTANCE_ID": "auxfed-head-abcde",
        "RAY_NODE_TYPE_NAME": "headgroup",
        "KUBERAY_GEN_RAY_START_CMD": " ".join(["ray start --head --block", *options]),
    }


@pytest.mark.slow
@pytest.mark.ray
def test_a_kuberay_cluster_with_an_autoscaler_may_have_no_gpu_yet(monkeypatch):
    for name, value in kuberay("--no-monitor").items():
        monkeypatch.setenv(name, value)
    with private_ray(cores=1, gpus=0), open_backend(ExecutionSettings(device="cuda")) as backend:
        assert backend.device == "cuda"


@pytest.mark.ray
@pytest.mark.slow
def test_a_kuberay_cluster_of_fixed_size_refuses_what_it_lacks(monkeypatch):
    for name, value in kuberay().items():
        monkeypatch.setenv(name, value)
    with private_ray(cores=1, gpus=0):
        for asked, said in [({"device": "cuda"}, "0 GPUs"), ({"workers": 2}, "room for 1")]:
            with pytest.raises(InputError, match=said), open_backend(ExecutionSettings(**asked)):
                pass


@pytest.mark.slow
@pytest.mark.ray
def test_rays_read_only_autoscaler_is_not_waited_for(processes, tmp_path, short_path):
    port = free_port()
    environment = local_cluster(tmp_path) | kuberay() | {"RAY_TMPDIR": str(short_path)}
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    words = ["ray", "start", "--block", "--head", f"--port={port}", "--num-gpus=0"]
    words += ["--include-dashboard=false", "--object-store-memory=100000000"]
    processes.await_output(processes.start(words, environment), "runtime started")
    command = [*AUXFED, "run", "execution.device=cuda", f"execution.address=127.0.0.1:{port}"]
    job = processes.start(command, environment, cwd=tmp_path)
    assert job.wait(120) == 2 and "cuda was asked for" in processes.log(job).read_text()
