"""MixUp (Zhang et al., 2018) and CutMix (Yun et al., 2019), within one client's batch."""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor
from torch.nn import functional

from auxfed_client.data.batches import Batch
from auxfed_client.randomness import Purpose, generator


@dataclass(frozen=True)
class Mixing:
    """Mixes each example with the one before it in its batch, as torchvision does.

    A batch draws one λ from Beta(α, α), and its targets become λ·own + (1 − λ)·other.
    """

    alphas: dict[str, float]
    """The α of MixUp, of CutMix or of both. Each batch takes one of them, at random."""
    classes: int | None
    """Given if the labels are to be one-hot rows first."""

    def __call__(self, batch: Batch) -> Batch:
        rng = generator(batch.seed, Purpose.MIXING)
        name, alpha = [*self.alphas.items()][rng.integers(len(self.alphas))]
        share = float(rng.beta(alpha, alpha))
        if name == "CutMix":
            inputs, share = _cut(batch.inputs, share, rng)
        else:
            inputs = _blend(batch.inputs, share)
        targets = functional.one_hot(batch.targets, self.classes) if self.classes else batch.targets
        return replace(batch, inputs=inputs, targets=_blend(targets.to(inputs.dtype), share))


def _blend(rows: Tensor, share: float) -> Tensor:
    return rows.roll(1, 0).lerp_(rows, share)


def _cut(images: Tensor, share: float, rng: np.random.Generator) -> tuple[Tensor, float]:
    """Pastes in a box of about 1 − `share` of the area. Returns the share that really stays."""

    def side(size: int) -> slice:
        centre, half = int(rng.integers(size)), int(size * math.sqrt(1 - share) / 2)
        return slice(max(0, centre - half), min(size, centre + half))

    box, mixed = (..., side(images.shape[-2]), side(images.shape[-1])), images.clone()
    mixed[box] = images[box].roll(1, 0)
    return mixed, 1 - images[box].numel() / images.numel()
