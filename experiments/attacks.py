"""Accuracy under each attack at its most harmful scale, for each rule. Prints Markdown tables.

    python experiments/attacks.py [key=value ...]

Each algorithm and rule first tries the same step sizes without an attack, on the first seed. Each
attack then tries its scales on that seed. Both go by validation accuracy, but a backdoor goes by
its success. The scale that does most harm then runs on all three seeds.
"""

import math
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import repeat

from aux_opt import pipeline
from auxfed import DivergedError, Experiment
from auxfed.preparation.data import Datasets
from auxfed.runs.driver import Options, run_experiment

TASK = """
rounds=40 data.source=fashion_mnist data.validation_fraction=0.1 model.args.hidden=[64]
partition.kind=dirichlet partition.concentration=0.5 partition.clients=15 cohort.weighting=uniform
local.steps=5 algorithm.probe_batch_size=64 evaluation.every=38 execution.backend=inline
"""
SEEDS, ALGORITHMS, STEP_SIZES = (0, 1, 2), ("fedavg", "auxmom"), (0.03, 0.1, 0.3)
RULES = {name: f"aggregation.rule={name}" for name in pipeline.RULES} | {
    "nnm, trimmed_mean": "aggregation.rule=trimmed_mean aggregation.before=nnm",
    "bucketing, median": "aggregation.rule=median aggregation.before=bucketing",
}
SCALES = {
    "sign_flip": (0.5, 1, 2, 4, 16),
    "ipm": (0.5, 1, 2, 4, 8, 32),
    "alie": (0.5, 1, 2, 4, 8, 32),
    "mimic": (1, 2, 4, 16),
    "label_flip": (1, 2, 4, 16),
    "backdoor": (1, 2, 4, 16),
}
SCORES = ("validation_accuracy", "test_accuracy", "attack_success")
CHANCE = 0.1
"""The accuracy that a run which diverges is given."""
datasets = Datasets()


@cache
def scores(words, seed):
    """Returns the means over rounds 38 and 40."""
    experiment = Experiment().override(
        [*TASK.split(), *words.split(), *sys.argv[1:], f"seed={seed}"]
    )
    options = Options(progress=False, data=datasets.read(experiment))
    try:
        records = [r for r in run_experiment(experiment, None, options).history if "test_loss" in r]
    except DivergedError:
        return dict(zip(SCORES, (CHANCE, CHANCE, 0), strict=True))
    return {name: statistics.fmean(r.get(name, math.nan) for r in records) for name in SCORES}


def row(algorithm, rule):
    """Returns a table's row: the chosen step size, and a cell for each attack."""
    defence = f"{RULES[rule]} aggregation.tolerate=3" if rule != "mean" else ""
    tried = [f"algorithm.name={algorithm} {defence} local.lr={lr}" for lr in STEP_SIZES]
    tuned = max(tried, key=lambda words: scores(words, SEEDS[0])["validation_accuracy"])
    cells = [rule, tuned.rpartition("=")[2], cell(tuned, "test_accuracy")]
    for kind, scales in SCALES.items():
        attack = f"{tuned} attack.fraction=0.2 attack.kind={kind}"
        attacks = [f"{attack} attack.scale={scale}" for scale in scales]
        if kind == "backdoor":
            worst, shown = max(attacks, key=lambda w: scores(w, SEEDS[0])[SCORES[2]]), SCORES[2]
        else:
            worst, shown = min(attacks, key=lambda w: scores(w, SEEDS[0])[SCORES[0]]), SCORES[1]
        cells.append(f"{cell(worst, shown)} ({worst.rpartition('=')[2]})")
    print(algorithm, *cells, sep=" | ", file=sys.stderr)
    return cells


def cell(words, name):
    values = [100 * scores(words, seed)[name] for seed in SEEDS]
    return f"{statistics.fmean(values):.0f} ± {statistics.stdev(values):.0f}"


def main():
    header = ["rule", "η", "no attack", *SCALES]
    with ProcessPoolExecutor() as pool:
        tables = {name: pool.map(row, repeat(name), RULES) for name in ALGORITHMS}
        for name, rows in tables.items():
            print(f"\n{name}\n")
            for cells in [header, ["---"] * len(header), *rows]:
                print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
