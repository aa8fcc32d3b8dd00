"""From stored inputs to the model's: the cast, the division of bytes by 255, standardisation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from auxfed_client.data.examples import Examples
from auxfed_client.randomness import Purpose, derive, generator, seed_globals
from auxfed_client.trees import Tree, map_leaves, map_tensors
from auxfed_common.errors import InputError
from auxfed_common.settings.problem import Moments

_SAMPLE = 10_000
"""Examples that are drawn as they are read are standardised by the statistics of this many."""


@dataclass(frozen=True)
class Scaling:
    """The transformation from stored inputs to the model's.

    Inputs are stored as they came, which for images takes a quarter of the memory.
    """

    dtype: torch.dtype
    keep_integers: bool = False
    """Whether integers are indices, as for an embedding, rather than quantities."""
    keep_bytes: bool = False
    """Whether 8-bit integers are indices too, rather than pixels."""
    mean: Tensor | None = None
    std: Tensor | None = None

    def __call__(self, inputs: Tree) -> Tree:
        """Returns a batch as the model takes it."""
        return self.standardise_(self.cast_(map_tensors(Tensor.clone, inputs)))

    @property
    def moments(self) -> tuple[Tensor, Tensor] | None:
        return None if self.mean is None or self.std is None else (self.mean, self.std)

    def takes_pixels(self, inputs: Tensor) -> bool:
        """Returns whether these are packed rows of bytes that are divided by 255."""
        packed = inputs.ndim > 1 and inputs.numel() > 0 and inputs.is_contiguous()
        return packed and inputs.dtype == torch.uint8 and not self.keep_bytes

    def cast_(self, inputs: Tree) -> Tree:
        if not isinstance(inputs, Tensor):
            return map_leaves(self._cast_part, inputs)
        if inputs.dtype == torch.uint8 and not self.keep_bytes:
            return inputs.to(self.dtype).mul_(1 / 255)
        if self.keep_integers and not inputs.is_floating_point():
            return inputs.long()
        return inputs.to(self.dtype)

    def _cast_part(self, part: Any) -> Any:
        """Casts one of several inputs.

        Integers are ids or masks, unless they are a batch of images.
        """
        if isinstance(part, PackedSequence):
            return part._replace(data=self._cast_part(part.data))
        if not isinstance(part, Tensor):
            return part
        if part.dtype == torch.uint8 and part.ndim >= 4:
            return part.to(self.dtype).mul_(1 / 255)
        if part.is_floating_point():
            return part.to(self.dtype)
        return part if part.dtype == torch.bool or part.is_complex() else part.long()

    def cast_targets(self, targets: Tree) -> Tree:
        return map_tensors(lambda t: t.to(self.dtype) if t.is_floating_point() else t, targets)

    def standardise_(self, inputs: Tree) -> Tree:
        if self.mean is None or self.std is None:
            return inputs
        return inputs.sub_(self.mean).div_(self.std)

    def to(self, device: torch.device) -> "Scaling":
        if self.mean is None or self.std is None:
            return self
        return replace(self, mean=self.mean.to(device), std=self.std.to(device))

    def given(self, moments: Moments, train: Examples, unscaled: Sequence[int] = ()) -> "Scaling":
        """Returns a copy that standardises by these numbers, and not by the examples' own."""
        seed_globals(0)
        first = self.cast_(train.take(torch.zeros(1, dtype=torch.int64))[0])
        if not first.is_floating_point():
            raise InputError("data.normalize: the model takes its inputs as codes. Set it to false")
        mean, std = (spread(moments[key], first).to(self.dtype) for key in ("mean", "std"))
        mean[..., [*unscaled]], std[..., [*unscaled]] = 0, 1
        return replace(self, mean=mean, std=std)

    def fitted(self, train: Examples, seed: int, unscaled: Sequence[int] = ()) -> "Scaling":
        """Returns a copy that standardises each channel of images, or each column of other data.

        The `unscaled` columns, which are codes, stay as they are.
        """
        indices = np.arange(min(len(train), _SAMPLE))
        if train.is_stored:
            indices = np.arange(len(train))
        elif len(train) > _SAMPLE:
            indices = np.sort(
                generator(seed, Purpose.DATA).choice(len(train), _SAMPLE, replace=False)
            )
        seed_globals(derive(seed, Purpose.DATA))
        exact = replace(self, dtype=torch.float64)
        first = exact.cast_(train.take(torch.from_numpy(indices[:1]))[0])
        if not first.is_floating_point() or len(unscaled) == first.numel():
            return self
        axes = _pooled_axes(first)
        # Measured from a value that occurs, the sums don't cancel, and a constant gives exactly 0.
        origin = first.amin(axes, keepdim=True)
        count, total, squares = 0, torch.zeros_like(origin), torch.zeros_like(origin)
        for inputs, _ in train.pieces(indices):
            shifted = exact.cast_(inputs).sub_(origin)
            count += shifted.numel() // origin.numel()
            total += shifted.sum(axes, keepdim=True)
            squares += shifted.square_().sum(axes, keepdim=True)
        std = (squares / count - (total / count) ** 2).clamp(min=0).sqrt()
        mean, std = origin + total / count, std.masked_fill(std == 0, 1)
        mean[..., [*unscaled]], std[..., [*unscaled]] = 0, 1
        return replace(self, mean=mean[0].to(self.dtype), std=std[0].to(self.dtype))


def _pooled_axes(batch: Tensor) -> list[int]:
    """Returns the axes that share a mean: all but images' channels, or other data's last."""
    kept = 1 if batch.ndim >= 4 else batch.ndim - 1
    return [axis for axis in range(batch.ndim) if axis != kept or axis == 0]


def spread(numbers: float | list[float], batch: Tensor) -> Tensor:
    """Returns a number for each channel or column, in a shape that broadcasts over an example."""
    axes = _pooled_axes(batch)
    shape = [1 if axis in axes else size for axis, size in enumerate(batch.shape)][1:]
    values, count = torch.tensor(numbers, dtype=torch.float64).reshape(-1), math.prod(shape)
    if len(values) not in (1, count):
        raise InputError(
            f"data.normalize: it lists {len(values):,} numbers, and the inputs have {count:,} "
            f"{'channels' if batch.ndim >= 4 else 'features'}. Give one for each, or one for all"
        )
    return values.expand(count).reshape(shape).clone()
