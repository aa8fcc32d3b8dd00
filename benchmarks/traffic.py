"""The bytes that reach the coordinator of a real Ray cluster, with a model of 45 MB.

A head and four nodes run on this machine, each with an object store of its own, so whatever passes
between them goes through TCP. The figures are the kernel's counts for the sockets of the head's
processes. It needs Linux's `ss`, and runs itself in a network that has only loopback.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import psutil
from measuring import table

NODES, ADDRESS = 4, "127.0.0.1:6379"
BASE = (
    "data.source=synthetic data.args.examples=20 data.normalize=false rounds=5 local.steps=1 "
    "model.args.hidden=[3300,3300] local.batch_size=4 local.lr=0.001 algorithm.probe_batch_size=4 "
    f"evaluation.every=99 execution.address={ADDRESS} execution.device=cpu monitor.report=false "
    "execution.chunk_size=1 checkpoint.every_seconds=9999 algorithm.a=0.7"
)
FEW = "partition.clients=8 execution.workers=4"
CASES = {
    "FedAvg, 8 clients, 4 workers": f"algorithm.name=fedavg {FEW}",
    "FedAvg, 32 clients, 8 workers": "algorithm.name=fedavg partition.clients=32",
    "AuxMOM, 8 clients, 4 workers": FEW,
    "AuxMOM, 16 of 24 clients, 8 workers": "partition.clients=24 cohort.size=16",
}


def traffic(processes):
    """Returns the bytes that these processes' open connections to others have received and sent."""
    listing = subprocess.check_output(["ss", "-tinpOH"], text=True)
    lines = [
        (line, int(m[1])) for line in listing.splitlines() if (m := re.search(r"pid=(\d+)", line))
    ]
    own = [line for line, pid in lines if pid in {process.pid for process in processes}]
    ends = {line.split()[3] for line in own}
    outward = [line for line in own if line.split()[4] not in ends]
    kinds = "bytes_received", "bytes_acked"
    return [sum(int(n) for line in outward for n in re.findall(rf"{k}:(\d+)", line)) for k in kinds]


def measure(head, words):
    """Returns a round's megabytes in and out, and those that come in for a checkpoint."""
    from auxfed import Experiment, simulate

    def round_done(record):
        counts.append(traffic([psutil.Process(), *psutil.Process(head).children(recursive=True)]))

    counts, experiment = [], Experiment().override(f"{BASE} {words}".split())
    with tempfile.TemporaryDirectory() as out:
        simulate(experiment, out, callbacks=[round_done], progress=False)
        round_done(None)
    each = [[b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(counts)]
    rounds = [statistics.median(column) for column in zip(*each[1:-2], strict=True)]
    return [count / 1e6 for count in (*rounds, max(0, each[-1][0]))]


def start_node(stack, log, *options):
    ray = Path(sys.executable).with_name("ray")
    words = [ray, "start", "--block", "--object-store-memory=1500000000", *options]
    node = psutil.Popen(words, stdout=stack.enter_context(log.open("w")), stderr=subprocess.STDOUT)

    def end():
        for process in [*node.children(recursive=True), node]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    stack.callback(end)
    while "runtime started" not in log.read_text():
        if node.poll() is not None:
            sys.exit(log.read_text())
        time.sleep(0.2)
    return node


def main():
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds where it is
        os.environ.update(HOME=str(home), RAY_TMPDIR=str(home), PYTHONUNBUFFERED="1")
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token")
        os.environ.update(RAY_AUTH_TOKEN=os.urandom(16).hex())
        head = start_node(
            stack, home / "head", "--head", "--num-cpus=0", "--include-dashboard=false"
        )
        for number in range(NODES):
            port = f"--dashboard-agent-listen-port={52400 + number}"
            start_node(stack, home / f"node{number}", f"--address={ADDRESS}", "--num-cpus=2", port)
        rows = []
        for name, words in CASES.items():
            printed = subprocess.check_output([sys.executable, __file__, str(head.pid), words])
            rows.append([name, *(f"{n:,.0f}" for n in json.loads(printed.splitlines()[-1]))])
    table("Megabytes at the head", ["", "in, a round", "out, a round", "in, a checkpoint"], rows)


if __name__ == "__main__":
    if sys.argv[2:]:
        print(json.dumps(measure(int(sys.argv[1]), sys.argv[2])))
    elif sys.argv[1:]:
        main()
    else:
        isolate = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c"]
        script = 'ip link set lo up && exec "$@"'
        sys.exit(subprocess.call([*isolate, script, "sh", sys.executable, __file__, "isolated"]))
