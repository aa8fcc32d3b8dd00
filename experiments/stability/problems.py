"""Populations whose inputs have length one, so that L is small and every step size is legal."""

import torch
from torch.utils.data import TensorDataset


def _draw():
    rng = torch.Generator().manual_seed(0)
    x = torch.nn.functional.normalize(torch.randn(20_000, 5, generator=rng).double())
    return x, x.sum(1), rng


def least_squares():
    x, signal, rng = _draw()
    return TensorDataset(x, signal + torch.randn(len(x), generator=rng)), None


def logistic():
    x, signal, rng = _draw()
    return TensorDataset(x, torch.bernoulli(torch.sigmoid(2 * signal), generator=rng).long()), None
