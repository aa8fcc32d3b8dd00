"""Compares auxfed with itself: with other settings, and with an earlier revision.

These ratios are small, and a shared machine's speed drifts by more. So the runs are alive together
and take turns, a round each, and a ratio is the median over those turns.
"""

import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack

from measuring import SIMULATORS, cold, isolated, table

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


def in_turns(job, rounds, contenders):
    """Returns the seconds of each one's rounds, from the third. Each is (settings, environment)."""
    with ExitStack() as stack:
        runs, pipes = {}, {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        for name, (settings, environment) in contenders.items():
            script = sys.executable, "auxfed_run.py", "--turns", job, str(rounds + 1)
            command, env = isolated(*script, *settings.split()), stack.enter_context(cold())
            runs[name] = subprocess.Popen(command, cwd=SIMULATORS, env=env | environment, **pipes)
            stack.callback(runs[name].communicate)  # which lets it go on to its end
        for run in runs.values():
            run.stdout.readline()
        seconds = defaultdict(list)
        for name, run in [*runs.items()] * (rounds - 1):
            print(file=run.stdin, flush=True)
            seconds[name].append(float(run.stdout.readline()))
    return {name: each[1:] for name, each in seconds.items()}


def report(jobs, variants, release, rounds, passes):
    """`release` has the name and the environment of any earlier revision."""
    rows = []
    for job in jobs:
        own = {name: VARIANTS[name][0] for name in variants if job in VARIANTS[name][1]}
        for name, settings in (({"FedAvg": ""} if release else {}) | own).items():
            contenders = {"FedAvg": ("", {}), name: (settings, {})}
            contenders |= {revision: (settings, env) for revision, env in release.items()}
            each = [in_turns(job, rounds, contenders) for _ in range(passes)]
            times = {who: [s for one in each for s in one[who]] for who in contenders}
            pairs = [(name, "FedAvg"), *((revision, name) for revision in release)]
            ratios = (
                statistics.median(map(float.__truediv__, times[a], times[b])) for a, b in pairs
            )
            median = f"{1000 * statistics.median(times[name]):.0f}"
            rows.append([f"{job}, {name}", median, *(f"{ratio:.2f}×" for ratio in ratios)])
            print(*rows[-1], file=sys.stderr)
    header = ["", "ms a round", "FedAvg's rounds", *(f"speed against {r}" for r in release)]
    if rows:
        table("Runs that take turns", header, rows)
