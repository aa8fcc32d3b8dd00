"""Large float32 matrix products on a CPU, through oneDNN.

torch's own go to MKL, which on AMD processors runs at half the speed.
"""

from typing import Any

import torch
from torch import Tensor

_LARGE = 4_000_000
"""In multiplications. A smaller product doesn't repay the longer way to it."""


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, matrix: Tensor) -> Tensor:
        context.matrix = matrix
        result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, matrix.T, None, "none", [], "")
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return product(gradient, context.matrix.T), None


def is_large(rows: Tensor, matrix: Tensor) -> bool:
    """Whether `product` is faster than torch's own."""
    return (
        rows.numel() * matrix.shape[1] >= _LARGE
        and rows.is_cpu
        and rows.dtype == matrix.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
    )


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """rows·matrix, for [..., K] and [K, N]. The matrix is a constant to autograd."""
    if is_large(rows, matrix):
        return _Product.apply(rows, matrix)  # type: ignore[no-any-return]
    return rows @ matrix
