"""The built-in losses: functions of (output, target) with one value per example."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from auxfed_client.data.examples import IGNORED
from auxfed_common.errors import InputError

Measure = Callable[[Any, Any], Tensor]


def unwrapped(output: Any) -> Any:
    """Returns the output's logits if it names any, as Hugging Face's models do, or else itself."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


def logits(output: Any) -> Tensor:
    """Returns a model's output as a tensor."""
    output = unwrapped(output)
    if not isinstance(output, Tensor):
        raise InputError(
            f"loss: the model returns a {type(output).__name__}, and the built-in losses need a "
            "tensor. Give your own, as loss: module:function, or set loss: model"
        )
    return output.float() if output.dtype in (torch.bfloat16, torch.float16) else output


def one_tensor(target: Any) -> Tensor:
    if not isinstance(target, Tensor):
        raise InputError(
            f"loss: the target is a {type(target).__name__}, and the built-in losses need a "
            "tensor. Give your own, as loss: module:function, or set loss: model"
        )
    return target


def class_axes(scores: Tensor, target: Tensor) -> list[int]:
    """Returns which of the second and the last axis could hold the classes."""
    axes = sorted({1, scores.ndim - 1}) if scores.ndim > 1 else []
    return [a for a in axes if scores.shape[:a] + scores.shape[a + 1 :] == target.shape]


def without_channel(scores: Tensor, target: Tensor) -> Tensor:
    """Returns a mask of class numbers, [B, 1, ...] against scores [B, K, ...], as [B, ...]."""
    has_channel = target.ndim > 1 and scores.ndim == target.ndim and scores.shape[1] > 1
    if has_channel and target.shape == (scores.shape[0], 1, *scores.shape[2:]):
        return target[:, 0]
    return target


def class_targets(scores: Tensor, target: Tensor) -> Tensor:
    """Returns the targets as torch's cross-entropy takes them. A mask's floats become integers."""
    target = without_channel(scores, target)
    is_mask = target.ndim > 1 and target.ndim == scores.ndim - 1
    return target.long() if is_mask and target.is_floating_point() else target


def classes_second(output: Any, target: Any, class_axis: int | None = None) -> Tensor:
    """Returns scores as [examples, classes, ...]. `class_axis` decides where the shapes can't."""
    scores, target = logits(output), one_tensor(target)
    if scores.numel() == target.numel() and scores.shape[1:] in ((), (1,)):
        raise InputError(
            "loss: cross_entropy needs a score for each class, and the model gives one number for "
            "each example. For one logit set loss: binary_cross_entropy, and for regression mse"
        )
    if target.is_floating_point() and scores.shape == target.shape:  # class probabilities
        return scores
    if without_channel(scores, target) is not target:
        return scores
    axes = class_axes(scores, target)
    if not axes:
        raise InputError(
            f"loss: cross_entropy can't match outputs of shape {list(scores.shape[1:])} to "
            f"targets of shape {list(target.shape[1:])}; it needs a score for each class"
        )
    if len(axes) > 1 and class_axis not in axes:
        raise InputError(
            f"loss: with outputs of shape {list(scores.shape[1:])} it is unclear which axis "
            "holds the classes. Give your own loss, as loss: module:function"
        )
    return scores.movedim(class_axis if class_axis in axes else axes[0], 1)


def mean_over_positions(values: Tensor, counted: Tensor | None = None) -> Tensor:
    if values.ndim <= 1:
        return values
    if counted is None:
        return values.flatten(1).mean(1)
    return values.flatten(1).sum(1) / counted.flatten(1).sum(1).clamp(min=1)


def cross_entropy(output: Any, target: Tensor, class_axis: int | None = None) -> Tensor:
    scores = classes_second(output, target, class_axis)
    target = class_targets(scores, target)
    if scores.ndim == 3 and not target.is_floating_point():  # as rows, which lie side by side
        rows = scores.transpose(1, 2).flatten(0, 1)
        losses = functional.cross_entropy(rows, target.flatten(), reduction="none").view_as(target)
    else:
        losses = functional.cross_entropy(scores, target, reduction="none")
    return mean_over_positions(losses, None if target.is_floating_point() else target != IGNORED)


def paired(name: str, output: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the targets, as [examples, values]."""
    predicted, target = logits(output), one_tensor(target)
    if predicted.numel() != target.numel():
        raise InputError(
            f"loss: {name} can't match outputs of shape {list(predicted.shape[1:])} to targets of "
            f"shape {list(target.shape[1:])}"
        )
    return predicted.reshape(len(target), -1), target.reshape(len(target), -1)


def mse(output: Any, target: Tensor) -> Tensor:
    """Returns the mean of the squared errors of an example's outputs, without a factor ½."""
    predicted, target = paired("mse", output, target)
    return (predicted - target).square().mean(1)


def binary_cross_entropy(output: Any, target: Tensor) -> Tensor:
    """Returns the mean over an example's logits, each of which answers a question of its own."""
    scores, target = paired("binary_cross_entropy", output, target)
    target = target.to(scores.dtype)
    return functional.binary_cross_entropy_with_logits(scores, target, reduction="none").mean(1)


BUILT_IN: dict[str, Measure] = {
    "cross_entropy": cross_entropy,
    "binary_cross_entropy": binary_cross_entropy,
    "mse": mse,
}
