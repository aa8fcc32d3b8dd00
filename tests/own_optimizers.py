"""Functions for `local.optimizer`."""

import torch


def rmsprop(model):
    weights = [p for p in model.parameters() if p.ndim > 1]
    biases = {"params": [p for p in model.parameters() if p.ndim < 2], "lr": 0.03}
    return torch.optim.RMSprop([{"params": weights, "weight_decay": 0.1}, biases], 0.01, eps=1e-4)


def two(model):
    first, *others = model.parameters()
    return [torch.optim.Adagrad([first], 0.02, eps=1e-4), torch.optim.NAdam(others, 0.01, eps=1e-4)]


def incomplete(model):
    return torch.optim.SGD(model[0].parameters(), 0.1)


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters())


def nothing(model):
    return None
