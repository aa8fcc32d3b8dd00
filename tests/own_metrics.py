"""Metrics as people write them."""

import torch
from torchmetrics import Metric
from torchmetrics.classification import (
    BinaryAccuracy,
    BinaryAUROC,
    MulticlassAccuracy,
    MulticlassCohenKappa,
    MulticlassExactMatch,
    MulticlassRecall,
)


def kappa():
    return MulticlassCohenKappa(3)


def recalls():
    return MulticlassRecall(3, average=None)


area = BinaryAUROC()
exact = MulticlassExactMatch(3)
by_sample = MulticlassAccuracy(3, average="micro", multidim_average="samplewise")
error_rate = 1 - BinaryAccuracy()


def margin(output, target):
    return output.amax(1) - output.amin(1)


class WorstError(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("worst", torch.zeros((), dtype=torch.float64), dist_reduce_fx="max")

    def update(self, predicted, target):
        self.worst = self.worst.maximum((predicted - target).abs().max())

    def compute(self):
        return self.worst
