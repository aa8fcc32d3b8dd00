"""From the targets that a source gives to the ones that a loss takes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from auxfed_client.data.examples import IGNORED, Data
from auxfed_client.data.limits import check_size
from auxfed_client.data.partition import Indices
from auxfed_common.errors import InputError

_BINS = 10
_ROUNDING = 0.02
"""How far from 1 probabilities may add up, as they do when saved with few digits."""
_CLASS_BYTES = 40
"""What each integer in a list takes."""


def as_classes(data: Data, own_outputs: int | None) -> Data:
    """Numbers the distinct labels from 0, in sorted order.

    Labels stay as they are if the user's own model has an output for each, since its outputs may
    already mean something, and if they are sequences.
    """
    if data.classes is not None or not _labelled(data):
        return data
    pooled = _pooled(data)
    if not _one_each(data):
        if pooled.is_floating_point() or _are_one_hot(data, own_outputs):
            return _retarget(
                data, lambda target: target if target.is_floating_point() else target.double()
            )
        return _retarget(data, Tensor.long)
    if pooled.is_floating_point() and (fractional := pooled[pooled != pooled.round()]).numel():
        raise InputError(
            f"loss: cross_entropy needs class labels, and one label is {fractional[0]:g}. "
            "For regression, set loss: mse"
        )
    labels = pooled.long().unique()
    if own_outputs is not None and labels[-1] < own_outputs:
        if labels[0] == IGNORED and labels[1:].ge(0).all():
            raise InputError(
                f"loss: the label {IGNORED} marks examples to skip, and cross_entropy skips only "
                "positions in a sequence. Drop those examples, or use torch.nn:CrossEntropyLoss"
            )
        if labels[0] >= 0:
            return replace(_numbered(data, torch.arange(own_outputs)), classes_are_given=True)
    return _numbered(data, labels)


def as_listed(data: Data, classes: list[int | str]) -> Data:
    """Numbers the labels in the order of `data.classes`, and refuses any other."""
    if not (_labelled(data) and _one_each(data)):
        raise InputError("data.classes: it needs one label for each example. Remove it")
    values = _pooled(data).unique()
    found = [
        data.classes[v] if data.classes else int(v) if v % 1 == 0 else v for v in values.tolist()
    ]
    numbers = {str(name): number for number, name in enumerate(classes)}
    for label in (label for label in found if str(label) not in numbers):
        raise InputError(f"data.classes: an example has the label {label!r}, which isn't listed")
    places = torch.tensor([numbers[str(label)] for label in found])
    listed = _retarget(data, lambda y: places[torch.searchsorted(values, y.reshape(-1).to(values))])
    return replace(listed, classes=[*classes], classes_are_given=True)


def _are_one_hot(data: Data, outputs: int | None) -> bool:
    """Returns whether integer targets are one-hot rows, and not a class for each position."""
    rows = torch.cat([split.all_targets() for split in data.splits().values()])
    if rows.ndim != 2 or outputs not in (None, rows.shape[1]) or data.train.form.collated:
        return False
    return bool(((rows == 0) | (rows == 1)).all() and (rows.sum(1) == 1).all())


def as_they_are(data: Data, own_outputs: int | None, ignored: int) -> Data:
    """Notes the classes for a loss that goes by the labels themselves, as class weights do."""
    if data.classes is not None or not _labelled(data) or _pooled(data).is_floating_point():
        return data
    data, pooled = _retarget(data, Tensor.long), _pooled(data)
    if own_outputs is None and _one_each(data) and pooled.min() < 0 and ignored not in pooled:
        return as_classes(data, None)  # such as ±1, for a built-in model
    outputs = own_outputs or int(pooled.max()) + 1
    known = _one_each(data) and pooled.min() >= 0 and pooled.max() < outputs
    if not known:
        return data
    check_size(
        _CLASS_BYTES * outputs,
        f"loss: it takes the label {outputs - 1:,} as a class number, and a list of that many",
        "Number the classes from 0, or set loss: cross_entropy, which does so",
    )
    return replace(_numbered(data, torch.arange(outputs)), classes_are_given=bool(own_outputs))


def as_binary(data: Data) -> Data:
    """Makes two labels, such as ±1, into 0 and 1. Probabilities stay as they are."""
    if not _labelled(data):
        return data
    labels = _pooled(data).unique()
    whole = bool((labels == labels.long()).all())
    outside = [label for label in labels.tolist() if not 0 <= label <= 1]
    if data.classes is None and _one_each(data) and whole:
        if outside and len(labels) == 2:
            return _numbered(data, labels.long())
        if not outside and not data.train.form.collated:
            return replace(_numbered(data, torch.arange(2)), classes_are_given=True)
    if outside:
        found = f"the classes are {data.classes[:9]}" if data.classes else f"one is {outside[0]}"
        raise InputError(
            f"loss: binary cross-entropy needs two classes, or targets from 0 to 1, and {found}"
        )
    return data


def check_range(data: Data, outputs: int, ignored: int) -> None:
    """Refuses a label for which the model has no score."""
    for name, split in data.splits().items():
        if data.classes is not None and len(data.classes) <= outputs:
            return
        values = split.target_values()
        if values is None or values.is_floating_point():
            continue
        wrong = values[((values < 0) | (values >= outputs)) & (values != ignored)].tolist()
        if wrong and data.classes is not None:
            numbers = [c for c in data.classes if isinstance(c, int) and not 0 <= c < outputs]
            wrong = numbers[:1] if 0 in data.classes and numbers else [data.classes[wrong[0]]]
        if wrong:
            raise InputError(
                f"loss: the {name} examples have the label {wrong[0]!r}, and the model scores only "
                f"{outputs} classes. Give it more outputs or, if that label marks positions to "
                f"skip, use the loss nn.CrossEntropyLoss(ignore_index={wrong[0]!r})"
            )


def _labelled(data: Data) -> bool:
    return all(split.form.labelled for split in data.splits().values())


def _pooled(data: Data) -> Tensor:
    return torch.cat([split.all_targets().reshape(-1) for split in data.splits().values()])


def _one_each(data: Data) -> bool:
    return data.train.all_targets().numel() == len(data.train)


def _numbered(data: Data, labels: Tensor) -> Data:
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


def count_outputs(data: Data, by_class: bool) -> int:
    """Returns how many outputs a built-in model needs.

    With `by_class`, the loss may want one for each class.
    """
    if data.classes is not None and by_class:
        return len(data.classes)
    targets = data.train.all_targets()
    counts_classes = targets.ndim == 1 and not targets.is_floating_point()
    counts_classes = counts_classes and bool(((targets >= 0) | (targets == IGNORED)).all())
    return int(targets.max()) + 1 if counts_classes and by_class else targets[0].numel()


def with_positions(data: Data) -> Data:
    """Notes integer targets that a loss takes as a class for each position."""
    many = data.classes is None and _labelled(data) and not _one_each(data)
    return replace(data, by_position=many and not data.train.all_targets().is_floating_point())


def label_columns(data: Data) -> Tensor | None:
    """Returns the training targets if they have a column for each label, as one-hot ones do."""
    targets = data.train.all_targets()
    if targets.ndim != 2 or targets.shape[1] < 2 or data.by_position:
        return None
    rows = targets.double()
    are_shares = (rows >= 0).all() and ((rows.sum(1) - 1).abs() < _ROUNDING).all()
    return rows if are_shares or ((rows == 0) | (rows == 1)).all() else None


def check_single_label(data: Data) -> None:
    """Refuses targets with several labels each, which cross_entropy would take as probabilities."""
    targets = data.train.all_targets().double()
    if targets.min() >= 0 and targets.max() <= 1 and targets.sum(1).max() > 1 + _ROUNDING:
        raise InputError(
            f"loss: cross_entropy needs one class for each example, and some have "
            f"{targets.sum(1).max():g}. For several labels, set loss: binary_cross_entropy"
        )


def check_shares(data: Data) -> None:
    """Refuses several label columns that cross_entropy would take for classes' probabilities."""
    rows = data.train.all_targets().double()
    if rows.min() < 0 or ((rows.sum(1) - 1).abs() > _ROUNDING).any():
        raise InputError(
            "loss: cross_entropy needs the columns of data.label to add up to 1 in each row. For "
            "other targets, set it to mse, binary_cross_entropy or a loss of your own"
        )


