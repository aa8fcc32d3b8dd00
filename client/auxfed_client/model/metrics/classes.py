"""Metrics of classifiers, from torchmetrics' curves and counts.

Each has a value for each class or label, and gives the mean of those that are defined.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from auxfed_client.model import losses
from auxfed_client.model.criterion import Criterion
from auxfed_client.model.metrics.base import Metric, Scored, Tally
from auxfed_common.errors import InputError


class Predictions(NamedTuple):
    """Logits, [n, K], for each position that has a label. They are on the CPU."""

    logits: Tensor
    labels: Tensor
    """[n] if each has one of the K classes, or else [n, K] of 0 and 1."""

    @property
    def exclusive(self) -> bool:
        return self.labels.ndim == 1

    @classmethod
    def of(cls, batch: Scored) -> "Predictions":
        criterion, ignored = batch.criterion, batch.criterion.ignored
        scores, labels = losses.logits(batch.output), losses.one_tensor(batch.targets)
        if scores.numel() == labels.numel() and not criterion.takes_classes:
            return cls._independent(scores, labels.reshape(scores.shape), criterion)
        if criterion.built_in == "model" and labels.ndim > 1:  # it may shift its labels
            scores, labels, ignored, _ = batch.tokens()
        else:
            scores = losses.classes_second(scores, labels, criterion.class_axis)
            scores = scores.double().log() if criterion.takes_chances else scores
        labels = (labels.argmax(1) if labels.shape == scores.shape else labels.long()).flatten()
        scores = scores.movedim(1, -1).flatten(0, -2)
        counted = (labels != ignored) & (labels >= 0) & (labels < scores.shape[1])
        return cls(scores[counted].cpu(), labels[counted].cpu())

    @classmethod
    def _independent(cls, scores: Tensor, labels: Tensor, criterion: Criterion) -> "Predictions":
        if criterion.takes_chances:
            scores = scores.double().logit()
        columns = scores.shape[1] if scores.ndim == 2 or scores.ndim > 3 else 1
        scores, labels = (
            (each.movedim(1, -1) if each.ndim > 3 else each).reshape(-1, columns)
            for each in (scores, labels)
        )
        counted = (labels != criterion.ignored).any(1)
        scores, labels = scores[counted].cpu(), labels[counted].cpu()
        if not (criterion.is_binary or ((labels == 0) | (labels == 1)).all()):
            raise InputError("with one output for each target, it needs targets of 0 and 1")
        return cls(scores, (labels > 0.5).long())


class OfClasses(Metric):
    """A metric that reads `Predictions`."""

    def watches(self, criterion: Criterion) -> bool:
        return criterion.built_in == "model"


@contextmanager
def _in_float64() -> Iterator[None]:
    """Makes torchmetrics' curves, which take the default type, exact for any number of examples."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class Auroc(OfClasses):
    """The area under the ROC curve: of class 1 if there are two, or of each against the rest."""

    def update(self, batch: Scored) -> Tally:
        found = Predictions.of(batch)
        scores, truth = found.logits.double(), found.labels.bool()
        if found.exclusive:
            scores, truth = scores.log_softmax(1), found.labels[:, None] == _classes(scores)
            if scores.shape[1] == 2:
                scores, truth = found.logits.double().diff(), truth[:, 1:]
        return Tally(kept=((scores, truth),))

    def compute(self, tally: Tally) -> float:
        scores, truth = (torch.cat(parts) for parts in zip(*tally.kept, strict=True))
        if scores.isnan().any():
            return math.nan
        with _in_float64():
            values = [self._of(_ranks(s), t.long()) for s, t in zip(scores.T, truth.T, strict=True)]
            return torch.tensor(values).nanmean().item()

    def _of(self, scores: Tensor, truth: Tensor) -> float:
        from torchmetrics.functional.classification import binary_auroc

        return binary_auroc(scores, truth).item() if 0 < truth.sum() < len(truth) else math.nan


class AveragePrecision(Auroc):
    def _of(self, scores: Tensor, truth: Tensor) -> float:
        from torchmetrics.functional.classification import binary_average_precision

        return binary_average_precision(scores, truth).item() if truth.any() else math.nan


def _classes(scores: Tensor) -> Tensor:
    return torch.arange(scores.shape[1])


def _ranks(scores: Tensor) -> Tensor:
    """Returns numbers from 0 to 1 in the same order. A sigmoid would make ties of large logits."""
    return torch.searchsorted(scores.unique(), scores.contiguous()).double() / max(1, len(scores))


class _Counted(OfClasses):
    """A metric of the true and false positives and negatives. A logit above 0 is a positive."""

    def update(self, batch: Scored) -> Tally:
        from torchmetrics.functional import classification

        logits, labels = found = Predictions.of(batch)
        options = {"average": None, "validate_args": False}
        counts = torch.zeros(logits.shape[1], 5, dtype=torch.int64)
        if len(labels) and found.exclusive:
            count, predicted = classification.multiclass_stat_scores, logits.argmax(1)
            counts += count(predicted, labels, logits.shape[1], **options)  # type: ignore[arg-type]
        elif len(labels):
            count, predicted = classification.multilabel_stat_scores, (logits > 0).long()  # type: ignore[assignment]
            counts += count(predicted, labels, logits.shape[1], **options)  # type: ignore[arg-type]
        return Tally((counts[:, :4].T.double(), torch.tensor(found.exclusive)))


class F1(_Counted):
    def compute(self, tally: Tally) -> float:
        (tp, fp, _, fn), exclusive = tally.sums
        values = 2 * tp / (2 * tp + fp + fn)
        return float(values[1] if exclusive and len(values) == 2 else values.nanmean())


class IoU(_Counted):
    def compute(self, tally: Tally) -> float:
        tp, fp, _, fn = tally.sums[0]
        return float((tp / (tp + fp + fn)).nanmean())


class BalancedAccuracy(_Counted):
    def compute(self, tally: Tally) -> float:
        (tp, fp, tn, fn), exclusive = tally.sums
        recalls = [tp / (tp + fn), *([] if exclusive else [tn / (tn + fp)])]
        return torch.stack(recalls).nanmean(0).nanmean().item()
