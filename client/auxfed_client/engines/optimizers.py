"""The local optimizer: the chain of transforms that `local` describes, on rows of clients."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.transforms import Adam, Clip, Decay, Masked, Momentum, Step, Transform, chain
from auxfed_common.settings.training import LocalSettings


def transforms_of(settings: LocalSettings) -> list[Transform]:
    """Returns what follows the correction. Plain SGD has nothing."""
    transforms: list[Transform] = [] if settings.clip is None else [Clip(settings.clip)]
    if settings.optimizer != "sgd":
        transforms.append(Adam(*settings.betas, settings.eps))
    elif settings.momentum:
        transforms.append(Momentum(settings.momentum))
    if settings.optimizer == "adamw" and settings.weight_decay:
        transforms.append(Decay(settings.weight_decay))
    return transforms


def state_widths(settings: LocalSettings, weights: int) -> dict[str, int]:
    """Returns how many numbers of each kind the optimizer holds for a client. All start at zero."""
    each = (transform.state_widths(weights) for transform in transforms_of(settings))
    return {name: width for widths in each for name, width in widths.items()}


@dataclass(frozen=True)
class LocalOptimizer:
    """y ← y − η·(the direction, after the transforms), for a group of clients."""

    transforms: Sequence[Transform]
    lr: float | Tensor
    """A number, or [C, K] with one for each client and step."""
    state: Vectors

    def step(
        self, direction: Tensor, step: Step, correct: Transform, still: Tensor | None = None
    ) -> None:
        """Moves the first clients' weights, `step.y`, except those that are to stay `still`."""
        y, lr = step.y, self.lr
        step = step._replace(state={name: rows[: len(y)] for name, rows in self.state.items()})
        masks = [] if still is None else [Masked(still)]
        direction = chain([correct, *masks, *self.transforms], direction, step)
        if still is not None:  # AdamW's decay, or a kept momentum, moves a weight with no gradient
            direction = direction.masked_fill(still, 0)
        if isinstance(lr, Tensor):
            torch.addcmul(y, lr[: len(y), step.number, None], direction, value=-1, out=y)
        else:
            y.sub_(direction, alpha=lr)
