import sys

import pytest
import torch
from hypothesis import settings

from auxfed import cli as auxfed_cli

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in an empty folder. Gives its status and its output."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["auxfed", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            auxfed_cli.main()
        return ending.value.code, "".join(capsys.readouterr())

    return invoke


@pytest.fixture(scope="module")
def running_ray():
    """A Ray that the caller started, so that a module's runs pay for one start."""
    from auxfed.backends.connection import private_ray

    with private_ray(cores=4, gpus=0):
        yield
