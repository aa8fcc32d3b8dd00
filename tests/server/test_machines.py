"""Machines that aren't here: old cards, logical GPUs, containers, Windows and Lustre."""

import errno
import fcntl
import os
import stat
import subprocess
import sys
import warnings
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest
import ray
import torch
from torch import nn

from auxfed import InputError, resume
from auxfed.backends import connection
from auxfed.backends.opening import open_backend
from auxfed.backends.resources import Node, Resources, check_workers, workers_wanted
from auxfed.storage import lock
from auxfed.studies.diagnosis import diagnose
from auxfed_client import gpus, randomness
from auxfed_client.capture import products
from auxfed_common import machine, usercode
from auxfed_common.settings.operation import ExecutionSettings
from auxfed_common.usercode import bundle
from support import clients, experiment, run, same_bits

DATA = clients([5, 6])


def with_cards(monkeypatch, *cards, driver=True):
    def is_available():
        if not driver:
            warnings.warn("The NVIDIA driver on your system is too old", stacklevel=1)
        return driver

    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "get_device_capability", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "compute_120"])


@pytest.mark.parametrize(("card", "why"), [((6, 1), "GPU 0 is sm_61"), ((8, 6), "too old")])
def test_auto_leaves_a_gpu_that_torch_cant_use(monkeypatch, caplog, card, why):
    with_cards(monkeypatch, card, driver=why != "too old")
    settings = ExecutionSettings(backend="inline")
    with open_backend(settings) as backend:
        assert backend.device == "cpu" and why in caplog.text
    with pytest.raises(InputError, match=why), open_backend(ExecutionSettings(device="cuda")):
        pass


def test_cards_are_matched_to_the_code_that_torch_has(monkeypatch):
    with_cards(monkeypatch, (7, 0), (7, 5), (8, 0), (8, 9), (9, 0), (13, 0))
    assert gpus.survey().usable == [1, 3, 5]


def gpu_of(host, shared, item):
    return ray.get_gpu_ids()


@pytest.mark.slow
@pytest.mark.ray
def test_logical_gpus(caplog, tmp_path, monkeypatch):
    """Ray lists four GPUs, as it would Apple's or Intel's, and torch has none."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    if torch.cuda.is_available():
        pytest.skip("needs a machine without CUDA")
    with connection.private_ray(cores=4, gpus=4):
        with open_backend(ExecutionSettings()) as backend:
            assert backend.device == "cpu" and "isn't CUDA's" in caplog.text
        monkeypatch.setattr("auxfed.backends.cluster.unusable_gpus", lambda _: {})
        halves = ExecutionSettings(device="cuda", gpus_per_worker=0.5, workers=2)
        with open_backend(halves) as backend:
            backend.start(str, bundle(tmp_path), 2)
            backend._scheduler.await_workers(2)
            assert len({str(each) for each in backend.map(gpu_of, None, range(2))}) == 2
            assert ray.available_resources()["GPU"] == 3  # the rest is free for others


def test_ray_client_is_refused_before_it_can_hang():
    with pytest.raises(InputError, match="ray job submit"):
        run("execution.backend=ray execution.address=ray://127.0.0.1:1", train=DATA)


def test_only_a_cluster_that_grows_is_asked_for_more_than_it_has():
    settings, many = ExecutionSettings(), ExecutionSettings(workers=9)
    fixed, growing = (Resources("it", [Node(2, 0)], grows=grows) for grows in (False, True))
    assert [workers_wanted(settings, "cpu", each, 100) for each in (fixed, growing)] == [2, 5]
    assert workers_wanted(settings, "cpu", growing, 3) == 3
    check_workers(many, "cpu", growing)
    with pytest.raises(InputError, match="room for 2"):
        check_workers(many, "cpu", fixed)


def test_taskset_limits_the_cores():
    program = "from auxfed_common import machine; print(machine.cores())"
    one = str(min(os.sched_getaffinity(0)))
    assert subprocess.check_output(["taskset", "-c", one, sys.executable, "-c", program]) == b"1\n"


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 10**9}),
        ("0::/job/step", {"job/memory.max": 10**9, "job/step/memory.max": "max"}),
        ("3:cpu:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 10**9}),
    ],
)
def test_a_control_group_limits_the_memory(tmp_path, monkeypatch, membership, limits):
    for name, value in (limits | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "own")
    with pytest.raises(InputError, match=r"the limit is 0\.25 GB"):
        run("model.args.hidden=[10000,10000]", train=DATA)


@pytest.mark.parametrize("limit", [{"MEM_PER_NODE": 1000}, {"MEM_PER_CPU": 1000}])
def test_a_slurm_job_limits_the_cores_and_the_memory(monkeypatch, limit):
    for name, value in (limit | {"CPUS_ON_NODE": 1}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (machine.cores(), machine.memory()) == (1, 1000 * 2**20)


def test_results_are_refused_a_folder_that_ray_deletes(tmp_path, monkeypatch, cli):
    working = tmp_path / "session_1/runtime_resources/working_dir_files/_ray_pkg_0"
    working.mkdir(parents=True)
    monkeypatch.chdir(working)
    words = "rounds=1", "data.source=synthetic", "execution.backend=inline", "monitor.report=false"
    for command in (["run"], ["run", "--out", "a"], ["sweep", "seed=0,1"]):
        status, output = cli(*command, *words)
        assert status == 2 and "which Ray deletes" in output
    assert not [*working.iterdir()]
    assert len(run(out=tmp_path / "lasting", train=DATA).history) == 3


SWITCHES = """
import torch
from auxfed_client.numerics import numerics, without_cudnn
b = torch.backends
products = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul

