"""Times auxfed beside Flower, pfl, BlazeFL and a bare loop, and prints Markdown tables.

Each peer is installed into an environment of its own under .peers/, which borrows this one's
torch. The runs are interleaved, so a busy spell on the machine falls on all of them, and each gets
a network that has only loopback, since the peers listen on every interface. Linux only.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import time
import venv
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).resolve().parent
JOBS = ["linear", "mlp", "cnn", "resnet", "lstm", "transformer"]
INSTALLS = {
    "flower": [["flwr[simulation]==1.42.0"]],
    "pfl": [["pfl==0.6.0"]],
    # Its next version needs Python 3.14.
    "blazefl": [["tqdm"], ["--no-deps", "--ignore-requires-python", "blazefl==2.0.3"]],
}
FORMS = {
    "per_client, a = 1": "algorithm.a=1",
    "per_client, a = 0.7": "algorithm.a=0.7",
    "shared": "algorithm.form=shared",
}
HALVES = "cnn, chunk_size 5"  # one chunk for each of the two workers


def peer_python(name):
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


def contenders(job, peers):
    """For each column: the interpreter, the script and its extra arguments."""
    commands = {"auxfed": [sys.executable, "auxfed_run.py"]}
    commands |= {peer: [peer_python(peer), f"{peer}_fedavg.py"] for peer in peers}
    commands["bare loop"] = [sys.executable, "bare_fedavg.py"]
    if job in ("mlp", "cnn"):
        for name, settings in FORMS.items():
            commands[name] = [*commands["auxfed"], "algorithm.name=auxmom", *settings.split()]
    if job == "cnn":
        commands[HALVES] = [*commands["auxfed"], "execution.chunk_size=5"]
    return commands


def measure(python, script, *arguments):
    isolate = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c"]
    command = [*isolate, 'ip link set lo up && exec "$@"', "sh", python, script, *arguments]
    done = subprocess.run(command, cwd=HERE / "simulators", capture_output=True, text=True)
    if done.returncode:
        print(f"{script} {arguments[0]} failed:\n{done.stderr[-1500:]}", file=sys.stderr)
        return None
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"peer"')))


def help_seconds():
    def once():
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "auxfed", "--help"], check=True, capture_output=True)
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(5))


def table(title, header, rows):
    print(f"\n{title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |")


def report(results, jobs, peers):
    def median(job, name, key):
        values = [run[key] for run in results[job, name] if run]
        return statistics.median(values) if values else float("nan")

    names = ["auxfed", *peers, "bare loop"]
    rows = []
    for job, variant in (key for key in results if key[1] in ("auxfed", HALVES)):
        times = [1000 * median(job, name, "s_per_round") for name in [variant, *names[1:]]]
        ratio = min(t for t in times[1:] if t > 0) / times[0]
        label = job if variant == "auxfed" else variant
        rows.append([label, *(f"{t:.0f}" for t in times), f"{ratio:.2f}×"])
    table("Milliseconds a round", ["job", *names, "against the fastest"], rows)
    for title, key, form in [
        ("Test accuracy", "accuracy", ".3f"),
        ("Seconds from start to the first finished round", "first_round_done_s", ".1f"),
        ("Peak memory of all processes, MiB of PSS", "peak_pss_mib", ".0f"),
    ]:
        rows = [[job, *(f"{median(job, name, key):{form}}" for name in names)] for job in jobs]
        table(title, ["job", *names], rows)
    rows = []
    for job in (job for job in jobs if (job, "shared") in results):
        base, *times = (median(job, name, "s_per_round") for name in ["auxfed", *FORMS])
        rows.append([job, *(f"{1000 * t:.0f} ({t / base:.2f}×)" for t in times)])
    table("AuxMOM, milliseconds a round (against auxfed's FedAvg)", ["job", *FORMS], rows)
    print(f"\nauxfed --help: {help_seconds():.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--peers", nargs="*", choices=INSTALLS, default=list(INSTALLS))
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--passes", type=int, default=3)
    args = parser.parse_args()
    results = defaultdict(list)
    for _ in range(args.passes):
        for job in args.jobs:
            for name, (python, script, *extra) in contenders(job, args.peers).items():
                results[job, name].append(measure(python, script, job, str(args.rounds), *extra))
                print(name, results[job, name][-1], file=sys.stderr)
    report(results, args.jobs, args.peers)
    sys.exit(any(run is None for runs in results.values() for run in runs))


if __name__ == "__main__":
    main()
