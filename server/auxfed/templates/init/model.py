"""The model of experiment.yaml. Any torch.nn.Module will do."""

from torch import nn


def make_model(hidden: int = 64) -> nn.Module:
    """Makes the model from the experiment's model.args. A digit is a 1 × 8 × 8 image."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))
