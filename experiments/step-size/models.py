"""Models for Fashion-MNIST that the rule for `local.lr: auto` wasn't calibrated on."""

import torch
from torch import nn


def cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 4, 2, 1), nn.GroupNorm(4, outputs), nn.ReLU()

    return nn.Sequential(*block(1, 12), *block(12, 24), nn.Flatten(), nn.Linear(24 * 7 * 7, 10))


def tanh():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 48), nn.Tanh(), nn.Dropout(0.1), nn.Linear(48, 10)
    )


class Transformer(nn.Module):
    """One layer over seven bands of an image."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(112, 32), nn.Linear(32, 10)
        self.places = nn.Parameter(torch.randn(7, 32))
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)

    def forward(self, images):
        return self.head(self.layer(self.embed(images.view(-1, 7, 112)) + self.places).mean(1))
