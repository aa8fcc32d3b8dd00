"""What a metric is: batches give statistics, statistics add up, and their sum gives the value."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from operator import add
from typing import Any, Literal

import torch
from torch import Tensor, nn

from auxfed_client.caching import cached_property
from auxfed_client.model import losses
from auxfed_client.model.criterion import Criterion, count_targets
from auxfed_client.model.metrics.calls import ClassCall, LossCalls
from auxfed_client.model.metrics.predictions import OWN_METRIC, Predictions, tensors
from auxfed_client.trees import Tree
from auxfed_common.errors import InputError


@dataclass(frozen=True)
class Statistics:
    """What a metric keeps of some examples: tensors that add up, or parts that it needs whole."""

    sums: tuple[Tensor, ...] = ()
    kept: tuple[Any, ...] = ()

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(tuple(map(add, self.sums, other.sums)), self.kept + other.kept)


@dataclass(frozen=True)
class Scored:
    """A batch that has been through the model and the loss."""

    output: Any
    targets: Tree
    weights: Tensor
    """Each example's weight in a mean."""
    loss: Tensor
    criterion: Criterion
    module: nn.Module
    calls: list[ClassCall]
    """The loss's calls of cross-entropy, if a metric or the mean needs them."""
    loss_again: Callable[[], Tensor]
    """Computes `loss` once more."""

    @cached_property
    def predictions(self) -> Predictions:
        """The output beside the targets. A model's own loss may shift a sequence's labels."""
        if not reads_tokens(self.criterion, self.output, self.targets, self.calls):
            return Predictions.of(self.output, self.targets, self.criterion)
        call, meaning = self.tokens(), self.criterion.meaning
        kind = meaning.outputs if meaning.normalises_twice else "logits"
        return Predictions.of_classes(call.scores, call.labels, call.ignored, kind)

    def paired(self) -> tuple[Tensor, Tensor]:
        """Returns a regression's outputs and targets, as [rows, values]."""
        return losses.paired("it", *tensors(self.output, self.targets))

    def tokens(self) -> ClassCall:
        """Returns what the loss classified."""
        if not _is_one(self.calls):
            raise InputError(
                "it scores the labels that the loss gives to torch's cross_entropy or nll_loss, "
                f"which it must call once, with class numbers. It made {len(self.calls)} calls. "
                + OWN_METRIC
            )
        call = self.calls[0]
        if not self._counted.equal(call.labels != call.ignored):
            raise InputError(
                "the loss leaves out some tokens by a mask of its own. Mark their labels with "
                "ignore_index instead, so that they can be told from the others"
            )
        return call

    def mass(self) -> Tensor:
        """Returns the weight of a loss of the whole batch, in a mean with other batches' losses.

        It is the number of targets that the loss counts, each with its class's weight.
        """
        criterion, examples = self.criterion, len(self.weights)
        if criterion.meaning.weighs_examples:
            return self.weights.sum()
        if not _is_one(self.calls):
            count = count_targets(self.module, self.targets, examples, criterion)
            return self.weights.mean() * count
        call = self.calls[0]
        labels = call.labels[self._counted].long()
        by_class = call.weights if call.reduced else None
        total = torch.ones_like(labels) if by_class is None else by_class[labels]
        mass: Tensor = self.weights.mean() * total.sum()
        return mass

    @cached_property
    def _counted(self) -> Tensor:
        """Which labels of the one call of cross-entropy reach the loss."""
        call, criterion = self.calls[0], self.criterion
        counted = call.labels != call.ignored
        if call.reduced or criterion.takes_classes:
            return counted
        with torch.enable_grad(), LossCalls(stand_in=True) as calls:
            loss = self.loss_again().sum()
        if not loss.requires_grad:
            return counted
        (slopes,) = torch.autograd.grad(loss, calls.stand_ins, materialize_grads=True)
        return torch.logical_and(counted, slopes != 0)


def _is_one(calls: list[ClassCall]) -> bool:
    return len(calls) == 1 and not calls[0].labels.is_floating_point()


def reads_tokens(criterion: Criterion, output: Any, targets: Tree, calls: list[ClassCall]) -> bool:
    """Returns whether a classifier's metrics score what the model gave to cross-entropy."""
    if criterion.built_in != "model" or not _is_one(calls) or not isinstance(targets, Tensor):
        return False
    return targets.ndim > 1 and getattr(losses.unwrapped(output), "shape", None) != targets.shape


class Metric(ABC):
    """A number that measures a model on some examples."""

    higher_is_better: bool | None = True
    by_example = False
    """Whether it is a mean over examples, which may then have unequal weights."""
    reads: Literal["classes", "numbers", "tokens"] | None = None
    """What it takes the outputs for: scores of classes, estimates, or the loss's own tokens."""

    @abstractmethod
    def update(self, batch: Scored) -> Statistics:
        """Returns what it keeps of a batch, or raises an `InputError` if that doesn't fit."""

    @abstractmethod
    def compute(self, stats: Statistics) -> float:
        """Returns its value, which is NaN where it is undefined."""
