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
import language
import turns
from measuring import INSTALLS, job_file, measure, measure_command, peer_python, release, table
from turns import AT_WORK, BUFFER, CLIENT_CLIP, VARIANTS

JOBS = ["linear", "mlp", "cnn", "resnet", "lstm", "wide_cnn", "transformer"]
RECIPES = ["mlp_momentum", "transformer_adamw", "cnn_augmented", "group_norm", "llama"]
FEDAVG_PEERS = ["flower", "pfl", "blazefl", "bare"]
VARIANT_PEERS = {
    "client-level privacy": {"pfl": ["pfl_fedavg.py", f"--clip={CLIENT_CLIP}"]},
    "example-level privacy": {
        "Opacus": ["opacus_fedavg.py", "--mode=hooks"],
        "Opacus, ghost clipping": ["opacus_fedavg.py", "--mode=ghost"],
    },
    "asynchrony": {"appfl": ["appfl_fedbuff.py", f"--concurrency={AT_WORK}", f"--buffer={BUFFER}"]},
}
"""What some of the variants are compared with."""
EVALUATED = "linear, evaluated in every round"
COMMAND = "auxfed run"


def script(peer, *words):
    python = peer_python(peer) if peer in INSTALLS else sys.executable
    return partial(measure, python, *words)


def runs(args, folder):
    """Gives each run's row, its column, and a function that measures it."""
    own = {"auxfed": script("auxfed", "auxfed_run.py")}
    peers = {p: script(p, f"{p}_fedavg.py") for p in args.peers if p in FEDAVG_PEERS}
    rounds = str(args.rounds)
    for job in args.jobs:
        for name in (v for v in args.variants if v in VARIANT_PEERS and job in VARIANTS[v][1]):
            yield (
                (job, name),
                "auxfed",
                partial(own["auxfed"], job, rounds, *VARIANTS[name][0].split()),
            )
            for peer, words in VARIANT_PEERS[name].items():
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
    def share_of_peak(row):
        seconds = results.median(row, "auxfed", "s_per_round")
        return machine.get(row, math.nan) / seconds / (2 * machine["rate"])

    rows = [*args.jobs, *[EVALUATED] * args.evaluated]
    results.show(
        f"Milliseconds a round. A core multiplies {machine['rate'] / 1e9:.0f} G/s",
        *(rows, "s_per_round", ".0f", 1000),
        against_the_fastest=partial(results.lead, column="auxfed", key="s_per_round"),
        of_the_product_rate=share_of_peak,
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
    results.show("Milliseconds a round, with other settings", variants, "s_per_round", ".0f", 1000)


def main():
    parser, peers = argparse.ArgumentParser(description=__doc__), [*INSTALLS, "bare"]
    parser.add_argument("--jobs", nargs="*", choices=JOBS + RECIPES, default=JOBS + RECIPES)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--commands", nargs="*", choices=commands.NAMES, default=commands.NAMES)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--long", type=int, default=100, help="the long runs' rounds, or 0")
    parser.add_argument("--evaluated", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--language", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--release", help="a git revision of auxfed to time as well")
    args = parser.parse_args()
    earlier = {args.release: release(args.release)} if args.release else {}
    results = Results([peer for peer in args.peers if peer in FEDAVG_PEERS])
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(args.passes if args.peers else 0):
            for row, column, run in runs(args, Path(folder)):
                results.runs[row, column].append(figures := run())
                print(row, column, figures, file=sys.stderr)
    if results.runs:
        report(results, args, measure(sys.executable, "arithmetic.py"))
    turns.report(args.jobs, args.variants, earlier, args.rounds, args.passes)
    if args.language:
        language.report(args.passes)
    if args.commands:
        commands.report(args.commands, {"auxfed": {}} | earlier, args.peers, args.passes)


if __name__ == "__main__":
    main()
