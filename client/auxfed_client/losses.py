"""Losses and metrics: functions of (output, target) that give one value per example."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from auxfed_client.errors import InputError
from auxfed_client.settings import is_reference
from auxfed_client.usercode import Reference

Measure = Callable[[Any, Tensor], Tensor]

IGNORED = -100
"""PyTorch's mark for a position in a sequence that has no target."""
_FEW_CLASSES = 16
"""Fewer don't fill a CPU's vector registers, so the softmax is faster across the examples."""


def logits(output: Any) -> Tensor:
    """A model's output as a tensor. Hugging Face's and some of torchvision's wrap theirs."""
    output = getattr(output, "logits", output)
    if not isinstance(output, Tensor):
        raise InputError(
            f"loss: the model returns a {type(output).__name__}, and the built-in losses need a "
            "tensor. Give your own, as loss: module:function"
        )
    return output


def _classes_second(output: Any, target: Tensor) -> Tensor:
    """Scores as [examples, classes, ...]. Sequence models usually put the classes last."""
    scores = logits(output)
    if target.is_floating_point() and scores.shape == target.shape:  # class probabilities
        return scores
    last = scores.shape[:-1] == target.shape
    second = scores.shape[:1] + scores.shape[2:] == target.shape
    if not (last or second) or scores.ndim < 2:
        raise InputError(
            f"loss: cross_entropy can't match outputs of shape {list(scores.shape[1:])} to "
            f"targets of shape {list(target.shape[1:])}; it needs a score for each class"
        )
    if last and second and scores.ndim > 2:
        raise InputError(
            f"loss: with outputs of shape {list(scores.shape[1:])} it is unclear which axis "
            "holds the classes. Give your own loss, as loss: module:function"
        )
    return scores if second else scores.movedim(-1, 1)


def _mean_over_positions(values: Tensor, target: Tensor) -> Tensor:
    if values.ndim == 1:
        return values
    if target.is_floating_point():
        return values.flatten(1).mean(1)
    return values.flatten(1).sum(1) / (target != IGNORED).flatten(1).sum(1).clamp(min=1)


def cross_entropy(output: Any, target: Tensor) -> Tensor:
    scores = _classes_second(output, target)
    if scores.is_cpu and target.ndim == 1 and scores.shape[1] < _FEW_CLASSES < len(scores):
        return functional.nll_loss(scores.T.log_softmax(0).T, target, reduction="none")
    losses = functional.cross_entropy(scores, target, reduction="none")
    return _mean_over_positions(losses, target)


def accuracy(output: Any, target: Tensor) -> Tensor:
    predicted = _classes_second(output, target).argmax(1)
    right = predicted == (target.argmax(1) if target.is_floating_point() else target)
    return _mean_over_positions(right.double(), target)


def mse(output: Any, target: Tensor) -> Tensor:
    """The mean of the squared errors of an example's outputs, without a factor ½."""
    predicted = logits(output)
    if predicted.numel() != target.numel():
        raise InputError(
            f"loss: mse can't match outputs of shape {list(predicted.shape[1:])} to targets of "
            f"shape {list(target.shape[1:])}"
        )
    return (predicted.reshape(target.shape) - target).square().reshape(len(target), -1).mean(1)


def load_measure(key: str, name: str) -> Measure:
    """The loss or metric that the setting `key` names."""
    if not is_reference(name):
        return {"cross_entropy": cross_entropy, "mse": mse}[name]
    function = Reference(key, name).load()

    def checked(output: Any, target: Tensor) -> Tensor:
        values = torch.as_tensor(function(output, target))
        if values.shape not in ((len(target),), (len(target), 1)):
            raise InputError(
                f"{key}: {name} must give one value per example, and gave shape "
                f'{list(values.shape)} for {len(target)} examples. Try reduction="none"'
            )
        return values.reshape(-1)

    return checked
