"""Each of PyTorch's operations that the compiler knows, as formulas over arrays."""

from auxfed_client.kernels.lowering import (  # noqa: F401  (they register themselves)
    elementwise,
    images,
    layouts,
    losses,
    norms,
    products,
    recurrent,
)
from auxfed_client.kernels.lowering.registry import ENTRIES, Entry

__all__ = ["ENTRIES", "Entry"]
