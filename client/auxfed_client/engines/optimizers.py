"""The local optimizer: the chain of transforms that `local` describes, on rows of clients."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from aux_opt import Vectors
from aux_opt.muon import Muon
from aux_opt.transforms import Corrected, Decay, Masked, Step, Transform, chain
from auxfed_client import baton
from auxfed_client.engines.own_optimizer import OwnOptimizer


@dataclass(frozen=True)
class OptimizerRecipe:
    """What the settings of the local optimizer mean for one model. As it stands, it is SGD."""

    transforms: tuple[Transform, ...] = ()
    """What follows the correction."""
    coupled: Decay = field(default_factory=Decay)
    """The decay that is part of f and of every h_i, and so of every gradient."""
    own: Callable[[nn.Module], Any] | None = None
    """The user's function, whose optimizer takes the step after the transforms."""

    def state_widths(self, weights: int) -> dict[str, int]:
        """Returns how many numbers of each kind the transforms hold. All start at zero."""
        each = (transform.state_widths(weights) for transform in self.transforms)
        return {name: width for widths in each for name, width in widths.items()}


@dataclass(frozen=True)
class LocalOptimizer:
    """y ← y − η·(the direction, after the transforms), for a group of clients."""

    transforms: Sequence[Transform]
    lr: float | Tensor
    """A number, or [C, K] with one for each client and step."""
    state: Vectors
    own: Sequence[OwnOptimizer] = ()
    """Each client's, if the user's optimizer takes the step."""

    def step(
        self, direction: Tensor, step: Step, correct: Corrected, still: Tensor | None = None
    ) -> None:
        """Moves the first clients' weights, `step.y`, except those that are to stay `still`."""
        y, lr, shift = step.y, self.lr, correct.correction.shift
        lr = lr[: len(y), step.number, None] if isinstance(lr, Tensor) else lr
        step = step._replace(state={name: rows[: len(y)] for name, rows in self.state.items()})
        masks = [] if still is None else [Masked(still)]
        is_long = any(isinstance(each, Muon) for each in self.transforms)
        with baton.passed_on() if is_long else nullcontext():
            direction = chain([correct, *masks, *self.transforms], direction, step)
        if self.own:
            rates = lr[:, 0].tolist() if isinstance(lr, Tensor) else [lr] * len(y)
            for client, rate in enumerate(rates):
                self.own[client].step(y[client], direction[client], rate, still)
        else:
            _descend(y, direction, lr, still)
        if shift is not None:
            shared = slice(correct.shared)
            own = shift if shift.ndim == 1 else shift[: len(y)]
            _descend(y[:, shared], own, lr, None if still is None else still[shared])


def _descend(y: Tensor, direction: Tensor, lr: float | Tensor, still: Tensor | None) -> None:
    if still is not None:  # AdamW's decay, or a kept momentum, moves a weight with no gradient
        direction = direction.masked_fill(still, 0)
    if isinstance(lr, Tensor):
        torch.addcmul(y, lr, direction, value=-1, out=y)
    else:
        y.sub_(direction, alpha=lr)
