"""What a metric is: batches give tallies, tallies add up, and their sum gives the value."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from auxfed_client.model.criterion import Criterion
from auxfed_client.trees import Tree
from auxfed_common.errors import InputError


@dataclass(frozen=True)
class Tally:
    """What a metric keeps of some examples: tensors that add up, or parts that it needs whole."""

    sums: tuple[Tensor, ...] = ()
    kept: tuple[Any, ...] = ()

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(tuple(map(add, self.sums, other.sums)), self.kept + other.kept)


class Tokens(NamedTuple):
    """What a loss gave to cross-entropy: scores with their classes second, and labels."""

    scores: Tensor
    labels: Tensor
    ignored: int
    reduced: bool
    """Whether torch took their mean or sum. If not, the loss may go on to mask them itself."""


class TokenWatcher(TorchFunctionMode):
    """Notes each call of cross-entropy, and so sees the labels as the loss has shifted them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Tokens] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (functional.cross_entropy, functional.nll_loss):
            labels, ignored = args[1], kwargs["ignore_index"]
            if (weight := kwargs["weight"]) is not None and not labels.is_floating_point():
                labels = labels.where(~torch.isin(labels, (weight == 0).nonzero()), ignored)
            self.calls.append(Tokens(args[0], labels, ignored, kwargs["reduction"] != "none"))
        return func(*args, **(kwargs or {}))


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
    calls: list[Tokens]
    """The loss's calls of cross-entropy, if some metric `watches`."""

    def tokens(self) -> Tokens:
        """Returns what the loss classified."""
        if len(self.calls) != 1 or self.calls[0].labels.is_floating_point():
            raise InputError(
                "it scores the labels that the loss gives to torch's cross_entropy or nll_loss, "
                f"which it must call once, with class numbers. It made {len(self.calls)} calls"
            )
        if not self.calls[0].reduced and self._masks_by_hand():
            raise InputError(
                "the loss leaves out some tokens by a mask of its own. Mark their labels with "
                "ignore_index instead, so that they can be told from the others"
            )
        return self.calls[0]

    def _masks_by_hand(self) -> bool:
        """Returns whether the loss has no gradient for a token that it gets wrong."""
        if self.criterion.built_in or not isinstance(self.output, Tensor):
            return False
        with torch.enable_grad(), TokenWatcher() as watcher:
            output = self.output.detach().clone().requires_grad_()
            loss = self.criterion.of(output, self.targets, len(self.weights))
            scores, labels, ignored, _ = watcher.calls[0]
            (slope,) = torch.autograd.grad(loss.sum(), scores)
        return bool(
            ((slope == 0).all(1) & (scores.argmax(1) != labels) & (labels != ignored)).any()
        )


class Metric(ABC):
    """A number that measures a model on some examples."""

    higher_is_better: bool | None = True
    by_example = False
    """Whether it is a mean over examples, which may then have unequal weights."""

    def watches(self, criterion: Criterion) -> bool:
        """Returns whether it needs `Scored.tokens`."""
        return False

    @abstractmethod
    def update(self, batch: Scored) -> Tally:
        """Returns what it keeps of a batch, or raises an `InputError` if that doesn't fit."""

    @abstractmethod
    def compute(self, tally: Tally) -> float:
        """Returns its value, which is NaN where it is undefined."""
