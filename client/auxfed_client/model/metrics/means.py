"""Metrics that are means: over examples, over tokens, or over predicted numbers."""

import torch
from torch import Tensor
from torch.nn import functional

from auxfed_client.model import losses
from auxfed_client.model.criterion import Criterion, count_targets
from auxfed_client.model.metrics.base import Metric, Scored, Tally


def ratio(tally: Tally) -> float:
    return (tally.sums[0] / tally.sums[1]).item()


def weighted(values: Tensor, weights: Tensor, skips_nan: bool = False) -> Tally:
    """Returns the weighted sum and its mass. Values that aren't one per example weigh alike."""
    values = values.double()
    if values.shape != weights.shape:
        weights = (weights.sum() / values.numel()).expand_as(values)
    if skips_nan:
        weights, values = weights * ~values.isnan(), values.nan_to_num()
    return Tally(((weights * values).sum(), weights.sum()))


def _unweighted(values: Tensor) -> Tally:
    return weighted(values, torch.ones_like(values, dtype=torch.float64))


class Mean(Metric):
    """A metric whose tally is a sum and its mass."""

    def compute(self, tally: Tally) -> float:
        return ratio(tally)


class Loss(Mean):
    higher_is_better, by_example = False, True

    def update(self, batch: Scored) -> Tally:
        if (criterion := batch.criterion).built_in != "model":
            return weighted(batch.loss, batch.weights)
        count = count_targets(batch.module, batch.targets, len(batch.weights), criterion.ignored)
        weight = batch.weights.mean() * count
        return weighted(batch.loss.where(weight > 0, 0), weight)


class Accuracy(Mean):
    by_example = True

    def update(self, batch: Scored) -> Tally:
        values = batch.criterion.accuracy()(batch.output, batch.targets)
        return weighted(values, batch.weights, skips_nan=True)  # examples without a label


class TokenAccuracy(Mean):
    def watches(self, criterion: Criterion) -> bool:
        return True

    def update(self, batch: Scored) -> Tally:
        scores, labels, ignored, _ = batch.tokens()
        return _unweighted((scores.argmax(1) == labels)[labels != ignored])


class Perplexity(TokenAccuracy):
    """e to the mean cross-entropy of a token, without the loss's class weights or smoothing."""

    higher_is_better = False

    def update(self, batch: Scored) -> Tally:
        scores, labels, ignored, _ = batch.tokens()
        values = functional.cross_entropy(
            losses.logits(scores), labels, ignore_index=ignored, reduction="none"
        )
        return _unweighted(values[labels != ignored])

    def compute(self, tally: Tally) -> float:
        return (tally.sums[0] / tally.sums[1]).exp().item()


class MeanAbsoluteError(Mean):
    higher_is_better = False

    def update(self, batch: Scored) -> Tally:
        predicted, targets = losses.paired("it", batch.output, batch.targets)
        return _unweighted((predicted.double() - targets).abs())


class R2(Metric):
    """The mean R² of the outputs whose targets vary.

    torchmetrics' own gives 1 wherever the squared errors sum to less than 1e-4.
    """

    def update(self, batch: Scored) -> Tally:
        predicted, targets = losses.paired("it", batch.output, batch.targets)
        return Tally(((predicted.double() - targets).square().sum(0),), (targets.double(),))

    def compute(self, tally: Tally) -> float:
        targets = torch.cat(tally.kept)
        spread = (targets - targets.mean(0)).square().sum(0)
        return (1 - tally.sums[0] / spread)[(targets != targets[0]).any(0)].mean().item()
