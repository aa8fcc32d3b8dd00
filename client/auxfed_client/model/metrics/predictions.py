"""A classifier's outputs beside its targets, as a row of scores for each position."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from auxfed_client.model import losses
from auxfed_client.model.criterion import Criterion
from auxfed_common.errors import InputError

THRESHOLDS = {"logits": 0.0, "probabilities": 0.5, "log_probabilities": math.log(0.5)}
"""The output that stands for a probability of ½, for each value of `evaluation.outputs`."""
SKIPPED = -1
OWN_METRIC = "Write the metric as a function of (output, target), and list it as module:function"


class UnknownOutputs(InputError):
    """A metric depends on what the outputs are, and `evaluation.outputs` doesn't say."""


def known(kind: str | None) -> str:
    """Returns what the outputs are, for a metric that depends on it."""
    if kind is None:
        raise UnknownOutputs(
            "it depends on what the model's outputs are. Set evaluation.outputs to logits, "
            "probabilities or log_probabilities"
        )
    return kind


class Predictions(NamedTuple):
    """Scores, [n, K], and their labels, which are `SKIPPED` where there is none."""

    scores: Tensor
    labels: Tensor
    """[n] if each position has one of the K classes, or else [n, K] of 0 and 1."""
    kind: str | None
    """What the scores are, if that is known."""

    @property
    def exclusive(self) -> bool:
        return self.labels.ndim == 1

    @classmethod
    def of(cls, output: Any, targets: Any, criterion: Criterion) -> "Predictions":
        """Pairs each position of the output with the same position of the targets."""
        scores, labels = tensors(output, targets)
        kind = criterion.meaning.outputs
        ignored = criterion.ignored
        axis = criterion.meaning.softmax_axis
        if scores.numel() == labels.numel() and not criterion.takes_classes:
            labels = labels.reshape(scores.shape)
            if axis is None:
                return cls(*_independent(scores, labels, criterion), kind)
        if scores.shape == labels.shape:  # one-hot, or probabilities
            scores, labels = (each.movedim(axis or 1, 1) for each in (scores, labels))
            top, labels = labels.double().max(1)
            labels, ignored = labels.where((top > 0) & (top <= 1), SKIPPED), SKIPPED
        else:
            labels = losses.without_channel(scores, labels)
            if labels.is_floating_point() and (labels != labels.round()).any():
                raise InputError(f"it needs targets that are class numbers. {OWN_METRIC}")
            scores = losses.classes_second(scores, labels, criterion.class_axis or axis)
            weights = getattr(criterion.function, "weight", None)
            if criterion.takes_classes and weights is not None and labels.ndim > 1:
                weightless = torch.isin(labels := labels.long(), (weights == 0).nonzero())
                labels = labels.masked_fill(weightless, SKIPPED)
        return cls.of_classes(scores, labels, ignored, kind)

    @classmethod
    def of_classes(
        cls, scores: Tensor, labels: Tensor, ignored: int, kind: str | None
    ) -> "Predictions":
        """Takes scores with their classes second, and class numbers."""
        labels, scores = labels.long().flatten(), scores.movedim(1, -1).flatten(0, -2)
        counted = (labels != ignored) & (labels >= 0) & (labels < scores.shape[1])
        return cls(scores, labels.where(counted, SKIPPED), kind)

    def labelled(self) -> "Predictions":
        """Returns the positions that have a label, on the CPU."""
        rows = self.labels != SKIPPED if self.exclusive else (self.labels != SKIPPED).any(1)
        return Predictions(self.scores[rows].cpu(), self.labels[rows].cpu(), self.kind)

    def decisions(self) -> Tensor:
        """Returns the predicted labels, in the shape of `labels`."""
        if self.exclusive:
            return self.scores.argmax(1)
        return (self.scores > THRESHOLDS[known(self.kind)]).long()

    def log_probabilities(self) -> Tensor:
        scores, kind = self.scores.double(), known(self.kind)
        if kind == "probabilities":
            return scores.log()
        if self.exclusive:
            return scores.log_softmax(1)
        return torch.nn.functional.logsigmoid(scores) if kind == "logits" else scores


def tensors(output: Any, targets: Any) -> tuple[Tensor, Tensor]:
    """Returns the output, or its `logits`, and the targets. Each must be one tensor."""
    for name, part in {"output": losses.unwrapped(output), "target": targets}.items():
        if not isinstance(part, Tensor):
            raise InputError(
                f"the {name} is a {type(part).__name__}, and not one tensor. {OWN_METRIC}"
            )
    return losses.logits(output), targets


def _independent(scores: Tensor, labels: Tensor, criterion: Criterion) -> tuple[Tensor, Tensor]:
    """Returns a column for each label: for each channel of an image, or each column of a row."""
    columns = scores.shape[1] if scores.ndim == 2 or scores.ndim > 3 else 1
    scores, labels = (
        (each.movedim(1, -1) if each.ndim > 3 else each).reshape(-1, columns)
        for each in (scores, labels.double())
    )
    skipped = labels == criterion.ignored
    soft = (criterion.is_binary or criterion.meaning.soft_labels) & (labels > 0) & (labels < 1)
    if not (skipped | soft | (labels == 0) | (labels == 1)).all():
        raise InputError(
            f"with one output for each target, it needs targets of 0 and 1. {OWN_METRIC}"
        )
    return scores, (labels > 0.5).long().masked_fill(skipped, SKIPPED)
