"""Times whole commands, from their start to their exit: a default run, the demo and two sweeps."""

import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from measuring import SIMULATORS, job_file, peer_python, seconds_of, table

DEMO = Path(__file__).resolve().parent.parent / "server/auxfed/templates/demo.yaml"
STEP_SIZES, SEEDS = "0.003,0.01,0.02,0.03,0.05,0.1,0.2,0.3", "0,1,2"
SWEEP = f"local.lr={STEP_SIZES}", f"seed={SEEDS}"
AUXFED = sys.executable, "-m", "auxfed"
TORCH = "python -c 'import torch'"
NAMES = ["run", "demo", "digits_sweep", "lenet_sweep"]


def commands(folder):
    """The digits' sweep is the demo's experiment, on the default backend."""
    digits = folder / "digits.yaml"
    digits.write_text(DEMO.read_text().replace("execution: {backend: ray}", ""))
    return {
        "run": lambda: ["run"],
        "demo": lambda: ["demo"],
        "digits_sweep": lambda: ["sweep", digits, *SWEEP],
        "lenet_sweep": lambda: ["sweep", job_file("cnn", 12, folder), *SWEEP],
    }


def report(names, versions, peers, passes):
    """`versions` has the environment of this checkout, and of any release to time sweeps in."""
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        known = commands(Path(scratch))
        for name in names * passes:
            times[name, TORCH].append(seconds_of(sys.executable, "-c", "import torch"))
            compared = versions if name.endswith("sweep") else {"auxfed": {}}
            for version, environment in compared.items():
                with tempfile.TemporaryDirectory() as out:
                    command = *AUXFED, *known[name](), "--out", Path(out, "out")
                    times[name, version].append(seconds_of(*command, cwd=out, env=environment))
            if name == "lenet_sweep" and "pfl" in peers:
                trials = f"--step-sizes={STEP_SIZES}", f"--seeds={SEEDS}"
                command = peer_python("pfl"), SIMULATORS / "pfl_fedavg.py", "cnn", "12", *trials
                times[name, "pfl, one by one"].append(seconds_of(*command))
    columns = [*dict.fromkeys(column for _, column in times)]
    median = {key: statistics.median(each) for key, each in times.items()}
    rows = [
        [
            name,
            *(f"{median[name, c]:.1f}" if (name, c) in median else "" for c in columns),
            f"{median[name, 'auxfed'] / median[name, TORCH]:.1f}×",
        ]
        for name in names
    ]
    table("Seconds for a command", ["", *columns, "against importing torch"], rows)
