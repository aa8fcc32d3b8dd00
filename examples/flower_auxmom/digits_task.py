"""A small network, and scikit-learn's digits, dealt out so that each client has its own classes."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))


@cache
def examples(client=0, clients=1):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    own = labels % clients == client
    return images[own].float() / 16, labels[own]
