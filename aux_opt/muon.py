"""Muon (Jordan et al., 2024, "An optimizer for hidden layers in neural networks")."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from aux_opt.layout import Part
from aux_opt.transforms import Adam, Momentum, Step, Transform


def orthogonalised(matrices: Tensor) -> Tensor:
    """Returns about U·Vᵀ for each U·S·Vᵀ in [n, rows, columns], by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:  # so that X·Xᵀ is the smaller square
        return orthogonalised(matrices.mT).mT
    x: Tensor = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        a = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(a, a, a, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


@dataclass(frozen=True)
class Muon(Transform):
    """Follows the orthogonalised Nesterov momentum of the `matrices`, and Adam for the `others`.

    A convolution's kernel counts as a matrix with a row for each output channel.
    """

    matrices: tuple[Part, ...]
    others: tuple[Part, ...]
    beta: float
    adam: Adam

    def __call__(self, direction: Tensor, step: Step) -> Tensor:
        hidden = Momentum(self.beta, nesterov=True)(_gathered(direction, self.matrices), step)
        for part, own in zip(self.matrices, hidden.split(_sizes(self.matrices), -1), strict=True):
            rows, columns = part.shape[0], math.prod(part.shape[1:])
            update = orthogonalised(own.reshape(-1, rows, columns)).reshape(own.shape)
            direction[..., part.slice] = math.sqrt(max(1, rows / columns)) * update
        if self.others:
            rest = self.adam(_gathered(direction, self.others), step)
            for part, own in zip(self.others, rest.split(_sizes(self.others), -1), strict=True):
                direction[..., part.slice] = own
        return direction

    def state_widths(self, weights: int) -> dict[str, int]:
        adams = self.adam.state_widths(sum(_sizes(self.others))) if self.others else {}
        return {"v": sum(_sizes(self.matrices))} | adams


def _sizes(parts: tuple[Part, ...]) -> list[int]:
    return [math.prod(part.shape) for part in parts]


def _gathered(vectors: Tensor, parts: tuple[Part, ...]) -> Tensor:
    return torch.cat([vectors[..., part.slice] for part in parts], -1)
