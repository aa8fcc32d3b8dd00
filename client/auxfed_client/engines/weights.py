"""One parameter's local weights for a whole group of clients, in two representations.

A linear layer's gradient is δᵀ·a, from the layer's inputs a and its outputs' gradients δ. Both
representations take plain SGD steps straight from those factors, without forming the gradient.
"""

from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from auxfed_client.capture.products import add_product, product


@dataclass
class Gradient:
    """One parameter's gradient for each client: `dense` plus δᵀ·a for each pair of factors."""

    dense: Tensor | None = None
    factors: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @classmethod
    def of(cls, terms: "Terms") -> "Gradient":
        """Returns Σ coefficient·gradient."""
        if len(terms) == 1 and terms[0][0] == 1:
            return terms[0][1]
        dense = [c * gradient.dense for c, gradient in terms if gradient.dense is not None]
        factors = [(c * delta, a) for c, gradient in terms for delta, a in gradient.factors]
        return cls(reduce(torch.add, dense) if dense else None, factors)

    def squared_norms(self) -> Tensor | float:
        if not self.factors:
            return 0 if self.dense is None else _squared_norms(self.dense)
        deltas, inputs = self._joined()
        (_, rank, rows), columns = deltas.shape, inputs.shape[2]
        if self.dense is not None:
            return _squared_norms(self.dense.baddbmm(deltas.mT, inputs))
        if rank == 1:
            return _squared_norms(deltas) * _squared_norms(inputs)
        if rank * (rows + columns) > rows * columns:
            return _squared_norms(deltas.mT @ inputs)
        return _squared_product_norms(deltas, inputs)

    def cancelling(self) -> Tensor | float:
        """Returns the summed lengths of its rank-one terms, unless it has no other term."""
        if self.dense is None and sum(delta.shape[1] for delta, _ in self.factors) == 1:
            return 0
        return sum(_term_lengths(*pair) for pair in self.factors)

    def formed(self) -> Tensor | None:
        """Returns it as [C, *shape], from one product, or None if it is zero."""
        if not self.factors:
            return self.dense
        deltas, inputs = self._joined()
        if self.dense is None:
            return deltas.mT @ inputs
        return self.dense.baddbmm(deltas.mT, inputs)

    def _joined(self) -> tuple[Tensor, Tensor]:
        if len(self.factors) == 1:
            return self.factors[0]
        deltas, inputs = zip(*self.factors, strict=True)
        return torch.cat(deltas, 1), torch.cat(inputs, 1)

    def add_to(self, out: Tensor, alpha: float) -> None:
        if self.dense is not None:
            out.add_(self.dense, alpha=alpha)
        for delta, inputs in self.factors:
            out.baddbmm_(delta.mT, inputs, alpha=alpha)

    def write_to(self, out: Tensor) -> None:
        if self.dense is None and len(self.factors) == 1:
            delta, inputs = self.factors[0]
            out.baddbmm_(delta.mT, inputs, beta=0)
        elif self.dense is not None and not self.factors:
            out.copy_(self.dense)
        else:
            self.add_to(out.zero_(), 1)

    def add_weighted_sum(self, out: Tensor, weights: Tensor) -> None:
        """Adds Σ weights_i·gradient_i. The factors of all the clients make one product."""
        if self.dense is not None:
            out += (weights @ self.dense.reshape(len(weights), -1)).view_as(out)
        for delta, inputs in self.factors:
            add_product(out, *_weighted_factors(delta, inputs, weights))


def _squared_norms(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).square().sum(1)


def _squared_product_norms(deltas: Tensor, inputs: Tensor) -> Tensor:
    """Returns each ‖DᵀA‖² = Σ (D·Dᵀ)∘(A·Aᵀ). The terms may nearly cancel, so it uses float64."""
    d, a = deltas.double(), inputs.double()
    return ((d @ d.mT) * (a @ a.mT)).sum((1, 2)).clamp(min=0).to(deltas.dtype)


def _term_lengths(deltas: Tensor, inputs: Tensor) -> Tensor:
    return (deltas.square().sum(2) * inputs.square().sum(2)).sqrt().sum(1)


