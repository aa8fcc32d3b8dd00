"""How many copies of a large model the coordinator holds, with CPU actors under AdamW. Linux only.

Each figure is the peak over a whole run, less that of the same run with a tiny model.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import isolated, release, table

WIDTH = 4000
WEIGHTS = WIDTH * (WIDTH + 72) + 10
COMMON = "rounds=4 data.source=synthetic data.args.examples=20 data.args.features=60"
COMMON += " data.normalize=false local.optimizer=adamw local.state=keep local.lr=0.001"
COMMON += " local.steps=2 local.batch_size=4 algorithm.name=fedavg monitor.report=false"
COMMON += " checkpoint.every_seconds=0 execution.backend=ray execution.device=cpu"
CASES = {
    "8 clients on 8 workers": "data.args.clients=8 execution.workers=8",
    "4 clients on 4 workers": "data.args.clients=4 execution.workers=4",
    "16 clients on 2 workers": "data.args.clients=16 execution.workers=2",
    "8 on 8, with Nesterov's outer step": "data.args.clients=8 execution.workers=8"
    " outer.optimizer=nesterov",
}


def peaks(words, width, environment):
    """Returns the coordinator's most private and most resident bytes, and the run's seconds."""
    found, started = dict.fromkeys(("RssAnon", "VmHWM"), 0), time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "auxfed", "run", *COMMON.split(), *words.split()]
        command += [f"model.args.hidden=[{width},{width}]", "model.name=mlp", "--out", out]
        process = subprocess.Popen(
            isolated(*command), cwd=out, env=os.environ | environment, stdout=subprocess.DEVNULL
        )
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if (name := line.partition(":")[0]) in found:
                    found[name] = max(found[name], 1024 * int(line.split()[1]))
            time.sleep(0.003)
    if process.returncode:
        raise RuntimeError(f"{words} failed")
    return *found.values(), time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=len(CASES), help="how many, from the first")
    parser.add_argument("--release", help="a git revision of auxfed to measure instead")
    args, rows = parser.parse_args(), []
    environment = release(args.release) if args.release else {}
    *floors, _ = peaks("data.args.clients=2 execution.workers=2", 4, environment)
    for name, words in [*CASES.items()][: args.cases]:
        *sizes, seconds = peaks(words, WIDTH, environment)
        copies = ((size - floor) / (4 * WEIGHTS) for size, floor in zip(sizes, floors, strict=True))
        rows.append([name, *(f"{count:.1f}" for count in copies), f"{seconds:.0f}"])
    header = ["", "its own memory", "with the shared pages that it has touched", "seconds"]
    table(f"Copies of {WEIGHTS / 1e6:.0f} million weights", header, rows)


if __name__ == "__main__":
    main()
