"""Finds the constants behind `auxfed diagnose`'s suggestion, and checks them on other tasks.

    python experiments/calibrate.py fit     # the constants, by their worst regret
    python experiments/calibrate.py check   # the shipped constants against a grid

A run's score is its training loss over its last ten rounds, and its regret is that score divided
by the best one on the same task. FASHION_MNIST_DIR may name a folder of idx files.
"""

import itertools
import math
import os
import statistics
import sys

from auxfed import DivergedError, Experiment
from auxfed.preparation.data import Datasets
from auxfed.runs.driver import Options, run_experiment
from auxfed.studies.advice import Constants, suggest
from auxfed.studies.diagnosis import diagnose

FASHION = "data.source=fashion_mnist data.path=" + os.environ.get("FASHION_MNIST_DIR", "null")
MLP, ALONE = "model.args.hidden=[64]", "partition.clients=1"
FITTED_ON = {
    "digits, MLP, Dirichlet": f"{MLP} partition.kind=dirichlet",
    "digits, linear, shards": "model.name=linear partition.kind=shards",
    "digits, MLP, wrong labels": f"{MLP} {ALONE} helper.kind=noisy_labels helper.noise=1",
    "digits, MLP, sampled": f"{MLP} partition.kind=shards partition.clients=40 cohort.size=8",
}
CHECKED_ON = {
    "Fashion-MNIST, MLP, Dirichlet": f"{FASHION} {MLP} partition.kind=dirichlet cohort.size=4",
    "Fashion-MNIST, linear, rotated": f"{FASHION} model.name=linear {ALONE} helper.kind=rotated",
    "synthetic, MLP, sampled": f"data.source=synthetic data.args.examples=100 {MLP} cohort.size=10",
}
FORMS = ("per_client", "shared")
datasets = Datasets()


def task(words, form):
    base = f"rounds=40 evaluation.every=4 execution.backend=inline algorithm.form={form} {words}"
    return Experiment().override(base.split())


def score(experiment, overrides):
    experiment = experiment.override(overrides)
    try:
        options = Options(progress=False, data=datasets.read(experiment))
        history = run_experiment(experiment, None, options).history
    except DivergedError:
        return math.inf
    return statistics.mean(r["train_loss"] for r in history[-10:] if "train_loss" in r)


def fit(form):
    grid = [Constants(*c) for c in itertools.product([0.125, 0.5, 1], [0.5, 1, 2, 4, 8], [0.5, 1])]
    regrets = {constants: [] for constants in grid}
    for words in FITTED_ON.values():
        found = diagnose(experiment := task(words, form))
        scores = [score(experiment, suggest(experiment, found, constants)) for constants in grid]
        for constants, value in zip(grid, scores, strict=True):
            regrets[constants].append(value / min(scores))
    for constants in sorted(grid, key=lambda c: max(regrets[c])):
        print(form, constants, *(f"{regret:.2f}" for regret in regrets[constants]), flush=True)


def check(form):
    for name, words in CHECKED_ON.items():
        experiment = task(words, form)
        suggested = suggest(experiment, diagnose(experiment))
        keys = "local.lr", "local.steps", "algorithm.a"
        values = itertools.product([0.003, 0.01, 0.03, 0.1], [4, 16, 32], [0.5, 1])
        grid = [dict(zip(keys, combination, strict=True)) for combination in values]
        scores = [score(experiment, overrides) for overrides in grid]
        print(
            f"{name}, {form}: {suggested} gives {score(experiment, suggested):.3f}; the best of "
            f"{len(grid)}, {grid[scores.index(min(scores))]}, gives {min(scores):.3f}; the median "
            f"is {statistics.median(scores):.3f}, and {scores.count(math.inf)} diverge",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:] not in (["fit"], ["check"]):
        sys.exit(__doc__)
    for form in FORMS:
        {"fit": fit, "check": check}[sys.argv[1]](form)
