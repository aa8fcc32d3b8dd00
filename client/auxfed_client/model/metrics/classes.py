"""Metrics of classifiers, from torchmetrics' curves and counts.

Each has a value for each class or label, and gives the mean of those that are defined.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from auxfed_client.model.metrics.base import Metric, Scored, Statistics
from auxfed_client.model.metrics.predictions import SKIPPED


@contextmanager
def _in_float64() -> Iterator[None]:
    """Makes torchmetrics' curves, which take the default type, exact for any number of examples."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class Auroc(Metric):
    """The area under the ROC curve: of class 1 if there are two, or of each against the rest.

    With more classes or labels it is their mean. It is undefined without both a positive and a
    negative.
    """

    reads = "classes"

    def update(self, batch: Scored) -> Statistics:
        found = batch.predictions.labelled()
        scores, truth = found.scores.double(), found.labels
        if found.exclusive and scores.shape[1] == 2:  # every kind of output has the same order
            scores, truth = scores.diff(), truth[:, None]
        elif found.exclusive:
            scores, truth = found.log_probabilities(), truth[:, None] == _classes(scores)
        return Statistics(kept=((scores, truth.to(torch.int8)),))

    def compute(self, stats: Statistics) -> float:
        scores, truth = (torch.cat(parts).T for parts in zip(*stats.kept, strict=True))
        if scores.isnan().any():
            return math.nan
        columns = zip(scores, truth.long(), truth != SKIPPED, strict=True)
        with _in_float64():
            values = [self._of(_ranks(s[kept]), t[kept]) for s, t, kept in columns]
            return torch.tensor(values).nanmean().item()

    def _of(self, scores: Tensor, truth: Tensor) -> float:
        from torchmetrics.functional.classification import binary_auroc

        return binary_auroc(scores, truth).item() if 0 < truth.sum() < len(truth) else math.nan


class AveragePrecision(Auroc):
    """The average precision of class 1, or the mean over classes. It needs a positive."""

    def _of(self, scores: Tensor, truth: Tensor) -> float:
        from torchmetrics.functional.classification import binary_average_precision

        return binary_average_precision(scores, truth).item() if truth.any() else math.nan


def _classes(scores: Tensor) -> Tensor:
    return torch.arange(scores.shape[1])


def _ranks(scores: Tensor) -> Tensor:
    """Returns numbers from 0 to 1 in the same order. A sigmoid would make ties of large logits."""
    return torch.searchsorted(scores.unique(), scores.contiguous()).double() / max(1, len(scores))


class _Counted(Metric):
    """A metric of each class's true and false positives and negatives."""

    reads = "classes"

    def update(self, batch: Scored) -> Statistics:
        from torchmetrics.functional import classification

        found = batch.predictions.labelled()
        predicted, labels, classes = found.decisions(), found.labels, found.scores.shape[1]
        counts = torch.zeros(classes, 5, dtype=torch.int64)
        if len(labels) and found.exclusive:
            counts += classification.multiclass_stat_scores(
                predicted, labels, classes, average=None, validate_args=False
            )
        elif len(labels):
            counts += classification.multilabel_stat_scores(
                predicted, labels, classes, average=None, ignore_index=SKIPPED, validate_args=False
            )
        return Statistics((counts[:, :4].T.double(), torch.tensor(found.exclusive)))


class F1(_Counted):
    """The F1 score of class 1 if there are two classes, and otherwise the mean over classes.

    A class that neither occurs nor is predicted has none.
    """

    def compute(self, stats: Statistics) -> float:
        (tp, fp, _, fn), exclusive = stats.sums
        values = 2 * tp / (2 * tp + fp + fn)
        return float(values[1] if exclusive and len(values) == 2 else values.nanmean())


class IoU(_Counted):
    """The mean intersection over union of the classes, or that of one output's positives.

    A class that neither occurs nor is predicted has none.
    """

    def compute(self, stats: Statistics) -> float:
        tp, fp, _, fn = stats.sums[0]
        return float((tp / (tp + fp + fn)).nanmean())


class BalancedAccuracy(_Counted):
    """The mean recall of the classes that occur, averaged over the labels if there are several."""

    def compute(self, stats: Statistics) -> float:
        (tp, fp, tn, fn), exclusive = stats.sums
        recalls = [tp / (tp + fn), *([] if exclusive else [tn / (tn + fp)])]
        return torch.stack(recalls).nanmean(0).nanmean().item()
