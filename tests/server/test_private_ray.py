"""The command as a user runs it, with the Ray that it starts for itself."""

import ipaddress
import json
import os
import re
import signal

import pytest

from support import (
    AUXFED,
    FASHION_MNIST,
    ROOT,
    records,
    require,
    rounds_done,
    same_bits,
    tool,
    wait_for,
    weights,
)

pytestmark = pytest.mark.ray


@pytest.mark.slow
def test_the_demo_learns_on_loopback_alone_and_leaves_nothing(processes, tmp_path):
    work, home, scratch = (tmp_path / name for name in ("déjà vu", "home", "t" * 100))
    for folder in (work, home, scratch):
        folder.mkdir()
    for name in ("client.py", "server.py"):
        (work / name).write_text("raise SystemExit('the user has modules of these names')")
    trace = [tool("strace"), "-f", "--seccomp-bpf", "-qq", "-o", tmp_path / "trace"]
    trace += ["-e", "trace=bind,connect,sendto,listen", "-yy"]
    environment = {"TMPDIR": str(scratch), "HOME": str(home)}
    assert processes.start([*trace, *AUXFED, "demo"], environment, cwd=work).wait() == 0

    (folder,) = (work / "runs").iterdir()
    assert records(folder)[-1]["test_accuracy"] >= 0.95
    assert (folder / "report.html").exists()
    calls = (tmp_path / "trace").read_text()
    reached = re.findall(r'(?:connect|sendto)\(.*(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls)
    listening = re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?([^\]]+?)\]?:\d+\]", calls)
    assert reached and listening
    for address in map(ipaddress.ip_address, {*reached, *listening}):
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
    assert not processes.family() and not (home / ".ray").exists()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signalled_run_leaves_no_process_and_resumes_exactly(number, processes, cli, tmp_path):
    settings = ["local.steps=2", "cohort.size=6", "monitor.report=false", "execution.workers=1"]
    settings += ["execution.backend=ray"]
    settings += ["algorithm.a=0.7", "model.args.hidden=[400]"]  # rows large enough to be shared
    out = tmp_path / "a"
    process = processes.start([*AUXFED, "run", "rounds=100000", *settings, "--out", out])
    wait_for(lambda: rounds_done(out) >= 5)
    assert any("ray::Actor" in " ".join(p.info["cmdline"] or ()) for p in processes.family())
    assert cli("resume", out) == (2, f"error: {out}: another process is running this run\n")
    # A terminal sends Ctrl-C to the whole group, and a scheduler signals the one process.
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    if number == signal.SIGKILL:
        assert process.wait() == -number
    else:
        assert process.wait() == 128 + number
        metadata = json.loads((out / "run.json").read_text())
        assert (metadata["status"], metadata["round"]) == ("stopped", rounds_done(out))
        assert "Traceback" not in processes.log(process).read_text()
    # After kill -9, Ray's two idle agents spend a minute trying to report it before they go.
    spared = "Agent" if number == signal.SIGKILL else "nothing"
    wait_for(lambda: all(spared in " ".join(p.info["cmdline"] or ()) for p in processes.family()))

    rest = f"rounds={rounds_done(out) + 3}", "execution.backend=inline"
    assert cli("resume", out, *rest)[0] == cli("run", *settings, *rest, "--out", "b")[0] == 0
    assert same_bits(weights(out), weights("b"))


@pytest.mark.slow
def test_the_cross_device_config_learns_fashion_mnist(cli, tmp_path):
    require(FASHION_MNIST.exists(), "Fashion-MNIST")
    config = ROOT / "configs/cross-device.yaml"
    settings = f"data.path={FASHION_MNIST}", "rounds=60", "evaluation.every=60"
    assert cli("run", config, *settings, "execution.workers=1", "--out", "a")[0] == 0
    assert json.loads((tmp_path / "a/run.json").read_text())["engine"] == "batched"
    assert records(tmp_path / "a")[-1]["test_accuracy"] >= 0.82
