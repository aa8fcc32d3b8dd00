"""Watches what a loss passes to torch's own losses, once it has shifted or selected it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_OF_CLASSES = {functional.cross_entropy: "logits", functional.nll_loss: "log_probabilities"}
_OF_OTHERS = {
    functional.binary_cross_entropy_with_logits: "logits",
    functional.binary_cross_entropy: "probabilities",
    functional.multilabel_soft_margin_loss: "logits",
    functional.kl_div: "log_probabilities",
}


class ClassCall(NamedTuple):
    """A call of cross_entropy or nll_loss: scores with their classes second, and labels."""

    scores: Tensor
    labels: Tensor
    """Those of a class that weighs 0 have become `ignored`."""
    ignored: int
    weights: Tensor | None
    reduced: bool
    """Whether torch took their mean or sum. If not, the loss may go on to mask them itself."""


class LossCalls(TorchFunctionMode):
    """Records the calls of those of torch's losses that take logits or probabilities.

    With `stand_in`, each call that gives a loss for each label gives ones instead, so that the
    gradient for those ones shows which labels the loss goes on to count.
    """

    def __init__(self, stand_in: bool = False) -> None:
        super().__init__()
        self._stand_in = stand_in
        self.of_classes: list[ClassCall] = []
        self.inputs: list[tuple[str, Tensor]] = []
        """The scores of every call, of these and of others, after what torch takes them for."""
        self.stand_ins: list[Tensor] = []
        self.binary = False
        """Whether a binary cross-entropy was called."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if kind := _OF_CLASSES.get(func) or _OF_OTHERS.get(func):
            self.inputs.append((kind, args[0]))
        self.binary |= func in _OF_OTHERS and func is not functional.kl_div
        if func in _OF_CLASSES:
            labels, ignored, weights = args[1], kwargs["ignore_index"], kwargs["weight"]
            if weights is not None and not labels.is_floating_point():
                weightless = torch.isin(labels := labels.long(), (weights == 0).nonzero())
                labels = labels.masked_fill(weightless, ignored)
            reduced = kwargs["reduction"] != "none"
            self.of_classes.append(ClassCall(args[0], labels, ignored, weights, reduced))
            if self._stand_in and not reduced:
                self.stand_ins.append(torch.ones_like(result).requires_grad_())
                return self.stand_ins[-1].clone()
        return result
