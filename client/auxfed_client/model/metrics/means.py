"""Metrics that are means: over examples, over tokens, or over predicted numbers."""

import torch
from torch import Tensor
from torch.nn import functional

from auxfed_client.model import losses
from auxfed_client.model.metrics.base import Metric, Scored, Statistics
from auxfed_client.model.metrics.predictions import SKIPPED, Predictions, known


def ratio(stats: Statistics) -> float:
    return (stats.sums[0] / stats.sums[1]).item()


def weighted(values: Tensor, weights: Tensor) -> Statistics:
    """Returns the weighted sum of the values, and its mass."""
    weights = _row_weights(len(values), weights)
    return Statistics(((weights * values.double()).sum(), weights.sum()))


def _row_weights(rows: int, weights: Tensor) -> Tensor:
    """Returns the examples' weights, or their mean for each row if rows aren't examples.

    A graph's nodes, say, each weigh as much as their graph. Such a batch's examples weigh alike.
    """
    return weights if rows == len(weights) else weights.mean().expand(rows)


def _unweighted(values: Tensor) -> Statistics:
    return Statistics(
        (values.double().sum(), values.new_tensor(values.numel(), dtype=torch.float64))
    )


def hits(found: Predictions, examples: int) -> Tensor:
    """Returns [2, examples]: how many of each one's targets are predicted, and how many it has.

    Where the positions can't be dealt out evenly, as a batch of graphs' can't, each gets the mean.
    """
    counted = found.labels != SKIPPED
    both = torch.stack([counted & (found.decisions() == found.labels), counted]).flatten(1)
    if both.shape[1] % examples:
        return (both.sum(1, keepdim=True).double() / examples).expand(2, examples)
    return both.view(2, examples, both.shape[1] // examples).sum(2).double()


class Mean(Metric):
    """A metric whose stats is a sum and its mass."""

    def compute(self, stats: Statistics) -> float:
        return ratio(stats)


class Loss(Mean):
    higher_is_better, by_example = False, True

    def update(self, batch: Scored) -> Statistics:
        if batch.loss.ndim:
            return weighted(batch.loss, batch.weights)
        mass = batch.mass()
        return Statistics((mass * batch.loss.double().where(mass > 0, 0), mass))


class Accuracy(Mean):
    """The share of the targets that are predicted."""

    by_example, reads = True, "classes"

    def update(self, batch: Scored) -> Statistics:
        counts = hits(batch.predictions, len(batch.weights))
        return Statistics(tuple((batch.weights * count).sum() for count in counts))


class TokenAccuracy(Mean):
    """The share of the tokens that are predicted.

    It scores the very logits and labels that the loss gives to torch's `cross_entropy` or
    `nll_loss`, which the loss must call once. They are therefore shifted as the model shifts them,
    and leave out the `ignore_index` and classes that weigh 0. It is refused if the loss, or a model
    that returns its own, masks tokens by hand.
    """

    reads = "tokens"

    def update(self, batch: Scored) -> Statistics:
        call = batch.tokens()
        return _unweighted((call.scores.argmax(1) == call.labels)[call.labels != call.ignored])


class Perplexity(TokenAccuracy):
    """e to the mean cross-entropy of a token, without the loss's class weights or smoothing.

    It reads the same tokens as `token_accuracy`. `exp(test_loss)` may differ from it, since
    `cross_entropy` weighs each sequence alike.
    """

    higher_is_better = False

    def update(self, batch: Scored) -> Statistics:
        call, criterion = batch.tokens(), batch.criterion
        scores = losses.logits(call.scores)
        if (
            criterion.meaning.normalises_twice
            and known(criterion.meaning.outputs) == "probabilities"
        ):
            scores = scores.log()
        values = functional.cross_entropy(
            scores, call.labels, ignore_index=call.ignored, reduction="none"
        )
        return _unweighted(values[call.labels != call.ignored])

    def compute(self, stats: Statistics) -> float:
        return (stats.sums[0] / stats.sums[1]).exp().item()


class MeanAbsoluteError(Mean):
    """The mean absolute error, over all outputs."""

    higher_is_better, reads = False, "numbers"

    def update(self, batch: Scored) -> Statistics:
        predicted, targets = batch.paired()
        return _unweighted((predicted.double() - targets).abs())


class R2(Metric):
    """The mean R² of the outputs whose targets vary.

    torchmetrics' own gives 1 wherever the squared errors sum to less than 1e-4.
    """

    reads = "numbers"

    def update(self, batch: Scored) -> Statistics:
        predicted, targets = batch.paired()
        return Statistics(((predicted.double() - targets).square().sum(0),), (targets.double(),))

    def compute(self, stats: Statistics) -> float:
        targets = torch.cat(stats.kept)
        spread = (targets - targets.mean(0)).square().sum(0)
        return (1 - stats.sums[0] / spread)[(targets != targets[0]).any(0)].mean().item()
