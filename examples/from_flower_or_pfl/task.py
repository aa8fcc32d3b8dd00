"""What the three programs share: a model, five clients with two digits each, and a test set."""

import torch
from sklearn.datasets import load_digits
from torch import nn

images, labels = map(torch.tensor, load_digits(return_X_y=True))
x, y = images[:1500].float() / 16, labels[:1500]
CLIENTS = [(x[y // 2 == client], y[y // 2 == client]) for client in range(5)]
TEST = images[1500:].float() / 16, labels[1500:]


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def report(model):
    print(f"test loss {nn.functional.cross_entropy(model(TEST[0]), TEST[1]):.4f}")
