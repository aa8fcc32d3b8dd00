"""The clients and the network of PFLlib's Fashion-MNIST table (Zhang et al., 2025)."""

from collections import OrderedDict

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from auxfed_client.data.public import read_mnist


def deal(labels, clients, concentration, seed):
    """Returns each example's client, by the rule and the draws that PFLlib's generator uses.

    Each class is split by a Dirichlet draw, among the clients that are still below the mean size.
    It all starts again until every client has 40 examples.
    """
    rng, owners = np.random.RandomState(seed), np.zeros(len(labels), int)
    while True:
        sizes = np.zeros(clients, int)
        for label in np.unique(labels):
            members = rng.permutation(np.flatnonzero(labels == label))
            shares = rng.dirichlet([concentration] * clients) * (sizes < len(labels) / clients)
            cuts = ((shares / shares.sum()).cumsum() * len(members)).astype(int)[:-1]
            counts = np.diff(cuts, prepend=0, append=len(members))
            owners[members] = np.arange(clients).repeat(counts)
            sizes += counts
        if sizes.min() >= 40:
            return owners


def clients(path=None, count=20, concentration=0.1, seed=1):
    """Pools all 70,000 images, and deals them out."""
    data = read_mnist("fashion_mnist", path)
    images = torch.cat([data.train.inputs, data.test.inputs])
    labels = torch.cat([data.train.targets, data.test.targets]).long()
    owners = torch.from_numpy(deal(labels.numpy(), count, concentration, seed))
    return [TensorDataset(images[owners == i], labels[owners == i]) for i in range(count)], None


class Centred(nn.Module):
    def forward(self, pixels):
        return 2 * pixels - 1


def cnn():
    body = nn.Sequential(
        Centred(),
        *(nn.Conv2d(1, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1024, 512), nn.ReLU()),
    )
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(512, 10)))