def strata(data: Data) -> tuple[Indices, list[Any]]:
    """Returns a group for each training example, and the groups' names, for partitions by label.

    They are the classes. One with several labels goes by its rarest. A regression's targets are cut
    into ten groups of equal size, and any other target with several values goes by their mean.
    """
    if not data.train.form.labelled:
        raise InputError(
            "partition.kind: splitting by label needs one target of one shape for each example. "
            "Use iid or quantity, or give a dataset for each client"
        )
    targets = data.train.all_targets()
    if data.classes is not None:
        return targets.numpy(), data.classes
    if (rows := label_columns(data)) is not None:
        count, is_top = rows.shape[1], rows == rows.amax(1, keepdim=True)
        rarest = (is_top / rows.sum(0).clamp(min=1e-9)).argmax(1).where(rows.any(1), count)
        used, groups = np.unique(rarest, return_inverse=True)
        return groups, [label if label < count else "none" for label in used.tolist()]
    return strata_by_mean(targets)


def strata_by_mean(targets: Tensor) -> tuple[Indices, list[Any]]:
    values = targets.reshape(len(targets), -1).double()
    means = values.masked_fill(values == IGNORED, 0).mean(1).numpy()
    distinct, groups = np.unique(means, return_inverse=True)
    if len(distinct) <= _BINS or (targets.ndim == 1 and not targets.is_floating_point()):
        return groups, [f"{value:g}" for value in distinct]
    edges = np.unique(np.quantile(means, np.arange(_BINS) / _BINS))
    return edges.searchsorted(means, "right") - 1, [f"≥ {edge:.3g}" for edge in edges]
