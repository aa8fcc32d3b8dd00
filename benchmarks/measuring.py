"""Running the benchmarks' programs: each in a network that has only loopback, with no cache."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
SIMULATORS = HERE / "simulators"
INSTALLS = {
    "flower": [["flwr[simulation]==1.42.0"]],
    "pfl": [["pfl==0.6.0"]],
    # Its next version needs Python 3.14.
    "blazefl": [["tqdm"], ["--no-deps", "--ignore-requires-python", "blazefl==2.0.3"]],
    "appfl": [["appfl==1.12.0"]],
}


def peer_python(name):
    """Installs a peer into an environment of its own, which borrows this one's torch."""
    home = HERE / ".peers" / name
    python, ready = home / "bin" / "python", home / ".installed"
    if not ready.exists():
        venv.create(home, with_pip=True, clear=True)
        own = Path(sysconfig.get_path("purelib", vars={"base": home}))
        (own / "torch.pth").write_text(sysconfig.get_path("purelib"))
        for arguments in INSTALLS[name]:
            subprocess.run([python, "-m", "pip", "install", "-q", *arguments], check=True)
        ready.touch()
    return python


def release(revision):
    """Returns the environment in which auxfed is that of a git revision."""
    home = HERE / ".peers" / f"auxfed-{revision}"
    if not home.exists():
        tar = subprocess.check_output(["git", "archive", revision], cwd=HERE.parent)
        home.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", home], input=tar, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", home], check=True)
    folders = (home / name for name in ("", "client", "common", "server"))
    return {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def job_file(job, rounds, folder):
    """Writes one of the simulators' jobs as an experiment file."""
    file = folder / f"{job}-{rounds}.yaml"
    if not file.exists():
        command = [sys.executable, "auxfed_run.py", job, str(rounds), f"--write={file}"]
        subprocess.run(command, cwd=SIMULATORS, check=True)
    return file


def isolated(*command):
    isolate = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c"]
    return [*isolate, 'ip link set lo up && exec "$@"', "sh", *command]


@contextmanager
def cold():
    """Gives an environment with an empty cache of kernels."""
    with tempfile.TemporaryDirectory() as cache:
        yield os.environ | {"AUXFED_KERNEL_CACHE": cache}


def run(*command, cwd=SIMULATORS, env=None):
    """Returns what it printed and the seconds that it took, or raises."""
    with cold() as environment:
        env, started = environment | (env or {}), time.perf_counter()
        done = subprocess.run(isolated(*command), capture_output=True, text=True, cwd=cwd, env=env)
        seconds = time.perf_counter() - started
    if done.returncode:
        raise RuntimeError(f"{command[1:]} failed:\n{done.stderr[-1500:]}")
    return done.stdout, seconds


def seconds_of(*command, **options):
    return run(*command, **options)[1]


def measure(*command):
    """Returns the figures of one of the simulators' scripts."""
    printed, seconds = run(*command)
    line = next(line for line in printed.splitlines() if line.startswith('{"peer"'))
    return json.loads(line) | {"whole_s": round(seconds, 1)}


def measure_command(file):
    with tempfile.TemporaryDirectory() as out:
        seconds = seconds_of(sys.executable, "-m", "auxfed", "run", file, "--out", out)
    return {"whole_s": round(seconds, 1)}


def table(title, header, rows):
    print(f"\n{title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |", flush=True)
