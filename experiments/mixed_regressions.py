"""Whether IFCA recovers two linear regressions that are mixed among clients. Prints a table.

    python experiments/mixed_regressions.py [DATASETS]

The setting and the test of success are those of the authors' code (Ghosh et al., 2020).
"""

import statistics
import sys

import torch
from torch import nn
from torch.utils.data import TensorDataset

from auxfed import Experiment, simulate

FEATURES, EXAMPLES, SCALE, NOISE, RESTARTS = 1000, 100, 0.25, 0.1, 10
ENOUGH = 0.6 * NOISE
SETTINGS = """
algorithm.name=ifca algorithm.clusters=2 loss=mse rounds=300 local.steps=1 local.batch_size=full
local.lr=0.1 data.test_fraction=0 data.normalize=false evaluation.every=300
evaluation.by_client=false execution.backend=inline
"""


def model():
    linear = nn.Linear(FEATURES, 1, bias=False)
    linear.weight.data.bernoulli_(0.5)
    return linear


def dataset(clients, seed):
    """Returns the two true models, and each client's examples of one of them."""
    rng = torch.Generator().manual_seed(seed)
    truths = SCALE * torch.randint(2, (2, FEATURES), generator=rng)
    inputs = torch.randn(clients, EXAMPLES, FEATURES, generator=rng)
    noise = NOISE * torch.randn(clients, EXAMPLES, 1, generator=rng)
    return truths, inputs, inputs @ truths[torch.arange(clients) % 2, :, None] + noise


def error(models, truths):
    """Returns the mean distance from a true model to the nearest that was learnt."""
    return torch.cdist(truths, models).amin(1).mean().item()


def errors(clients, seed):
    """Returns the error of the best restart, and that of least squares on the true clusters."""
    truths, inputs, targets = dataset(clients, seed)
    train, best = [*map(TensorDataset, inputs, targets)], torch.inf
    for restart in range(RESTARTS):
        experiment = Experiment(seed=restart).override(SETTINGS.split())
        state = simulate(experiment, model=model, train=train, progress=False).state
        best = min(best, error(torch.stack([*state.values()]), truths))
        if best < ENOUGH:
            break
    fits = [torch.linalg.lstsq(*(t[j::2].flatten(0, 1) for t in (inputs, targets))) for j in (0, 1)]
    return best, error(torch.stack([fit.solution[:, 0] for fit in fits]), truths)


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 3)
    print("| clients | recovered | IFCA's error | least squares on the true clusters |")
    print("|---|---|---|---|")
    for clients in (50, 100, 200, 400):
        found, floor = zip(*(errors(clients, seed) for seed in seeds), strict=True)
        recovered = f"{sum(each < ENOUGH for each in found)} of {len(seeds)}"
        means = " | ".join(f"{statistics.mean(each):.4f}" for each in (found, floor))
        print(f"| {clients} | {recovered} | {means} |", flush=True)
