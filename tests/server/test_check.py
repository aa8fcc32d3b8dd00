"""`auxfed check`."""

import re
import subprocess
import sys

import pytest

from auxfed_client.engines.weights import Gradient
from paths import slow

NUMBER = r" +\de[-+]\d\d"
TIMES = r" +[\d.,]+ ms +[\d.,]+ ms +[\d.]+× +\d+%\n"


@pytest.mark.slow
def test_it_needs_no_ray(tmp_path):
    script = "import sys; sys.modules['ray'] = None; from auxfed.cli import main; main()"
    command = [sys.executable, "-c", script, "check", "linear", "--device=cpu", "--rounds=2"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(f"\nlinear({NUMBER}){{2,3}}{TIMES}", done.stdout)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("job", ["linear", slow("mlp_momentum"), slow("transformer_adamw")])
def test_it_takes_the_gpu(cli, gpu, job):
    with gpu():
        status, said = cli("check", job, "--rounds=2")
    assert status == 0 and "on a stand-in" in said
    assert re.search(f"\n{job}({NUMBER}){{2}}{TIMES}", said) and "100%" in said


@pytest.mark.slow
def test_a_fault_too_small_for_the_preflight_fails_it(cli, gpu, monkeypatch):
    formed = Gradient.formed
    monkeypatch.setattr(Gradient, "formed", lambda gradient: formed(gradient) * (1 + 3e-7))
    with gpu():
        status, said = cli("check", "linear", "--rounds=2")
    assert status == 1 and re.search(r"linear, batched: it is \S+ from plain PyTorch", said)
    assert "linear, loop" not in said


@pytest.mark.parametrize(
    ("words", "said"), [(["mpl"], "Did you mean 'mlp'"), (["--rounds=1"], "--rounds")]
)
def test_bad_arguments_exit_2(cli, words, said):
    status, printed = cli("check", *words)
    assert status == 2 and said in printed
