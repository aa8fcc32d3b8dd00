"""Local steps for one client after another in a single vector, which stays in the cache.

Each client's move is added to the sum before the next client starts, so none is stored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aux_opt import Rows
from auxfed_client.data.batches import Step
from auxfed_client.engines.base import LocalTraining, Moves, Summary
from auxfed_client.engines.fused import FusedPass
from auxfed_client.kernels import vectors
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.kernels.routine import Picked, Runs, aligned_rows


@dataclass
class SummedMoves(Moves):
    """All that is left of the moves: what `LocalTraining.summary` asked for."""

    count: Tensor
    _summary: Summary
    _total: Tensor
    _norms: Tensor
    mean_gradient: Tensor | None = None

    def dense(self) -> Tensor:
        raise AssertionError("only the sum was asked for")

    def weighted_sum(self, weights: Tensor) -> Tensor:
        assert weights is self._summary.weights or weights.equal(self._summary.weights)
        return self._total

    def norms(self) -> Tensor:
        """Returns their lengths before any clipping."""
        return self._norms

    def clipped(self, bound: float) -> tuple[Rows, Tensor]:
        assert bound == self._summary.clip
        return self, self.norms() <= bound


def train_in_turn(
    fused: FusedPass,
    task: LocalTraining,
    steps: Sequence[Step],
    factors: Tensor,
    shift: Tensor | None,
    unit: VectorUnit,
) -> tuple[SummedMoves, Tensor] | None:
    """Returns the moves and the sum of each client's losses, unless a move was too long to clip.

    `factors` has a row for the update of the gradient at y, and may have a second for that at x.
    """
    assert task.summary
    clients, (weights, measure, clip) = len(task.count), task.summary
    xs, total = task.x.expand(clients, -1), torch.zeros_like(task.any_x)
    points = aligned_rows(len(factors), len(total), total.dtype).copy_(xs[0])
    numbers = total.new_full((clients, 2), clip or math.inf)
    numbers[:, 0] = weights
    reset = points if task.x_differs else points[:1]
    after = vectors.move_collector(len(total), unit, bool(measure or clip), len(reset)).bind(
        xs,
        numbers,
        total.expand(clients, -1),
        Picked(xs, torch.arange(1, clients + 1) % clients),
        *(point.expand(clients, -1) for point in reset),
    )
    passes = [step for step in steps for _ in factors]
    kinds = torch.arange(len(factors)).repeat(clients * len(steps))
    at_y = Picked(points, torch.zeros_like(kinds))
    rows = [Runs(points, kinds, len(passes), after), at_y, at_y, Picked(factors, kinds)]
    if shift is not None:
        rows.append(Picked(shift, torch.arange(clients).repeat_interleave(len(passes))))
    losses = fused.take_passes(passes, rows)[:, :: len(factors)].sum(1)
    norms = after.outputs[0][:, 0].contiguous() if after.outputs else total[:0]
    if clip and not norms.isfinite().all():
        return None
    return SummedMoves(task.count, task.summary, total, norms), losses
