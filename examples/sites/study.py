"""A study across four sites, on a generated table in which one row in twelve is positive."""

import pandas as pd
import torch
from sklearn.datasets import make_classification
from torch.utils.data import TensorDataset

from auxfed import Experiment, sweep

x, y = make_classification(6000, 20, n_informative=10, weights=[0.92], random_state=0)
x, y = torch.tensor(x).float(), torch.tensor(y)
sizes = {"north": 3000, "east": 1600, "south": 900, "west": 500}
torch.manual_seed(0)
parts = zip(sizes, x.split([*sizes.values()]), y.split([*sizes.values()]), strict=True)
sites = {name: TensorDataset(a + torch.randn(20) / 2, b) for name, a, b in parts}  # each is shifted

experiment = Experiment(
    rounds=300,
    model={"name": "mlp", "args": {"hidden": [32]}},
    partition={"test_fraction": 0.3},
    data={"validation_fraction": 0.2},
    evaluation={"metrics": ["auroc", "average_precision"], "select": "auroc", "patience": 20},
)
# Averaging after every step is SGD on the pooled rows.
pooled = {"algorithm.name": "fedavg", "local.steps": 1, "rounds": 3000, "evaluation.every": 10}
arms = {"federated": {}, "local only": {"algorithm.name": "local"}, "centralised": pooled}
loss = torch.nn.BCEWithLogitsLoss(pos_weight=(y == 0).sum() / y.sum())
grid = {"local.lr": [0.03, 0.1]}
study = sweep(experiment, grid, out="runs/sites", arms=arms, train=sites, loss=loss)

best = {arm: study.load(arm) for arm in arms}
auroc = {arm: r.clients(r.best_round).set_index("name")["test_auroc"] for arm, r in best.items()}
print(pd.DataFrame(auroc).round(3))
