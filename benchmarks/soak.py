"""Kills a run's workers and its coordinator at random, and compares it with an undisturbed run.

The model has BatchNorm, dropout and augmentation, the clients have state, and every round is
checkpointed, so that kills land in writes too.
"""

import argparse
import contextlib
import hashlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

EXPERIMENT = Path(__file__).resolve().parent.parent / "examples/own_cnn/experiment.yaml"
SETTINGS = [
    "algorithm.a=0.5",
    "model.args.width=32",  # so that sums and rows are large enough to stay with the workers
    "local.steps=2",
    "local.lr=0.01",
    "execution.chunk_size=1",
    "execution.kernels=256-bit",
    "execution.backend=ray",
    "execution.workers=2",
    "execution.device=cpu",
    "checkpoint.every_seconds=0",
    "monitor.report=false",
]


def start(out, *overrides):
    words = [sys.executable, "-m", "auxfed", "run", EXPERIMENT, *SETTINGS, *overrides]
    with out.with_suffix(".log").open("a") as log:
        return psutil.Popen(
            [*words, "--out", out, "--resume"], stdout=log, stderr=subprocess.STDOUT
        )


def records(out):
    file = out / "metrics.jsonl"
    return file.read_bytes().split(b"\n")[:-1] if file.exists() else []


def await_round(process, out):
    goal = len(records(out)) + 1
    while len(records(out)) < goal:
        if process.poll() is not None:
            sys.exit(f"The run ended by itself:\n{out.with_suffix('.log').read_text()[-2000:]}")
        time.sleep(0.02)


def workers(process):
    found = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "ray::Actor" in " ".join(child.cmdline()):
                found.append(child)
    return found


def survivors(processes):
    _, left = psutil.wait_procs(processes, timeout=120)
    return sum(process.status() != psutil.STATUS_ZOMBIE for process in left)


def hashes(out):
    untimed = [{k: v for k, v in json.loads(r).items() if "seconds" not in k} for r in records(out)]
    contents = (out / "model.safetensors").read_bytes(), json.dumps(untimed).encode()
    return [hashlib.sha256(content).hexdigest()[:16] for content in contents]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("settings", nargs="*", help="more of them, as key=value")
    args = parser.parse_args()
    SETTINGS.extend(args.settings)
    rng, kills, orphans = random.Random(args.seed), Counter(), []
    with tempfile.TemporaryDirectory() as scratch:
        disturbed, calm = Path(scratch, "disturbed"), Path(scratch, "calm")
        process = start(disturbed, "rounds=1000000")
        try:
            while kills.total() < args.kills:
                await_round(process, disturbed)
                time.sleep(rng.uniform(0, 0.3))
                victim, pick = "coordinator" if rng.random() < 0.25 else "worker", rng.random()
                if victim == "coordinator":
                    orphans += process.children(recursive=True)
                    process.kill()
                    process.wait()
                    process = start(disturbed, "rounds=1000000")
                else:
                    while not (running := workers(process)):
                        await_round(process, disturbed)
                    running[int(pick * len(running))].kill()
                kills[victim] += 1
                print(f"{dict(kills)} by round {len(records(disturbed))}", file=sys.stderr)
            await_round(process, disturbed)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
            process.wait()
        rounds = f"rounds={len(records(disturbed)) // 5 * 5 + 10}"
        start(disturbed, rounds).wait()
        start(calm, rounds, "execution.backend=inline").wait()
        left = survivors(orphans)
        print(f"Killed {dict(kills)} over {rounds}; {left} processes were left behind.")
        print(f"Weights and records, disturbed on Ray: {hashes(disturbed)}")
        print(f"Weights and records, undisturbed inline: {hashes(calm)}")
        sys.exit(hashes(disturbed) != hashes(calm) or left > 0)


if __name__ == "__main__":
    main()
