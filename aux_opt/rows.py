"""One vector for each of several clients, in a form that need never hold them all."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

_MOST_ROUNDING = 1e-4
"""If the rounding of a row's terms could be a larger share of the clip, the row is formed first."""


class Rows(ABC):
    """C vectors, one for each client. Only `dense` has to form them."""

    @abstractmethod
    def dense(self) -> Tensor:
        """Returns them as [C, P]. It may not be written to."""

    @abstractmethod
    def norms(self) -> Tensor:
        """Returns their lengths, [C]."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Returns Σ weights_i·row_i, [P]."""

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        """Adds the weighted sum to `total`."""
        total += self.weighted_sum(weights)

    def cancelling(self) -> Tensor | float:
        """Returns the summed lengths of the terms that each row is kept as, if they may cancel."""
        return 0

    def scaled(self, factors: Tensor | float) -> "Rows":
        """Returns each row times its factor, or all times the same."""
        return Scaled(self, factors.reshape(-1) if isinstance(factors, Tensor) else factors)

    def clipped(self, bound: float) -> tuple["Rows", Tensor]:
        """Returns each row times min(1, bound/‖row‖), and which were within the bound.

        A row that holds NaN or an infinity becomes zeros.
        """
        norms = self.norms()
        within = norms <= bound
        factors = (bound / norms).masked_fill(within, 1)
        rounding = torch.finfo(norms.dtype).eps * self.cancelling() * factors
        if ((norms < torch.inf) & (rounding <= _MOST_ROUNDING * bound)).all():
            return self.scaled(factors), within
        rows = self.dense()
        rows = rows.where(rows.isfinite().all(1, keepdim=True), 0)
        largest = rows.abs().amax(1, keepdim=True)
        direction = (rows / largest).nan_to_num(0)  # whose norm can't overflow
        length = (bound / torch.linalg.vector_norm(direction, dim=1, keepdim=True)).minimum(largest)
        short = length >= largest  # measured anew, since the rows as formed are what is added
        return DenseRows(rows.where(short, direction * length)), within


@dataclass(frozen=True)
class DenseRows(Rows):
    """Rows that are stored whole."""

    values: Tensor

    def dense(self) -> Tensor:
        return self.values

    def norms(self) -> Tensor:
        return self.values.square().sum(1).sqrt()  # vector_norm rounds far more, over a long row

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return weights @ self.values


@dataclass(frozen=True)
class Scaled(Rows):
    """Other rows, each times a factor."""

    rows: Rows
    factors: Tensor | float

    @property
    def _magnitudes(self) -> Tensor | float:
        return self.factors.abs() if isinstance(self.factors, Tensor) else abs(self.factors)

    def dense(self) -> Tensor:
        return (self.rows.dense().T * self.factors).T

    def cancelling(self) -> Tensor | float:
        return self.rows.cancelling() * self._magnitudes

    def norms(self) -> Tensor:
        return self.rows.norms() * self._magnitudes

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self.rows.weighted_sum(weights * self.factors)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        self.rows.add_to(total, weights * self.factors)
