"""One parameter's fast weights for a whole group of clients, in two representations.

A linear layer's gradient is δᵀ·a, from the layer's inputs a and its outputs' gradients δ. Both
representations take plain SGD steps straight from those factors, without forming the gradient.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from auxfed_client.engines.products import is_large, product


@dataclass
class Gradient:
    """One parameter's gradient for each client: `dense` plus δᵀ·a for each pair of factors."""

    dense: Tensor | None = None
    factors: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def add_to(self, target: Tensor, alpha: float) -> None:
        if self.dense is not None:
            target.add_(self.dense, alpha=alpha)
        for delta, inputs in self.factors:
            target.baddbmm_(delta.mT, inputs, alpha=alpha)

    def write_to(self, target: Tensor) -> None:
        if self.dense is None and len(self.factors) == 1:
            delta, inputs = self.factors[0]
            target.baddbmm_(delta.mT, inputs, beta=0)
        else:
            self.add_to(target.zero_(), 1)


Terms = list[tuple[float, Gradient]]
"""A step's gradients, each with its coefficient."""


class Dense:
    """Every client's own copy, [C, *shape]. A step is

    y ← y + pull·(x − y) − lr·push + Σ coefficient·gradient,

    where `push`, of the parameter's shape or with a row per client, is constant through a round.
    """

    def __init__(self, values: Tensor, x: Tensor | None = None, push: Tensor | None = None) -> None:
        self.values = values
        self._x = values if x is None else x
        self._push = None if push is None else push.expand_as(values)

    def linear(self, bias: Tensor, inputs: Tensor) -> Tensor:
        """bias + inputs·yᵀ for the first len(inputs) clients."""
        first = self.values[0].T
        if self.values.stride(0) == 0 or (len(inputs) == 1 and is_large(inputs, first)):
            return bias + product(inputs, first)  # all are at the same weights
        return torch.baddbmm(bias, inputs, self.values[: len(inputs)].mT)

    def step(self, active: int, pull: float, lr: float, terms: Terms) -> None:
        y = self.values[:active]
        if pull:
            y.lerp_(self._x, pull)
        if self._push is not None:
            y.sub_(self._push[:active], alpha=lr)
        for coefficient, gradient in terms:
            gradient.add_to(y, coefficient)

    def delta(self) -> Tensor:
        return self.values - self._x

    def weighted_delta(self, weights: Tensor) -> Tensor:
        return weights @ self.delta().reshape(len(weights), -1)


class LowRank:
    """A linear layer's weights as y = x + pushed·push + Dᵀ·A, where D and A stack the factors.

    A few small batches move a wide layer by a matrix of low rank. Left in that form, no client
    has a copy of the layer, and they all share one large product with x.
    """

    def __init__(self, clients: int, rank: int, x: Tensor, push: Tensor | None) -> None:
        self._x, self._push = x, push
        self._deltas = x.new_zeros(clients, rank, x.shape[0])
        self._inputs = x.new_zeros(clients, rank, x.shape[1])
        self._rank = 0
        self._pushed = x.new_zeros(clients)
        self._pushed_so_far = 0.0  # the same for every client that is still stepping

    def linear(self, bias: Tensor, inputs: Tensor) -> Tensor:
        active, push, pushed = len(inputs), self._push, self._pushed_so_far
        shared = self._x
        if push is not None and pushed and push.ndim == 2:
            shared = shared.add(push, alpha=pushed)
        outputs = bias + product(inputs, shared.T)
        if push is not None and pushed and push.ndim == 3:
            outputs = outputs.baddbmm_(inputs, push[:active].mT, alpha=pushed)
        if self._rank:
            overlaps = inputs @ self._inputs[:active, : self._rank].mT
            outputs = outputs.baddbmm_(overlaps, self._deltas[:active, : self._rank])
        return outputs

    def step(self, active: int, pull: float, lr: float, terms: Terms) -> None:
        if pull:
            self._deltas[:active, : self._rank] *= 1 - pull
        if self._push is not None:
            self._pushed_so_far = (1 - pull) * self._pushed_so_far - lr
            self._pushed[:active].fill_(self._pushed_so_far)
        for coefficient, gradient in terms:
            for delta, inputs in gradient.factors:
                rows = slice(self._rank, self._rank + delta.shape[1])
                self._deltas[:active, rows] = delta * coefficient
                self._inputs[:active, rows] = inputs
                self._rank = rows.stop

    def delta(self) -> Tensor:
        delta = self._deltas.mT @ self._inputs
        if self._push is None:
            return delta
        return delta.addcmul_(self._pushed[:, None, None], self._push)

    def weighted_delta(self, weights: Tensor) -> Tensor:
        deltas = self._deltas * weights[:, None, None]
        total = product(deltas.flatten(0, 1).T, self._inputs.flatten(0, 1)).view(-1)
        if self._push is None:
            return total
        pushed = weights * self._pushed
        if self._push.ndim == 2:
            return total.addcmul_(pushed.sum(), self._push.reshape(-1))
        return total.addmv_(self._push.flatten(1).T, pushed)


FastWeights = Dense | LowRank
