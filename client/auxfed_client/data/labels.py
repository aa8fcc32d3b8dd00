"""From the targets that a source gives to the ones that a loss takes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from auxfed_client.data.examples import Data
from auxfed_client.errors import InputError
from auxfed_client.losses import IGNORED
from auxfed_client.partition import Rows

_BINS = 10


def as_classes(data: Data, own_outputs: int | None) -> Data:
    """Numbers the distinct labels from 0, in sorted order.

    Labels stay as they are if the user's own model has an output for each, since its outputs may
    already mean something, and if they are sequences.
    """
    if data.classes is not None:
        return data
    targets = {name: split.all_targets() for name, split in data.splits().items()}
    pooled = torch.cat([target.reshape(-1) for target in targets.values()])
    one_each = targets["train"].numel() == len(data.train)
    if not one_each:
        return data if pooled.is_floating_point() else _retarget(data, Tensor.long)
    if pooled.is_floating_point() and (fractional := pooled[pooled != pooled.round()]).numel():
        raise InputError(
            f"loss: cross_entropy needs class labels, and one label is {fractional[0]:g}. "
            "For regression, set loss: mse"
        )
    labels = pooled.long().unique()
    if own_outputs is not None and labels[0] >= 0 and labels[-1] < own_outputs:
        labels = torch.arange(own_outputs)
    numbered = _retarget(data, lambda target: torch.searchsorted(labels, target.long().view(-1)))
    return replace(numbered, classes=labels.tolist())


def _retarget(data: Data, change: Callable[[Tensor], Tensor]) -> Data:
    changed: dict[str, Any] = {}
    for name, split in data.splits().items():
        before = split.all_targets()
        after = change(before)
        if after.dtype != before.dtype or not after.equal(before):
            changed[name] = split.with_targets(after)
    return replace(data, **changed)


def count_outputs(data: Data, loss: str) -> int:
    """How many outputs a built-in model needs."""
    if data.classes is not None and loss != "mse":
        return len(data.classes)
    targets = data.train.all_targets()
    counts_classes = targets.ndim == 1 and not targets.is_floating_point() and targets.min() >= 0
    return int(targets.max()) + 1 if counts_classes and loss != "mse" else targets[0].numel()


def strata(data: Data) -> tuple[Rows, list[Any]]:
    """A group for each training example, and the groups' names, for partitions by label.

    They are the classes. A regression's targets are cut into ten groups of equal size, and a
    target with several values goes by their mean.
    """
    targets = data.train.all_targets()
    if data.classes is not None:
        return targets.numpy(), data.classes
    values = targets.reshape(len(targets), -1).double()
    means = values.masked_fill(values == IGNORED, 0).mean(1).numpy()
    distinct, groups = np.unique(means, return_inverse=True)
    if len(distinct) <= _BINS or (targets.ndim == 1 and not targets.is_floating_point()):
        return groups, [f"{value:g}" for value in distinct]
    edges = np.unique(np.quantile(means, np.arange(_BINS) / _BINS))
    return edges.searchsorted(means, "right") - 1, [f"≥ {edge:.3g}" for edge in edges]