def state():
    return [p.fp32_precision for p in products], b.cudnn.benchmark, b.cudnn.enabled

for choose in (
    "pass",
    "b.cudnn.benchmark = True; torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "b.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'",
):
    exec(choose)
    before = state()
    for exact, wanted in {True: "ieee", False: "tf32"}.items():
        with numerics("cuda", 1, exact), without_cudnn():
            assert state()[0][:3] == [wanted] * 3 and state()[0][3] in ("none", "ieee"), choose
            assert state()[1:] == (not exact, False)
            if "fp32" not in choose:
                assert b.cuda.matmul.allow_tf32 == b.cudnn.allow_tf32 == (not exact), choose
        assert state() == before, choose
        if "fp32" not in choose:
            torch.get_float32_matmul_precision()
"""


@pytest.mark.slow
def test_either_of_torchs_interfaces_for_precision_is_overruled_and_restored():
    subprocess.run([sys.executable, "-c", SWITCHES], check=True)


def test_diagnose_after_the_user_has_set_a_precision(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    assert diagnose(experiment("model.name=linear"), 1, 8, 2)


MEDDLER = """
import torch
torch.backends.mkldnn.matmul.fp32_precision = "bf16"
torch.set_num_threads(3)

class Net(torch.nn.Linear):
    def forward(self, x):
        if len(x) == 5 and self.training and self.bias[0] != 1:
            assert torch.get_num_threads() == 1
            assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"
        return super().forward(x)

def make():
    net = Net(5, 3)
    torch.nn.init.ones_(net.bias)  # which marks the passes before round 1
    return net
"""


@pytest.mark.slow
@pytest.mark.ray
def test_what_a_module_sets_at_import_is_overruled_on_both_backends(tmp_path, request):
    request.addfinalizer(lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "none"))
    (tmp_path / "meddler.py").write_text(MEDDLER)
    settings = f"code={tmp_path} model.name=meddler:make execution.engine=loop execution.workers=1"
    results = [run(settings, f"execution.backend={each}", train=DATA) for each in ("inline", "ray")]
    assert same_bits(*(result.model for result in results))


@pytest.mark.parametrize(
    ("raised", "advice"),
    [
        (
            "adaptive_avg_pool2d_backward_cuda does not have a deterministic implementation, but",
            "execution.deterministic",
        ),
        ("Failed to find C compiler. Please specify via CC", "Install gcc"),
    ],
)
def test_a_gpus_refusals_say_what_to_do(raised, advice):
    class Refusing(nn.Linear):
        def forward(self, x):
            raise RuntimeError(raised)

    with pytest.raises(InputError, match=advice):
        run(train=DATA, model=lambda: Refusing(5, 3))


def test_the_current_gpu_is_the_one_that_is_seeded(monkeypatch):
    generators = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    randomness.seed_globals(7, torch.device("cuda"))
    assert [each.initial_seed() for each in generators] == [1, 7]


@pytest.mark.parametrize("code", [errno.ENOSYS, pytest.param(errno.ENOLCK, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_without_flock_a_dead_jobs_lease_runs_out_and_a_live_ones_doesnt(
    tmp_path, monkeypatch, code
):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.6)
    run(out=tmp_path, train=DATA)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "another-node")
        with lock.locked(tmp_path, 0):
            left = (tmp_path / lock.LEASE).read_bytes()
            with pytest.raises(InputError, match="another process"):
                resume(tmp_path, ["rounds=4"], train=DATA, progress=False)
    (tmp_path / lock.LEASE).write_bytes(left)
    (tmp_path / lock.LOCK).write_text("12345\nanother-node\n")
    assert len(resume(tmp_path, ["rounds=4"], train=DATA, progress=False).history) == 4


def test_files_are_synced_as_windows_allows(tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if read_only or stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EBADF, "Bad file descriptor")
        synced.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    run(out=tmp_path, train=DATA)
    assert {(tmp_path / n).stat().st_ino for n in ("metrics.jsonl", "run.json")} <= set(synced)


def test_a_package_is_found_under_a_windows_path(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "nets.small", SimpleNamespace(__file__=r"C:\lab\nets\small.py")
    )
    assert [*usercode.imported_from(PureWindowsPath(r"C:\lab"))] == ["nets.small"]


def test_arm_keeps_torchs_own_product(monkeypatch):
    monkeypatch.setattr(products.platform, "machine", lambda: "aarch64")
    rows, matrix = torch.randn(200, 200), torch.randn(200, 200)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", None)
    assert products.product(rows, matrix).equal(rows @ matrix)
