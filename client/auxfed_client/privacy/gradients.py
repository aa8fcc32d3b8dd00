"""DP-SGD for one client: every example's gradient is clipped, and their sum is noised.

Each example goes through the model as a batch of its own, so its gradient can depend on no other.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.pipeline.privacy import Gaussian
from auxfed_client.data.batches import Step
from auxfed_client.engines.base import Engine, LocalTraining
from auxfed_client.model.buffers import ClientBuffers
from auxfed_common.errors import InputError


class PoissonBatch(NamedTuple):
    """One client's batch, which may be empty."""

    pieces: Iterable[Step]
    """In these, each "client" is one example."""
    sizes: list[int]
    """Its expected size, alone."""


@dataclass
class PrivateGradients:
    """One client's noised gradients, on batches of `expected` examples on average."""

    engine: Engine
    mechanism: Gaussian
    expected: int
    buffers: Vectors
    generator: torch.Generator
    examples: int = 0
    """How many it has taken. The next two are sums over them."""
    within: Tensor | int = 0
    losses: Tensor | float = 0.0

    def __call__(self, points: Sequence[tuple[float, Tensor]], batch: PoissonBatch) -> Tensor:
        """Returns Σ coefficient·∇h over the points, with each example's part clipped as one.

        The clip is for coefficients of which the largest is 1.
        """
        clip, largest = self.mechanism.clip, max(abs(c) for c, _ in points)
        unit, share = [(c / (largest or 1), at) for c, at in points], largest / self.expected
        deviation, total = self.mechanism.multiplier * clip * share, torch.empty_like(points[0][1])
        total.normal_(0, deviation, generator=self.generator) if deviation else total.zero_()
        for step in batch.pieces:
            buffers = ClientBuffers(self.buffers, len(step.sizes))
            for losses, rows in self.engine.gradient_rows(unit, step, buffers):
                rows, within = rows.clipped(clip)
                rows.add_to(total, total.new_full((len(losses),), share))
                self.examples += len(losses)
                self.within, self.losses = self.within + within.sum(), self.losses + losses.sum()
        for coefficient, at in points if self.engine.decay else ():
            total.add_(at, alpha=coefficient * self.engine.decay)
        return total

    def source_of(self, task: LocalTraining) -> LocalTraining:
        """Returns the task with these gradients. They take over its scale and its anchor."""
        correction, x = task.correction, task.any_x
        if task.needs_mean_gradient and (correction.anchor or not correction.scale):
            raise InputError(
                "privacy.level: example noises only the gradient that a step takes, so it has no "
                "mean gradient under a Correction with an anchor, or with a scale of 0"
            )
        if self.engine.shared < len(x) and (correction.anchor or correction.scale != 1):
            raise InputError(
                "privacy.level: example noises one gradient for all the weights, so model.personal "
                "can't go with an algorithm that scales or anchors that of the shared ones"
            )
        anchor = [(-correction.anchor, x)] if correction.anchor else []
        scale = correction.scale if task.needs_mean_gradient else 1  # the mean is of unscaled ones

        def source(y: Tensor, batch: PoissonBatch) -> tuple[Tensor, Tensor]:
            return y.new_zeros(1), self([(correction.scale / scale, y[0]), *anchor], batch)[None]

        return replace(task, source=source, correction=replace(correction, scale=scale, anchor=0))
