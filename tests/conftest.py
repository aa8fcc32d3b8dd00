"""Nothing here imports torch at the top, since the process that hands out the tests needs none."""

import gc
import logging
import os
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import settings

from auxfed import cli as auxfed_cli
from standin import driver

driver.load()
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")
# Ray runs its workers at a niceness of 15, so beside the other tests they would hardly get a core.
os.environ.setdefault("RAY_worker_niceness", "0")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make is there for good, so the garbage collector needn't go through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """The tests run two at a time."""
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Keeps kernels and tokens out of the home folder, in one place for all the test processes."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUXFED_KERNEL_CACHE", str(shared / "kernels"))
        patch.setenv("AUXFED_TOKEN_CACHE", str(shared / "tokens"))
        yield


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Starts with the files that use Ray. They are the longest, and TESTS_DEADLINE spares them."""
    on_ray = {item.path for item in items if item.get_closest_marker("ray")}
    items.sort(key=lambda item: item.path not in on_ray)


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if time.time() > float(os.environ.get("TESTS_DEADLINE", "inf")):
        pytest.skip("TESTS_DEADLINE has passed")


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in an empty folder. Gives its status and its output."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["auxfed", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            auxfed_cli.main()
        logging.getLogger("auxfed").handlers = []  # its stream closes with the test
        return ending.value.code, "".join(capsys.readouterr())

    return invoke


@pytest.fixture(scope="module")
def running_ray():
    """A Ray that the caller started, so that a module's runs pay for one start."""
    from auxfed.backends.connection import private_ray

    with private_ray(cores=4, gpus=0):
        yield


@pytest.fixture
def gpu():
    """The stand-in for a GPU, as a context to enter."""
    from standin import machine
    from support import require

    if driver.devices is None and driver.has_real():
        pytest.skip("the stand-in can't go with CUDA's own driver")
    require(machine.is_possible(), "Linux, gcc and torch's build for CUDA")
    return machine.gpu


@pytest.fixture
def any_gpu(request):
    """The same, for a test that reads no count, and so takes a real GPU where there is one."""
    import torch

    return nullcontext if torch.cuda.is_available() else request.getfixturevalue("gpu")


@pytest.fixture
def processes(tmp_path):
    from processes import Processes

    with Processes(tmp_path) as started:
        yield started


@pytest.fixture
def short_path():
    """A folder whose path leaves room for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield Path(folder)
