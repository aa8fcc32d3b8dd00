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
import tempfile
import time
import venv
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).resolve().parent
JOBS = ["linear", "mlp", "cnn", "resnet", "lstm", "wide_cnn", "transformer"]
INSTALLS = {
    "flower": [["flwr[simulation]==1.42.0"]],
    "pfl": [["pfl==0.6.0"]],
    # Its next version needs Python 3.14.
    "blazefl": [["tqdm"], ["--no-deps", "--ignore-requires-python", "blazefl==2.0.3"]],
    "appfl": [["appfl==1.12.0"]],
}
FEDAVG_PEERS = ["flower", "pfl", "blazefl"]
AUXMOM = "algorithm.name=auxmom"
CLIENT_CLIP = 0.1
NOISE = "privacy.noise_multiplier=1"
EXAMPLES = "privacy.level=example privacy.clip=1 cohort.sampling=uniform"
AT_WORK, BUFFER = 100, 10
FEDBUFF = f"asynchrony.concurrency={AT_WORK} asynchrony.buffer={BUFFER} cohort.size=all"
VARIANTS = {
    "AuxMOM, a = 1": (f"{AUXMOM} algorithm.a=1", ["mlp", "cnn"]),
    "AuxMOM, a = 0.7": (f"{AUXMOM} algorithm.a=0.7", ["mlp", "cnn"]),
    "AuxMOM, shared": (f"{AUXMOM} algorithm.form=shared", ["mlp", "cnn"]),
    "AuxMOM, local.lr: auto": (f"{AUXMOM} local.lr=auto", ["mlp", "cnn"]),
    "asynchrony": (f"{FEDBUFF} system.examples_per_second=100", ["mlp"]),
    "cohorts as small as that buffer": (f"cohort.size={BUFFER}", ["mlp"]),
    "a metrics port": ("monitor.metrics_port=9100 monitor.linger_seconds=0", ["mlp", "cnn"]),
    "PyTorch's kernels": ("execution.kernels=pytorch", ["mlp", "cnn"]),
    "client-level privacy": (f"{NOISE} privacy.clip={CLIENT_CLIP}", ["mlp"]),
    "example-level privacy": (f"{NOISE} {EXAMPLES}", ["mlp"]),
    "bfloat16": ("execution.precision=bfloat16", ["mlp"]),
}
"""Other settings of auxfed, and the jobs on which they are timed."""
VARIANT_PEERS = {
    "client-level privacy": {"pfl": ["pfl_fedavg.py", f"--clip={CLIENT_CLIP}"]},
    "example-level privacy": {
        "Opacus": ["opacus_fedavg.py", "--mode=hooks"],
        "Opacus, ghost clipping": ["opacus_fedavg.py", "--mode=ghost"],
    },
    "asynchrony": {"appfl": ["appfl_fedbuff.py", f"--concurrency={AT_WORK}", f"--buffer={BUFFER}"]},
}
"""What those of the variants are compared with."""
WHOLE = "linear, evaluated in every round"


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


def runs(jobs, peers, rounds, variants):
    """Gives each run's row, its column and its command."""
    scripts = {"auxfed": [sys.executable, "auxfed_run.py"]}
    scripts |= {p: [peer_python(p), f"{p}_fedavg.py"] for p in peers if p in FEDAVG_PEERS}
    scripts["bare loop"] = [sys.executable, "bare_fedavg.py"]
    for job in jobs:
        for name, (settings, variant_jobs) in VARIANTS.items():
            if job in variant_jobs and name in variants:
                yield job, name, [*scripts["auxfed"], job, str(rounds), *settings.split()]
                for peer, script in VARIANT_PEERS.get(name, {}).items():
                    if peer in peers or peer not in INSTALLS:
                        python = peer_python(peer) if peer in peers else sys.executable
                        yield job, (name, peer), [python, *script, job, str(rounds)]
        for name, script in scripts.items():
            yield job, name, [*script, job, str(rounds)]
    for name, script in scripts.items() if "linear" in jobs else ():
        yield WHOLE, name, [*script, "linear", str(4 * rounds), "--evaluate"]


def measure(*command):
    """auxfed starts without a cache, so its first round includes compiling."""
    isolate = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c"]
    isolated = [*isolate, 'ip link set lo up && exec "$@"', "sh", *command]
    with tempfile.TemporaryDirectory() as cache:
        options = {"cwd": HERE / "simulators", "env": os.environ | {"AUXFED_KERNEL_CACHE": cache}}
        started = time.perf_counter()
        done = subprocess.run(isolated, capture_output=True, text=True, **options)
    if done.returncode:
        print(f"{command[1:]} failed:\n{done.stderr[-1500:]}", file=sys.stderr)
        return None
    line = next(line for line in done.stdout.splitlines() if line.startswith('{"peer"'))
    return json.loads(line) | {"whole_s": round(time.perf_counter() - started, 1)}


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


def report(results, jobs, peers, machine):
    def median(job, name, key="s_per_round"):
        values = [run[key] for run in results[job, name] if run]
        return statistics.median(values) if values else float("nan")

    names, timed = ["auxfed", *peers, "bare loop"], [*jobs, *[WHOLE] * ("linear" in jobs)]
    rows = []
    for job in timed:
        times = [median(job, name) for name in names]
        ratio = min(t for t in times[1:] if t > 0) / times[0]
        share = f"{machine[job] / times[0] / (2 * machine['rate']):.0%}" if job in jobs else ""
        rows.append([job, *(f"{1000 * t:.0f}" for t in times), f"{ratio:.1f}×", share])
    header = ["job", *names, "against the fastest", "share of the product rate"]
    table(f"Milliseconds a round. A core multiplies {machine['rate'] / 1e9:.0f} G/s", header, rows)
    for title, key, form in [
        ("Test loss", "loss", ".4f"),
        ("Seconds from the start to the first round's end", "first_round_done_s", ".1f"),
        ("Seconds from start to finish", "whole_s", ".1f"),
        ("Peak memory of all processes, MiB of PSS", "peak_pss_mib", ".0f"),
    ]:
        rows = [[job, *(f"{median(job, name, key):{form}}" for name in names)] for job in timed]
        table(title, ["job", *names], rows)
    rows = [
        [
            job,
            name,
            f"{1000 * median(job, name):.0f}",
            f"{median(job, name) / median(job, 'auxfed'):.2f}×",
        ]
        for job, name in list(results)
        if name in VARIANTS
    ]
    table("Other settings", ["job", "with", "ms a round", "against auxfed's FedAvg"], rows)
    rows = [
        [
            job,
            *name,
            *(f"{1000 * median(job, n):.0f}" for n in (name[0], name)),
            f"{median(job, name) / median(job, name[0]):.1f}×",
        ]
        for job, name in list(results)
        if isinstance(name, tuple)
    ]
    table("Beside peers", ["job", "with", "peer", "auxfed's ms", "the peer's ms", "ratio"], rows)
    print(f"\nauxfed --help: {help_seconds():.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--peers", nargs="*", choices=INSTALLS, default=list(INSTALLS))
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--passes", type=int, default=3)
    args = parser.parse_args()
    results = defaultdict(list)
    for _ in range(args.passes):
        for job, name, command in runs(args.jobs, args.peers, args.rounds, args.variants):
            results[job, name].append(measure(*command))
            print(name, results[job, name][-1], file=sys.stderr)
    peers = [peer for peer in args.peers if peer in FEDAVG_PEERS]
    report(results, args.jobs, peers, measure(sys.executable, "arithmetic.py"))
    sys.exit(any(run is None for each in results.values() for run in each))


if __name__ == "__main__":
    main()
