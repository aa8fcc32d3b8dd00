"""Splits one of a dataset's items, or a collated batch, into its input and its target.

The form of an example decides how the model is called:

- For `(x, target)`, the model is called as `model(x)`.
- For `((a, b), target)`, it is called as `model(a, b)`.
- For `({"ids": a, "mask": b}, target)`, it is called as `model(ids=a, mask=b)`.
- `{"ids": a, "mask": b, "label": target}` gives the same call. The target's key is `data.label`, by
  default `label` or `labels`.

Each part is a tensor, an array, a number or a list of numbers. A target may be a tuple or a mapping
too, and a tuple that the loss can't take is stacked into one tensor. Floats are cast to the run's
`dtype`. A `uint8` input is an image and is divided by 255, unless the model looks it up in an
embedding. Among several inputs, only one of channels × height × width is divided.

Sequences of unequal length are padded at the end, to the longest in their own batch. Inputs are
padded with 0, and integer targets with −100 or the loss object's `ignore_index`, so give a mask
among the targets the type `bool`.

A collate function gets a list of examples, and returns a batch in one of the forms above, whose
parts may be any objects. It may draw from the global random generators.
"""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from auxfed_client.trees import Tree, map_leaves
from auxfed_common.errors import InputError, suggestion

_ARRAYS = (Tensor, np.ndarray)
_SHAPES = "(input, target), where each is a tensor or a tuple or mapping of tensors, or one mapping"


def is_example(item: Any) -> bool:
    """Returns whether an item of a list is one example, rather than a client's dataset."""
    if isinstance(item, tuple):
        return len(item) == 2 or not isinstance(item[0], tuple | list | Mapping)
    if isinstance(item, list):
        numbers = all(isinstance(part, Number) for part in item[:2])
        return bool(item) and (numbers or (len(item) == 2 and isinstance(item[0], _ARRAYS)))
    if isinstance(item, _ARRAYS) and item.ndim > 1:
        raise InputError(
            "train: in a list of tensors, each could be an example or a client. For examples, make "
            "each a tuple or a mapping. For clients, make each a list or a TensorDataset"
        )
    if isinstance(item, _ARRAYS):
        return True
    indexable = hasattr(item, "__len__") and hasattr(item, "__getitem__")
    is_dataset = isinstance(item, torch.utils.data.Dataset)
    return not is_dataset and (not indexable or hasattr(item, "keys") or isinstance(item, str))


def target_key(item: Any, label: str | None) -> str | None:
    """Returns the key of a mapping's target, if it is a mapping and has one."""
    if not isinstance(item, Mapping):
        return None
    if label is not None and label not in item:
        raise InputError(f"data.label: no key is {label!r}. {suggestion(label, map(str, item))}")
    found = [label] if label else [key for key in ("label", "labels") if key in item]
    if len(found) > 1:
        raise InputError("data.label: the examples have both label and labels. Name the target")
    return found[0] if found else None


def split(item: Any, key: str | None, what: str) -> tuple[Any, Any]:
    """Returns an item's input and its target.

    A mapping without a target, as a model that computes its own loss may take, gets None.
    """
    if isinstance(item, Mapping):
        if key is not None and key not in item:
            raise InputError(f"{what} has no {key!r}, as the first has")
        return {name: item[name] for name in item if name != key}, item[key] if key else None
    if not isinstance(item, tuple | list) or len(item) != 2:
        parts = item if isinstance(item, tuple | list) else [item]
        raise InputError(
            f"{what} must be {_SHAPES}, and is ({', '.join(type(p).__name__ for p in parts[:5])})"
        )
    return item[0], item[1]


def read_example(item: Any, key: str | None, what: str, stack_target: bool) -> tuple[Tree, Tree]:
    inputs, target = split(item, key, what)
    if stack_target and isinstance(target, tuple):
        target = list(target)
    inputs = _tensors(inputs, what, "input")
    return inputs, None if target is None else _tensors(target, what, "target")


def _tensors(part: Any, what: str, name: str) -> Tree:
    """Converts a part to tensors.

    A tuple is several, and a list is one unless its shapes differ.
    """
    if isinstance(part, Tensor):
        return part.detach().cpu()
    if isinstance(part, Mapping):
        return {key: _tensors(part[key], what, repr(key)) for key in sorted(part)}
    arrays = isinstance(part, list) and part and all(isinstance(p, _ARRAYS) for p in part)
    if isinstance(part, tuple) or (
        arrays and (name == "input" or len({p.shape for p in part}) > 1)
    ):
        return tuple(_tensors(item, what, f"{name} {i}") for i, item in enumerate(part))
    try:
        if isinstance(part, list | np.ndarray | np.generic | Number):
            return torch.from_numpy(np.array(part))
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"{what} must be {_SHAPES}, and its {name} is a {type(part).__name__}. Convert images "
        "with ToTensor, tokenize text, drop other fields, or make the batches with data.collate"
    )


def read_batch(batch: Any, key: str | None) -> tuple[Tree, Tree]:
    """Splits what a collate function returned. Objects that aren't tensors stay as they are."""
    inputs, target = split(batch, key, "data.collate: a batch")
    if isinstance(inputs, tuple) and isinstance(target, tuple) and isinstance(target[0], Mapping):
        inputs, target = list(inputs), list(target)  # zip(*examples), as detectors are fed

    def plain(part: Any) -> Any:
        if isinstance(part, Mapping):
            return map_leaves(plain, dict(part))
        if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
            return torch.from_numpy(part.copy())
        return part.detach() if isinstance(part, Tensor) else part

    return map_leaves(plain, inputs), map_leaves(plain, target)
