"""DP-SGD: every example's gradient is clipped, and each client's sum of them is noised.

Each example goes through the model as a batch of its own, so its gradient can depend on no other.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.pipeline.privacy import Gaussian
from auxfed_client import counted_draws
from auxfed_client.data.batches import Step
from auxfed_client.engines.base import Engine, LocalTraining
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.transfers import sent_to
from auxfed_common.errors import InputError

Points = Sequence[tuple[float, Tensor]]
"""Weights, [N] or with a row for each client, each with a coefficient."""


class Piece(NamedTuple):
    """Equally many examples of each client."""

    step: Step
    """Each of its "clients" is one example."""
    real: Tensor
    """[C, examples], on the host: false for those that only fill a shorter batch."""


class PoissonBatch(NamedTuple):
    """The batches of the first clients of a group. Any may be empty."""

    pieces: Iterable[Piece]
    sizes: list[int]
    """Their expected sizes."""


class PrivateGradients(ABC):
    """A group's noised gradients. `buffers` are the model's, which no pass changes."""

    def __init__(self, engine: Engine, mechanism: Gaussian, buffers: Vectors, clients: int) -> None:
        self._engine, self._mechanism, self._buffers = engine, mechanism, ClientBuffers(buffers, 0)
        self.examples = torch.zeros(clients, dtype=torch.int64)
        """How many each client has taken. The next two are sums over them."""
        self.losses = engine.network.parameters[0].detach().new_zeros(clients)
        self.within: Tensor | int = 0

    def __call__(self, points: Points, batch: PoissonBatch) -> Tensor:
        """Returns each client's Σ coefficient·∇h over the points, with an example's clipped as one.

        The clip is for coefficients of which the largest is 1.
        """
        largest = max(abs(coefficient) for coefficient, _ in points)
        unit = [(coefficient / (largest or 1), at) for coefficient, at in points]
        total = self._noised_sum(unit, batch, [largest / size for size in batch.sizes])
        for coefficient, at in points:
            self._engine.decay.add_to(total, at, coefficient)
        return total

    @abstractmethod
    def _noised_sum(self, points: Points, batch: PoissonBatch, shares: list[float]) -> Tensor:
        """Returns [C, N]: each client's share times the noised sum of its clipped gradients."""

    def source_of(self, task: LocalTraining) -> LocalTraining:
        """Returns the task with these gradients. They take over its scale and its anchor."""
        correction, x = task.correction, task.x
        if task.needs_mean_gradient and (correction.anchor or not correction.scale):
            raise InputError(
                "privacy.level: example noises only the gradient that a step takes, so it has no "
                "mean gradient under a Correction with an anchor, or with a scale of 0"
            )
        if self._engine.shared < x.shape[-1] and (correction.anchor or correction.scale != 1):
            raise InputError(
                "privacy.level: example noises one gradient for all the weights, so model.personal "
                "can't go with an algorithm that scales or anchors that of the shared ones"
            )
        scale = correction.scale if task.needs_mean_gradient else 1  # the mean is of unscaled ones

        def source(y: Tensor, batch: PoissonBatch) -> tuple[Tensor, Tensor]:
            points = [(correction.scale / scale, y)]
            if correction.anchor:
                points.append((-correction.anchor, x if x.ndim == 1 else x[: len(y)]))
            return y.new_zeros(len(y)), self(points, batch)

        return replace(task, source=source, correction=replace(correction, scale=scale, anchor=0))


class OneClient(PrivateGradients):
    """On a CPU. The examples share the client's weights, and their gradients needn't be formed."""

    def __init__(
        self, engine: Engine, mechanism: Gaussian, buffers: Vectors, noise: torch.Generator
    ) -> None:
        super().__init__(engine, mechanism, buffers, clients=1)
        self._noise = noise

    def _noised_sum(self, points: Points, batch: PoissonBatch, shares: list[float]) -> Tensor:
        points = [(coefficient, at.view(-1)) for coefficient, at in points]
        (share,), clip = shares, self._mechanism.clip
        deviation, total = self._mechanism.multiplier * clip * share, torch.empty_like(points[0][1])
        total.normal_(0, deviation, generator=self._noise) if deviation else total.zero_()
        for step, _ in batch.pieces:
            for losses, rows in self._engine.gradient_rows(points, step, self._buffers):
                rows, within = rows.clipped(clip)
                rows.add_to(total, total.new_full((len(losses),), share))
                self.examples += len(losses)
                self.losses += losses.sum()
                self.within += within.sum()
        return total[None]


class ManyClients(PrivateGradients):
    """On a GPU. One pass takes all the clients' examples, and nothing waits for the device.

    `keys` has a row for each client, which names the stream of its noise.
    """

    def __init__(self, engine: Engine, mechanism: Gaussian, buffers: Vectors, keys: Tensor) -> None:
        super().__init__(engine, mechanism, buffers, clients=len(keys))
        self._keys, self._drawn = keys, 0

    def _noised_sum(self, points: Points, batch: PoissonBatch, shares: list[float]) -> Tensor:
        clients, like, clip = len(shares), points[0][1], self._mechanism.clip
        noise = counted_draws.normal(self._keys[:clients], self._drawn, like.shape[-1])
        total = noise.mul_(self._mechanism.multiplier * clip).to(like.dtype)
        self._drawn += like.shape[-1]
        for step, on_host in batch.pieces:
            real = sent_to(on_host, like.device)
            losses, rows = self._rows(points, step, real.shape[1])
            factors, within = clip_factors(rows, clip)
            rows = rows.nan_to_num_(0, 0, 0).unflatten(0, real.shape)
            total[:, None].baddbmm_((factors.view_as(real) * real)[:, None], rows)
            self.examples[:clients] += on_host.sum(1)
            self.losses[:clients] += losses.view_as(real).where(real, 0).sum(1)
            self.within += (within.view_as(real) & real).sum()
        return total.mul_(sent_to(torch.tensor(shares, dtype=like.dtype), like.device)[:, None])

    def _rows(self, points: Points, step: Step, width: int) -> tuple[Tensor, Tensor]:
        """Returns each example's loss at the first point, and its Σ coefficient·gradient."""

        def scaled(coefficient: float, at: Tensor) -> tuple[Tensor, Tensor]:
            at = at if at.ndim == 1 else at[:, None].expand(-1, width, -1).flatten(0, 1)
            losses, rows = self._engine.data_gradient(at, step, self._buffers, keep=False)
            return losses, rows if coefficient == 1 else rows.mul_(coefficient)

        losses, rows = scaled(*points[0])
        for point in points[1:]:
            rows += scaled(*point)[1]
        return losses, rows


def clip_factors(rows: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Returns each min(1, clip/‖row‖), and which rows are within the clip, without reading either.

    The factor is 0 for a row that isn't finite, or so long that its factor could round far up.
    """
    norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64)
    factors = (clip / norms).clamp_(max=1)
    return factors.where(factors >= torch.finfo(rows.dtype).tiny, 0).to(rows.dtype), norms <= clip
