"""Times one Flower app under `auxfed flower` and under Flower's own runtime. Linux only.

Flower gets a worker for each of two cores, and auxfed has its defaults.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict

from measuring import measure, peer_python, table

CLIENTS = {"mlp": 1000, "cnn": 100}
FIGURES = {
    "s_per_round": ("ms a round", 1000),
    "whole_s": ("seconds in all", 1),
    "peak_mib": ("peak MiB", 1),
}


def under_flower(job, rounds):
    return measure(peer_python("flower"), "flower_fedavg.py", job, str(rounds), "--nodes=clients")


def under_auxfed(job, rounds, *overrides):
    with tempfile.TemporaryDirectory() as out:
        words = [f"--clients={CLIENTS[job]}", f"--out={out}", f"workload={job}", f"rounds={rounds}"]
        return measure(sys.executable, "-m", "auxfed", "flower", ".", *words, *overrides)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for auxfed, such as execution.backend=inline")
    parser.add_argument("--jobs", nargs="*", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--passes", type=int, default=3)
    args, runs = parser.parse_args(), defaultdict(list)
    for _ in range(args.passes):
        for job in args.jobs:
            runs[job, "Flower"].append(under_flower(job, args.rounds))
            runs[job, "auxfed"].append(under_auxfed(job, args.rounds, *args.overrides))
            print(runs[job, "Flower"][-1], runs[job, "auxfed"][-1], sep="\n", file=sys.stderr)
    rows = []
    for job in args.jobs:
        for key, (name, scale) in FIGURES.items():
            theirs, ours = (
                scale * statistics.median(run[key] for run in runs[job, runtime])
                for runtime in ("Flower", "auxfed")
            )
            rows.append([job, name, f"{theirs:,.0f}", f"{ours:,.0f}", f"{theirs / ours:.2f}×"])
    table(f"{args.rounds} rounds", ["", "", "Flower", "auxfed", "ratio"], rows)


if __name__ == "__main__":
    main()
