"""How a round's time and memory grow with the population, the cohort and the model.

Each case runs in a process of its own, and the cases are interleaved.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from measuring import table

BASE = (
    "data.source=synthetic data.args.examples=50 data.normalize=false model.args.hidden=[200] "
    "local.steps=5 local.batch_size=10 algorithm.probe_batch_size=10 evaluation.every=10000 "
    "execution.workers=2 execution.device=cpu algorithm.a=0.7 monitor.report=false"
)
SMALL = "rounds=30 partition.clients=1000 cohort.size=100"
HUGE = "rounds=30 partition.clients=1000000 cohort.size=100"
# About as many weights as ResNet-18, and one step, so that moving them is what takes the time.
HEAVY = "rounds=6 partition.clients=8 model.args.hidden=[3300,3300] local.steps=1 local.lr=0.001"
CASES = {
    "per_client, 1,000 clients": SMALL,
    "per_client, 1,000,000 clients": HUGE,
    "per_client, 1,000,000 clients, 600 rounds": f"{HUGE} rounds=600",
    "shared, 1,000 clients": f"{SMALL} algorithm.form=shared",
    "shared, 1,000,000 clients": f"{HUGE} algorithm.form=shared",
    "shared, 1,000,000 clients, cohort 1,000": f"{HUGE} algorithm.form=shared cohort.size=1000",
    "shared, 1,000,000 clients, 600 rounds": f"{HUGE} algorithm.form=shared rounds=600",
    "per_client, 45 MB model, cohort 8": HEAVY,
    "shared, 45 MB model, cohort 8": f"{HEAVY} algorithm.form=shared",
}


def measure(words):
    import psutil

    from auxfed import Experiment, simulate

    cpu, memory, me = [], [], psutil.Process()

    def round_done(record):
        cpu.append(time.process_time())
        if record["round"] == experiment.rounds:
            memory.extend(p.memory_full_info().pss for p in [me, *me.children(recursive=True)])
            files = Path("/proc/self/fd").iterdir()  # clients' shared rows are in no one's PSS
            rows = [file for file in files if "memfd:auxfed" in str(file.resolve())]
            memory.extend(512 * file.stat().st_blocks for file in rows)

    experiment = Experiment().override(f"{BASE} {words}".split())
    with tempfile.TemporaryDirectory() as out:
        history = simulate(experiment, out, callbacks=[round_done], progress=False).history
        saving = json.loads(Path(out, "run.json").read_text())["checkpoint_seconds"]
    return [
        1000 * statistics.median(record["seconds"] for record in history[2:]),
        1000 * statistics.median(b - a for a, b in pairwise(cpu[1:])),
        sum(memory) / 2**20,
        100 * saving / sum(record["seconds"] for record in history),
    ]


def main(passes):
    results = {name: [] for name in CASES}
    for _ in range(passes):
        for name, words in CASES.items():
            printed = subprocess.check_output([sys.executable, __file__, "--case", words])
            results[name].append(json.loads(printed.splitlines()[-1]))
    rows = [
        [name, *(f"{statistics.median(column):,.1f}" for column in zip(*runs, strict=True))]
        for name, runs in results.items()
    ]
    header = [
        "ms a round",
        "this process's CPU",
        "MiB at the end",
        "checkpoints, % of rounds",
    ]
    table("AuxMOM", ["", *header], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--case"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 3)
