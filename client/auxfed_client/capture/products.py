"""Matrix products for several clients. On an x86 CPU, large float32 ones go through oneDNN.

torch's own go to MKL, which on AMD processors runs at half the speed. On ARM they don't, and
oneDNN would repack the matrix for each product.
"""

import platform

import torch
from torch import Tensor

_LARGE = 4_000_000
"""In multiplications. A smaller product doesn't repay the longer way to it."""


def _is_large(rows: Tensor, matrix: Tensor) -> bool:
    return (
        rows.numel() * matrix.shape[1] >= _LARGE
        and rows.is_cpu
        and rows.dtype == matrix.dtype == torch.float32
        and platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
    )


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """Returns rows·matrix, for [..., K] and [K, N]."""
    if not _is_large(rows, matrix):
        return rows @ matrix
    if not (matrix.is_contiguous() or matrix.T.is_contiguous()):
        matrix = matrix.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, matrix.T, None, "none", [], "")
    return result


def add_product(out: Tensor, rows: Tensor, matrix: Tensor) -> None:
    """Adds rows·matrix to `out`."""
    if _is_large(rows, matrix) or rows.dtype != out.dtype:
        out += product(rows, matrix)
    else:
        out.addmm_(rows, matrix)


def multiply(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns each client's a·b + bias, for [C, M, K] and [C, K, N]."""
    if b.stride(0) == 0 or b.shape[0] == 1:  # they all have the same b
        result = product(a, b[0])
        return result if bias is None else result.add_(bias)
    return torch.bmm(a, b) if bias is None else torch.baddbmm(bias, a, b)
