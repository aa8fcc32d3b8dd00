"""Finds where a loss pairs outputs with targets in another way than a metric does.

A loss may shift, renumber, transform or mask its targets. Each check gives it outputs that the
metric would call perfect, and looks for others that the loss likes as well or better.

The checks run before round 1, on up to 128 held-out examples. If the loss prefers other outputs, as
a cumulative ordinal loss does, or takes no notice of some targets or outputs, accuracy is left out
and a metric that you asked for is refused. The same goes for an output that is a tuple, and for
targets of ±1. To skip positions, give them the loss's `ignore_index`. In any other case, write the
metric as a function.
"""

from functools import cached_property
from math import inf, isclose

import torch
from torch import Tensor
from torch.nn import functional

from auxfed.evaluation.tried_batch import TriedBatch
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
        return self._tried.value(self._predicting(labels))

    def pulls(self, labels: Tensor) -> Tensor:
        """Returns where the loss has a slope, at the output that predicts these labels."""
        slopes = self._slopes(self._predicting(labels))
        return slopes.any(1) if self.exclusive else slopes != 0

    def wishes(self) -> tuple[Tensor, Tensor]:
        """Returns the labels that the loss pulls an undecided output towards, and where it does."""
        slopes = self._undecided_slopes
        if self.exclusive:
            return slopes.argmin(1), slopes.any(1)
        return (slopes < 0).long(), slopes != 0

    def misread_by_argmax(self) -> str | None:
        """Returns why the highest of scores that no softmax joins isn't the predicted class."""
        may_add_up = self._kind != "logits" and self._like.min() == self._like.max()
        joined = self._tried.criterion.meaning.softmax_axis is not None or may_add_up
        if joined or not self.exclusive:
            return None
        slopes, counted = self._undecided_slopes, self.labels != SKIPPED
        own = functional.one_hot(self.labels.clamp(min=0), self.classes).bool() & counted[:, None]
        noticed = slopes.any(0) | self._slopes(self._like).any(0)
        if len(unused := (own.any(0) & ~noticed).nonzero()):
            return f"the loss takes no notice of output {int(unused[0])}"
        rivals = (slopes < 0) & ~own & counted[:, None]
        if not rivals.any():
            return None
        tied = rivals & slopes.isclose((slopes * own).sum(1, keepdim=True), rtol=1e-4, atol=0)

        def with_rivals_at(chance: float) -> float:
            chances = torch.where(own, _SURE, 1 - _SURE).masked_fill(rivals, chance)
            return self._tried.value(self._output(chances, exclusive=False))

        cumulative = tied.any() or _lower(with_rivals_at(_SURE), with_rivals_at(0.95))
        return "the loss wants other outputs as high as the label's" if cumulative else None

    def in_empty_masks(self, flat: Tensor) -> Tensor:
        """Marks images that are `flat` throughout and have no positive, for which Dice is 0/0."""
        rows, examples = len(flat), len(self._like)
        by_row = not self.exclusive and self._like.ndim == 2
        shape = (examples, -1, 1 if self.exclusive or by_row else flat.shape[1])
        empty = (flat & (self.labels <= 0)).view(shape)
        whole = empty.all(1, keepdim=True) & (empty.shape[1] > 1)
        return whole.expand_as(empty).reshape(rows, *flat.shape[1:])

    @cached_property
    def _undecided_slopes(self) -> Tensor:
        chances = torch.full(self._places.shape, 1 / self.classes)
        return self._slopes(self._output(chances, self.exclusive))

    def _slopes(self, output: Tensor) -> Tensor:
        return self._tried.slopes(output).flatten()[self._places]

    def _predicting(self, labels: Tensor) -> Tensor:
        chances = functional.one_hot(labels, self.classes) if self.exclusive else labels
        return self._output(_SURE * chances + (1 - _SURE) / self.classes, self.exclusive)

    def _output(self, chances: Tensor, exclusive: bool) -> Tensor:
        values = chances.double()
        if self._kind == "logits" and not exclusive:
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
    if flat.any():  # a loss that keeps only the easiest examples has no mask
        flat &= ~model.pulls(labels.where(flat, wrong))
    if flat.any() and _same(model.value(wrong.where(flat, labels)), perfect):
        return _MASKS
    return model.misread_by_argmax()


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
    if flat.any():  # a loss that keeps only the smallest errors has no mask
        flat &= tried.slopes(targets.lerp(off, 0.1).where(flat, off)) == 0
    if flat.any() and not flat.all() and _same(tried.value(off.where(flat, targets)), perfect):
        return _MASKS
    return None
