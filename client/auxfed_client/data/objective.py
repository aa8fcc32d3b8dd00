"""f and h: which examples a loss is the mean over, and who holds them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from auxfed_client.data.examples import Examples
from auxfed_client.data.partition import Partition


@dataclass(frozen=True, eq=False)
class Objective:
    """The examples that a loss is the mean over, with their clients and weights."""

    examples: Examples
    partition: Partition
    weights: NDArray[np.float64] | None = None
    """One for each of the `examples`, with a mean of one over each client's."""
    predicted: bool = False
    """Whether the targets are to be replaced by what the global model predicts."""
