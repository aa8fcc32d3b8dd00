"""Passes in which a value that PyTorch would reject gives NaN instead of an error.

Under privacy an update that isn't finite counts as zeros, while an error would let one example
end the run.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from math import nan
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import functional
from torch.overrides import TorchFunctionMode


@contextmanager
def unchecked(binary: bool) -> Iterator[None]:
    """Turns off the checks of `torch.distributions` and, if `binary`, of `BCELoss`."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        with _AnyProbabilities() if binary else nullcontext():
            yield
    finally:
        Distribution.set_default_validate_args(before)


class _AnyProbabilities(TorchFunctionMode):
    """Gives `binary_cross_entropy` a weight of NaN in place of each value outside [0, 1]."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not functional.binary_cross_entropy or args[0].shape != args[1].shape:
            return func(*args, **(kwargs or {}))
        chances, targets = args
        valid: Tensor = (chances >= 0) & (chances <= 1) & (targets >= 0) & (targets <= 1)
        weight = torch.ones_like(chances).where(valid, nan)
        weight = weight if kwargs["weight"] is None else weight * kwargs["weight"]
        return func(
            chances.where(valid, 0.5), targets.where(valid, 0), **kwargs | {"weight": weight}
        )