def _weighted_factors(deltas: Tensor, inputs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Returns two matrices whose product is Σ weights_i·D_iᵀ·A_i."""
    return (deltas * weights[:, None, None]).flatten(0, 1).T, inputs.flatten(0, 1)


Terms = list[tuple[float, Gradient]]
"""A step's gradients, each with its coefficient."""


class Dense:
    """Every client's own copy, [C, *shape]. A step is

    y ← y + shrink·(x − y) − lr·offset + Σ coefficient·gradient,

    where `offset`, of the parameter's shape or with a row per client, is constant through a round.
    """

    def __init__(
        self, values: Tensor, x: Tensor | None = None, offset: Tensor | None = None
    ) -> None:
        self.values = values
        self._x = values if x is None else x
        self._offset = None if offset is None else offset.expand_as(values)

    def dense(self) -> "Dense":
        return self

    def rows(self, clients: slice) -> Tensor:
        whole = clients.stop - clients.start == self.values.shape[0]
        return self.values if whole else self.values[clients]

    def step(self, clients: slice, shrink: float, lr: float, terms: Terms) -> "Dense":
        y = self.rows(clients)
        if shrink:
            y.lerp_(self._x if self._x.ndim < y.ndim else self._x[clients], shrink)
        if self._offset is not None:
            y.sub_(self._offset[clients], alpha=lr)
        for coefficient, gradient in terms:
            gradient.add_to(y, coefficient)
        return self

    def delta(self) -> Tensor:
        return self.values - self._x

    def weighted_delta(self, weights: Tensor) -> Tensor:
        return weights @ self.delta().reshape(len(weights), -1)

    def squared_norms(self) -> Tensor:
        return _squared_norms(self.delta())

    def cancelling(self) -> float:
        return 0


class LowRank:
    """A linear layer's weights as y = x + factor·offset + Dᵀ·A, where D and A stack the factors.

    A few small batches move a wide layer by a matrix of low rank. Left in that form, no client
    has a copy of the layer, and they all share one large product with x.
    """

    def __init__(self, clients: int, rank: int, x: Tensor, offset: Tensor | None) -> None:
        self._x, self._offset = x, offset
        self._deltas = x.new_zeros(clients, rank, x.shape[0])
        self._inputs = x.new_zeros(clients, rank, x.shape[1])
        self._ranks = [0] * clients
        self._offset_factor = x.new_zeros(clients)
        self._offset_factor_on_host = [0.0] * clients

    def dense(self) -> Dense:
        return Dense(self.delta().add_(self._x), self._x, self._offset)

    def times(self, clients: slice, inputs: Tensor, transposed: bool) -> Tensor:
        """Returns inputs·yᵀ or inputs·y, for clients that have all taken the same steps."""
        x, offset, factor = self._x, self._offset, self._offset_factor_on_host[clients.start]
        if offset is not None and factor and offset.ndim == 2:
            x = x.add(offset, alpha=factor)
        outputs = product(inputs, x.T if transposed else x)
        if offset is not None and factor and offset.ndim == 3:
            outputs.baddbmm_(
                inputs, offset[clients].mT if transposed else offset[clients], alpha=factor
            )
        if rank := max(self._ranks[clients]):
            first, second = self._deltas[clients, :rank], self._inputs[clients, :rank]
            first, second = (second, first) if transposed else (first, second)
            outputs.baddbmm_(inputs @ first.mT, second)
        return outputs

    def step(self, clients: slice, shrink: float, lr: float, terms: Terms) -> "LowRank | Dense":
        """Returns the weights after the step, which are dense if the factors no longer fit."""
        factors = [(c, *pair) for c, gradient in terms for pair in gradient.factors]
        rank, count = max(self._ranks[clients]), clients.stop - clients.start
        room = rank + sum(delta.shape[1] for _, delta, _ in factors) <= self._deltas.shape[1]
        if not room or any(gradient.dense is not None for _, gradient in terms):
            return self.dense().step(clients, shrink, lr, terms)
        if shrink:
            self._deltas[clients, :rank] *= 1 - shrink
        if self._offset is not None:
            factor = (1 - shrink) * self._offset_factor_on_host[clients.start] - lr
            self._offset_factor_on_host[clients] = [factor] * count
            self._offset_factor[clients].fill_(factor)
        for coefficient, delta, inputs in factors:
            rows = slice(rank, rank := rank + delta.shape[1])
            torch.mul(delta, coefficient, out=self._deltas[clients, rows])
            self._inputs[clients, rows] = inputs
        self._ranks[clients] = [rank] * count
        return self

    def delta(self) -> Tensor:
        delta = self._deltas.mT @ self._inputs
        if self._offset is None:
            return delta
        return delta.addcmul_(self._offset_factor[:, None, None], self._offset)

    def squared_norms(self) -> Tensor:
        """Returns each ‖y_i − x‖². A offset nearly cancels the factors, so it forms the move."""
        if self._offset is not None:
            return _squared_norms(self.delta())
        return _squared_product_norms(self._deltas, self._inputs)

    def cancelling(self) -> Tensor:
        return _term_lengths(self._deltas, self._inputs)

    def weighted_delta(self, weights: Tensor) -> Tensor:
        total = product(*_weighted_factors(self._deltas, self._inputs, weights)).view(-1)
        if self._offset is None:
            return total
        factor = weights * self._offset_factor
        if self._offset.ndim == 2:
            return total.addcmul_(factor.sum(), self._offset.reshape(-1))
        return total.addmv_(self._offset.flatten(1).T, factor)


FastWeights = Dense | LowRank
