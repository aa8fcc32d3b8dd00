"""Finds where a loss pairs outputs with targets in another way than a metric does.

A loss may shift, renumber, transform or mask its targets. Each check gives it outputs that the
metric would call perfect, and looks for others that the loss likes as well or better.
"""

from math import inf, isclose

import torch
from torch import Tensor
from torch.nn import functional

from auxfed.preparation.tried_batch import TriedBatch
from auxfed_client.model.metrics.calls import LossCalls
from auxfed_client.model.metrics.predictions import SKIPPED, Predictions

_MASKS = "the loss leaves out some targets by a mask of its own"
_TRANSFORMS = "the loss shifts, renumbers or transforms the targets or the outputs in its own way"
_SURE = 0.999


def _same(a: float, b: float) -> bool:
    return isclose(a, b, rel_tol=1e-6)


def _lower(a: float, b: float) -> bool:
    return a < b and not _same(a, b)


class _Classifier:
    """Makes outputs that predict any labels, on the scale of those that the model gives."""

    def __init__(self, tried: TriedBatch, scores: Tensor) -> None:
        self._tried, self._like = tried, scores
        numbers = torch.arange(scores.numel()).view(scores.shape)
        found = Predictions.of(numbers, tried.batch.targets, tried.criterion)
        self.labels, self.exclusive = found.labels, found.exclusive
        self._places, self.classes = found.scores, found.scores.shape[1] if found.exclusive else 2
        in_range = scores.min() >= 0 and scores.max() <= 1 and scores.any()
        self._kind = (
            found.kind or tried.ending(scores) or ("probabilities" if in_range else "logits")
        )

    def value(self, labels: Tensor) -> float:
        chances = functional.one_hot(labels, self.classes) if self.exclusive else labels
        return self._tried.value(self._output(_SURE * chances + (1 - _SURE) / self.classes))

    def wishes(self) -> tuple[Tensor, Tensor]:
        """Returns the labels that the loss pulls an undecided output towards, and where it does."""
        undecided = self._output(torch.full(self._places.shape, 1 / self.classes))
        slopes = self._tried.slopes(undecided).flatten()[self._places]
        if self.exclusive:
            return slopes.argmin(1), slopes.any(1)
        return (slopes < 0).long(), slopes != 0

    def in_empty_masks(self, flat: Tensor) -> Tensor:
        """Marks images that are `flat` throughout and have no positive, for which Dice is 0/0."""
        rows, examples = len(flat), len(self._like)
        by_row = not self.exclusive and self._like.ndim == 2
        shape = (examples, -1, 1 if self.exclusive or by_row else flat.shape[1])
        empty = (flat & (self.labels <= 0)).view(shape)
        whole = empty.all(1, keepdim=True) & (empty.shape[1] > 1)
        return whole.expand_as(empty).reshape(rows, *flat.shape[1:])

    def _output(self, chances: Tensor) -> Tensor:
        values = chances.double()
        if self._kind == "logits" and not self.exclusive:
            values = values.logit()
        elif self._kind == "logits":
            values = values.log() - values.log().mean(1, keepdim=True)
        elif self._kind == "log_probabilities":
            values = values.log()
        output = self._like.new_empty(self._like.numel())
        output[self._places] = values.to(output)
        return output.view(self._like.shape)


def misread_classes(tried: TriedBatch, scores: Tensor) -> str | None:
    """Returns why the outputs can't be scored against the targets' classes, if they can't."""
    model = _Classifier(tried, scores)
    counted, labels = model.labels != SKIPPED, model.labels.clamp(min=0)
    wished, pulled = model.wishes()
    wrong = (labels + 1) % model.classes
    with LossCalls() as calls:
        perfect, all_wrong = model.value(labels), model.value(wrong)
    widths = [call.scores.shape[1] for call in calls.of_classes if call.scores.ndim > 1]
    if model.exclusive and widths and max(widths) < model.classes:
        return f"the loss takes only {max(widths)} of the {model.classes} outputs for classes"
    if not pulled.any() and _same(perfect, all_wrong):
        undecided = tried.value(scores)
        if _same(perfect, undecided):  # the loss doesn't go through this output
            return _misread_by_model(tried)
        return "the loss doesn't take the outputs for the scores of the targets' classes"
    if _lower(all_wrong, perfect) or _lower(model.value(wished.where(pulled, labels)), perfect):
        return _TRANSFORMS
    if (pulled & ~counted).any():
        return "the loss counts some targets that aren't the number of a class"
    flat = counted & ~pulled & ~model.in_empty_masks(~pulled)
    if flat.any() and _same(model.value(wrong.where(flat, labels)), perfect):
        return _MASKS
    return None


def _misread_by_model(tried: TriedBatch) -> str | None:
    """Compares the targets with the labels that a model gave to cross-entropy."""
    targets = tried.batch.targets
    for call in tried.calls[:1] if len(tried.calls) == 1 else ():
        if not call.labels.flatten().double().equal(targets.flatten().double()):
            return _TRANSFORMS
    if tried.criterion.built_in == "model" and targets.numel() > len(targets) and not tried.calls:
        return "the model's loss isn't computed from the output that it returns"
    return None


def misread_numbers(tried: TriedBatch, scores: Tensor) -> str | None:
    """Returns why the outputs aren't estimates of the targets, if they aren't."""
    targets = tried.batch.targets
    if not isinstance(targets, Tensor) or targets.numel() != scores.numel():
        return None  # the metric has accepted them as they are
    targets = targets.reshape(scores.shape).to(scores)
    missing, targets = targets.isnan(), targets.nan_to_num(0)
    if missing.any():
        return "some targets are NaN"
    perfect, slopes = tried.value(targets), tried.slopes(targets)
    spread = (targets - targets.mean()).abs().mean().item() or 1
    # A step this long isn't won by a small penalty on the outputs, or by rounding.
    nearby = (targets - share * spread * slopes.sign() for share in (0.1, 1))
    if perfect == inf or any(_lower(tried.value(each), perfect) for each in nearby):
        return _TRANSFORMS
    off = targets + spread * torch.linspace(0.5, 1, targets.numel()).view(targets.shape)
    flat = tried.slopes(off) == 0
    if flat.any() and not flat.all() and _same(tried.value(off.where(flat, targets)), perfect):
        return _MASKS
    return None
