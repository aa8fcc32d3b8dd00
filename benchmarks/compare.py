"""Times auxfed beside Flower, pfl, BlazeFL and a bare loop, and prints Markdown tables.

The runs are interleaved, so a busy spell on the machine falls on all of them. Linux only.
"""

import argparse
import math
import statistics
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import commands
from measuring import INSTALLS, job_file, measure, measure_command, peer_python, release, table

JOBS = ["linear", "mlp", "cnn", "resnet", "lstm", "wide_cnn", "transformer"]
RECIPES = ["mlp_momentum", "transformer_adamw", "cnn_augmented", "group_norm", "llama"]
FEDAVG_PEERS = ["flower", "pfl", "blazefl", "bare"]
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
EVALUATED = "linear, evaluated in every round"
COMMAND = "auxfed run"


def script(peer, *words):
    python = peer_python(peer) if peer in INSTALLS else sys.executable
    return partial(measure, python, *words)


def runs(args, versions, folder):
    """Gives each run's row, its column, and a function that measures it."""
    own = {
        name: partial(measure, sys.executable, "auxfed_run.py", env=environment)
        for name, environment in versions.items()
    }
    peers = {p: script(p, f"{p}_fedavg.py") for p in args.peers if p in FEDAVG_PEERS}
    rounds = str(args.rounds)
    for job in args.jobs:
        for name, (settings, variant_jobs) in VARIANTS.items():
            if job in variant_jobs and name in args.variants:
                for version, run in own.items():
                    yield (job, name), version, partial(run, job, rounds, *settings.split())
                for peer, words in VARIANT_PEERS.get(name, {}).items():
                    if peer in args.peers or peer not in INSTALLS:
                        yield (job, name), peer, script(peer, *words, job, rounds)
        for name, run in (own | peers).items():
            yield job, name, partial(run, job, rounds)
        if job in JOBS:
            yield job, COMMAND, partial(measure_command, job_file(job, rounds, folder))
        if job in JOBS and args.long:
            file = job_file(job, args.long, folder)
            yield (job, args.long), COMMAND, partial(measure_command, file)
            for name, run in peers.items():
                yield (job, args.long), name, partial(run, job, str(args.long))
    for name, run in (own | peers).items() if args.evaluated else ():
        yield EVALUATED, name, partial(run, "linear", str(4 * args.rounds), "--evaluate")


class Results:
    def __init__(self, peers):
        self.runs, self.peers = defaultdict(list), peers

    def median(self, row, column, key):
        values = [run[key] for run in self.runs.get((row, column), ()) if key in run]
        return statistics.median(values) if values else math.nan

    def lead(self, row, column, key):
        """Returns how many times as fast the column is as the fastest peer."""
        fastest = min((self.median(row, peer, key) for peer in self.peers), default=math.nan)
        return fastest / self.median(row, column, key)

    def show(self, title, rows, key, form, scale=1, **ratios):
        """Prints the medians, and for each of the `ratios` a function of the row."""
        measured = (c for (row, c), runs in self.runs.items() if row in rows and key in runs[0])
        columns, lines = [*dict.fromkeys(measured)], []
        for row in rows:
            cells = [f"{scale * self.median(row, column, key):{form}}" for column in columns]
            cells += [f"{ratio(row):.2f}×" for ratio in ratios.values()]
            name = row if isinstance(row, str) else ", ".join(map(str, row))
            lines.append([name, *("" if "nan" in cell else cell for cell in cells)])
        if rows:
            table(title, ["", *columns, *(name.replace("_", " ") for name in ratios)], lines)


def report(results, args, machine):
    def a_round(row, column="auxfed"):
        return results.median(row, column, "s_per_round")

    rows = [*args.jobs, *[EVALUATED] * args.evaluated]
    ratios = {"against_the_release": lambda row: a_round(row, args.release) / a_round(row)}
    ratios = ratios if args.release else {}
    results.show(
        f"Milliseconds a round. A core multiplies {machine['rate'] / 1e9:.0f} G/s",
        *(rows, "s_per_round", ".0f", 1000),
        against_the_fastest=partial(results.lead, column="auxfed", key="s_per_round"),
        of_the_product_rate=lambda r: machine.get(r, math.nan) / a_round(r) / (2 * machine["rate"]),
        **ratios,
    )
    results.show("Test loss", rows, "loss", ".4f")
    lead = partial(results.lead, column=COMMAND, key="whole_s")
    jobs = [job for job in args.jobs if job in JOBS]
    for rounds, some in {args.rounds: jobs, args.long: [(j, args.long) for j in jobs]}.items():
        if rounds and some:
            mean = math.prod(map(lead, some)) ** (1 / len(some))
            title = f"Seconds from start to finish, {rounds} rounds. The mean lead is {mean:.2f}×"
            results.show(title, some, "whole_s", ".1f", lead=lead)
    results.show("Peak MiB", rows, "peak_mib", ".0f")
    variants = [*dict.fromkeys(row for row, _ in results.runs if row[1] in VARIANTS)]
    results.show(
        "Milliseconds a round, with other settings",
        *(variants, "s_per_round", ".0f", 1000),
        against_FedAvg=lambda row: a_round(row) / a_round(row[0]),
        **ratios,
    )


def main():
    parser, peers = argparse.ArgumentParser(description=__doc__), [*INSTALLS, "bare"]
    parser.add_argument("--jobs", nargs="*", choices=JOBS + RECIPES, default=JOBS + RECIPES)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--commands", nargs="*", choices=commands.NAMES, default=commands.NAMES)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--long", type=int, default=100, help="the long runs' rounds, or 0")
    parser.add_argument("--evaluated", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--release", help="a git revision of auxfed to time as well")
    args = parser.parse_args()
    versions = {"auxfed": {}} | ({args.release: release(args.release)} if args.release else {})
    results = Results([peer for peer in args.peers if peer in FEDAVG_PEERS])
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(args.passes):
            for row, column, run in runs(args, versions, Path(folder)):
                results.runs[row, column].append(figures := run())
                print(row, column, figures, file=sys.stderr)
    if results.runs:
        report(results, args, measure(sys.executable, "arithmetic.py"))
    if args.commands:
        commands.report(args.commands, versions, args.peers, args.passes)


if __name__ == "__main__":
    main()
