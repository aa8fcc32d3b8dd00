"""A round on other topologies, and under secure aggregation, as a multiple of the star's.

All 1,000 clients take part in every round. The cases take turns, and each figure is a median.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import run, table

COMMON = "rounds=7 evaluation.every=7 data.source=fashion_mnist partition.kind=shards"
COMMON += " partition.clients=1000 algorithm.name=fedavg monitor.report=false execution.device=cpu"
JOBS = {
    "784-64-10, 5 steps of 16": "model.name=mlp model.args.hidden=[64] local.steps=5"
    " local.batch_size=16",
    "784-200-200-10, 10 steps of 32": "model.name=mlp model.args.hidden=[200,200]",
}
CASES = {
    "star": "",
    "ring": "topology=ring",
    "torus": "topology=torus",
    "ten groups": "topology=hierarchy topology.groups=10 topology.every=2",
    "secure": "aggregation.secure=true",
}


def seconds_a_round(*words):
    with tempfile.TemporaryDirectory() as out:
        run(sys.executable, "-m", "auxfed", "run", *" ".join(words).split(), "--out", out)
        lines = Path(out, "metrics.jsonl").read_text().splitlines()
    return statistics.median(json.loads(line)["seconds"] for line in lines[2:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as data.path=FOLDER")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cases", type=int, default=len(CASES), help="how many, from the first")
    args, rows = parser.parse_args(), []
    cases = dict([*CASES.items()][: args.cases])
    for name, job in JOBS.items():
        repeats = [
            [seconds_a_round(COMMON, job, case, *args.overrides) for case in cases.values()]
            for _ in range(args.repeats)
        ]
        star, *others = map(statistics.median, zip(*repeats, strict=True))
        rows.append([name, f"{star:.2f} s", *(f"{each / star:.1f}×" for each in others)])
    table("A round with 1,000 clients", ["", *cases], rows)


if __name__ == "__main__":
    main()
