"""Models as PyTorch users write them. Each scores three classes."""

import random

import torch
from torch import nn
from torch.nn import functional

from support import clients


class Lambda(nn.Module):
    """`forward(self, x)` over the given layers and parameters."""

    def __init__(self, forward, **parts):
        super().__init__()
        self._forward = forward
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, x):
        return self._forward(self, x)


def tutorial_cnn():
    def forward(m, x):
        x = functional.max_pool2d(functional.relu(m.conv(x), inplace=True), 2)
        return m.head(x.view(-1, 4 * 3 * 3))

    return Lambda(forward, conv=nn.Conv2d(2, 4, 3), head=nn.Linear(36, 3))


def norms():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.PReLU(4)),
        *(nn.ConvTranspose2d(4, 4, 2, groups=2), nn.InstanceNorm2d(4, affine=True), nn.GELU()),
        *(nn.AvgPool2d(3), nn.Flatten(2), nn.Conv1d(4, 2, 3, bias=False), nn.Flatten()),
        *(nn.LayerNorm(14), nn.Linear(14, 6, bias=False), nn.RMSNorm(6), nn.Linear(6, 3)),
    )


def reused_layer():
    def forward(m, x):
        x = m.first(x)
        return m.head(m.twice(m.twice(x).relu_()) + x)

    return Lambda(forward, first=nn.Linear(5, 90), twice=nn.Linear(90, 90), head=nn.Linear(90, 3))


def frozen_and_unused():
    parts = {"body": nn.Linear(5, 6).requires_grad_(False), "head": nn.Linear(6, 3)}
    model = Lambda(lambda m, x: m.head(m.body(x) * m.gain), **parts, spare=nn.Linear(6, 2))
    model.register_buffer("gain", torch.rand(6))
    model.head.bias.requires_grad_(False)
    return model


def tied_embedding():
    model = Lambda(
        lambda m, x: m.head(m.mix(m.table(x)).tanh().mean(1))[:, :3],
        table=nn.Embedding(7, 4, padding_idx=0),
        mix=nn.Linear(4, 4),
        head=nn.Linear(4, 7),
    )
    model.head.weight = model.table.weight
    return model


def batch_norm():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))


def dropout():
    return nn.Sequential(nn.Linear(5, 8), nn.Dropout(), nn.Linear(8, 3))


def python_randomness():
    return Lambda(lambda m, x: m.head(x) * random.random(), head=nn.Linear(5, 3))


def control_flow():
    def forward(m, x):
        return m.left(x) if x.sum() > 0 else m.right(x)

    return Lambda(forward, left=nn.Linear(5, 3), right=nn.Linear(5, 3))


def batch_statistics():
    return Lambda(lambda m, x: m.head(x - x.mean(0)), head=nn.Linear(5, 3))


def sequence_first():
    def forward(m, x):
        return m.head(m.mix(x.transpose(0, 1)).tanh().mean(0))

    return Lambda(forward, mix=nn.Linear(5, 4), head=nn.Linear(4, 3))


def lstm():
    rnn = nn.LSTM(5, 4, batch_first=True)
    return Lambda(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=rnn, head=nn.Linear(4, 3))


def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    return nn.Sequential(nn.Embedding(7, 4, sparse=True), layer, nn.Flatten(), nn.Linear(16, 3))


def spectral_norm():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3))


def overwrites_input():
    return nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(5, 3))


TOKENS = "tokens"
# Each model, its examples' shape, and whether the batched engine must take it.
ZOO = [
    (tutorial_cnn, (2, 8, 8), True),
    (norms, (2, 8, 8), True),
    (reused_layer, (5,), True),
    (frozen_and_unused, (5,), True),
    (tied_embedding, TOKENS, True),
    (batch_norm, (5,), True),
    (dropout, (5,), True),
    (python_randomness, (5,), False),
    (control_flow, (5,), False),
    (batch_statistics, (5,), True),
    (sequence_first, (4, 5), True),
    (lstm, (4, 5), True),
    (attention, TOKENS, False),
    (spectral_norm, (5,), False),
    (overwrites_input, (5,), True),
]


def data_for(shape, sizes):
    data = clients(sizes, (4,) if shape == TOKENS else shape)
    for dataset in data if shape == TOKENS else []:
        dataset.tensors = (dataset.tensors[0].mul(9).long() % 7, dataset.tensors[1])
    return data
