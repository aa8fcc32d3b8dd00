"""Local steps for one client after another in a single vector, which stays in the cache.

Each client's move is added to the sum before the next client starts, so none is stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from auxfed_client.data.batches import Step
from auxfed_client.engines.base import LocalTraining
from auxfed_client.engines.fused import FusedPass
from auxfed_client.kernels import vectors
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.kernels.routine import Picked, Runs, aligned_rows


@dataclass
class SummedMoves:
    """All that is left of the moves: what `LocalTraining.summary` asked for."""

    count: Tensor
    _weights: Tensor
    _total: Tensor
    _squares: list[Tensor]
    mean_gradient: Tensor | None = None

    def delta(self) -> Tensor:
        raise AssertionError("only the sum was asked for")

    def weighted_delta(self, weights: Tensor) -> Tensor:
        assert weights is self._weights
        return self._total

    def squared_norm(self) -> Tensor:
        return torch.cat(self._squares).sum()


def train_in_turn(
    fused: FusedPass,
    task: LocalTraining,
    steps: Sequence[Step],
    factors: Tensor,
    shift: Tensor | None,
    unit: VectorUnit,
) -> tuple[SummedMoves, Tensor]:
    """Returns the moves, and the sum of each client's losses.

    `factors` has a row for the blend of the gradient at y, and may have a second for that at x.
    """
    assert task.summary
    x, clients, (weights, measure) = task.x, len(task.count), task.summary
    points, total, squares = aligned_rows(2, len(x), x.dtype).copy_(x), torch.zeros_like(x), []
    y, shares, sum_row = points[:1], weights.to(x.dtype).view(-1, 1).split(1), total[None]

    def finish(client: int) -> None:
        if measure:
            squares.append(vectors.squared_moves(y, x, unit))
        vectors.collect_move(y, points[1:], shares[client], sum_row, unit)

    passes = [step for step in steps for _ in factors]
    kinds = torch.arange(len(factors)).repeat(clients * len(steps))
    at_y = Picked(points, torch.zeros_like(kinds))
    rows = [Runs(points, kinds, len(passes), finish), at_y, at_y, Picked(factors, kinds)]
    if shift is not None:
        rows.append(Picked(shift, torch.arange(clients).repeat_interleave(len(passes))))
    losses = fused.take_passes(passes, rows)[:, :: len(factors)].sum(1)
    return SummedMoves(task.count, weights, total, squares), losses
