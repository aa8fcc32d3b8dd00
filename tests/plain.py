"""Federated training as a researcher would write it: one client at a time, with torch.optim.

From the packages it takes only which examples and which seed each batch has.
"""

import copy
import random

import numpy as np
import torch
from torch.utils.data import default_collate

from auxfed_client.data.sampling import Sampler
from auxfed_client.randomness import Purpose, derive


def seed(number):
    torch.manual_seed(number)
    np.random.seed(number % 2**32)
    random.seed(number)


def batches(experiment, sampler, purpose, round, client, dataset, collate):
    """Gives each batch, with the global generators seeded for its pass."""
    own_seed = derive(experiment.seed, purpose, round, client)
    rows, sizes = sampler.draw(len(dataset), own_seed)
    for step, part in enumerate(np.split(rows, np.cumsum(sizes)[:-1])):
        seed(derive(own_seed, step, 0))
        batch = collate([dataset[row] for row in part.tolist()])
        seed(derive(own_seed, step, 1))
        yield batch


def usual(loss):
    """The loss of a batch of (input, target) pairs."""
    return lambda model, batch: loss(model(batch[0]), batch[1]).mean()


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def gradients(model, batch_loss, batch):
    model.zero_grad()
    if (loss := batch_loss(model, batch)).requires_grad:
        loss.backward()
    return [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trainable(model)]


def train(experiment, make, datasets, batch_loss, collate=default_collate, personal=None):
    """FedAvg, or AuxMOM with a = 1, over all the clients. `make` gives the first model.

    `personal` has a dictionary for each client, of the tensors that it keeps, and is updated.
    """
    local, server = experiment.local, make()
    personal = personal or [{} for _ in datasets]
    shared = [n not in personal[0] for n, p in server.named_parameters() if p.requires_grad]
    shares = [len(dataset) / sum(map(len, datasets)) for dataset in datasets]
    probing = Sampler(experiment.algorithm.probe_batch_size)

    def received(client):
        model = make().train()
        model.load_state_dict(copy.deepcopy(server.state_dict() | personal[client]))
        return model

    def stepping(client):
        work = local.steps, local.epochs
        return Sampler(
            local.batch_size, *(n[client % len(n)] if type(n) is list else n for n in work)
        )

    def probe(round, client):
        model = received(client)
        own = experiment, probing, Purpose.PROBE, round, client, datasets[client], collate
        return gradients(model, batch_loss, next(batches(*own)))

    for round in range(1, experiment.rounds + 1):
        offsets = [[0] * len(trainable(server))] * len(datasets)
        if experiment.algorithm.name == "auxmom":
            each = [probe(round, client) for client in range(len(datasets))]
            mean = [
                sum(p * g for p, g in zip(shares, gs, strict=True))
                for gs in zip(*each, strict=True)
            ]
            offsets = [
                [(m - g) * s for m, g, s in zip(mean, own, shared, strict=True)] for own in each
            ]
        states = []
        for client, dataset in enumerate(datasets):
            model = received(client)
            settings = {"lr": local.lr, "weight_decay": local.weight_decay}
            if local.optimizer == "adam":
                optimizer = torch.optim.Adam(trainable(model), eps=local.eps, **settings)
            elif local.optimizer == "rmsprop":
                settings |= {"alpha": local.alpha, "eps": local.eps, "momentum": local.momentum}
                optimizer = torch.optim.RMSprop(trainable(model), **settings)
            else:
                settings |= {"momentum": local.momentum, "nesterov": local.nesterov}
                optimizer = torch.optim.SGD(trainable(model), **settings)
            for batch in batches(
                experiment, stepping(client), Purpose.STEPS, round, client, dataset, collate
            ):
                found = gradients(model, batch_loss, batch)
                for p, gradient, offset in zip(
                    trainable(model), found, offsets[client], strict=True
                ):
                    p.grad = gradient + offset
                optimizer.step()
            states.append(model.state_dict())
            personal[client].update({name: states[-1][name] for name in personal[client]})
        server.load_state_dict(
            {name: merged([s[name] for s in states], shares) for name in states[0]}
        )
    return server


def merged(values, shares):
    if all(value.equal(values[0]) for value in values):
        return values[0]
    if values[0].is_floating_point():
        return sum(share * value for share, value in zip(shares, values, strict=True))
    return torch.stack(values).amax(0)


def assert_matches(result, make, datasets, batch_loss, collate=default_collate, tolerance=1e-9):
    """Compares each parameter and each buffer."""
    expected = train(result.experiment, make, datasets, batch_loss, collate).state_dict()
    torch.testing.assert_close(result.model.state_dict(), expected, rtol=tolerance, atol=tolerance)
