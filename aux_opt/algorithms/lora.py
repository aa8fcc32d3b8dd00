"""Federated LoRA, for clients of any ranks, with ways to get the mean of the products B_i·A_i.

`exact` is FedEx-LoRA (Singhal et al., 2025), `stack` is FLoRA (Wang et al., 2024), and `svd` is
FlexLoRA (Bai et al., 2024).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aux_opt import Algorithm, Channel, Clients, Local, Network, Replies, State, Vectors
from aux_opt.adapters import adapters_of


class FederatedLoRA(Algorithm):
    """Combines the LoRA adapters of clients that may have different ranks.

    A layer acts as W + s·BA, and the mean of the B_i times the mean of the A_i isn't the mean
    product M = Σ p_i·B_i·A_i. Each weight first becomes the mean over the clients that held it, and
    `lora.aggregate` says what follows:

    - `mean` leaves it at that.
    - `exact` sets W ← W + s·(M − BA). B's columns beyond the least rank go into W too, so that all
      clients start from the same model.
    - `stack` sets W ← W + s·M, and starts new adapters.
    - `svd` makes BA the best approximation of M, at every rank.

    A client of rank r holds the first r rows of each A and the first r columns of each B, at the
    model's own s, and is billed for those. A change to W is billed as its factors, or as a matrix
    if that is smaller. Its rank is Σ r_i under `stack`, and that less the least rank under `exact`.
    A client pays for all the changes that it missed when it next takes part. Those two methods keep
    each adapted W in the run's type, in every checkpoint, and in several copies on a worker.

    It needs `algorithm.name: fedavg` and PEFT's plain adapters on linear layers. Every method but
    `mean` takes the place of the outer step.
    """

    def __init__(self, method: str, ranks: Sequence[int]) -> None:
        self.method, self.ranks = method, tuple(ranks)
        self.collected = () if method == "mean" else ("delta",)

    def start(self, x: Tensor) -> Vectors:
        self.adapters, views = adapters_of(self.context.model), self.context.layout.views(x)
        if any(name not in views for each in self.adapters for name in (each.a, each.b)):
            raise ValueError("every adapter's A and B must be trained and shared")
        most = max(len(views[each.a]) for each in self.adapters)
        self.ranks = self.ranks or (most,)
        if max(self.ranks) > most:
            raise ValueError(f"lora.ranks: the model's adapters have a rank of only {most}")
        self.channels = {"delta": Channel(keys={r: int(self._held(r).sum()) for r in self.ranks})}
        if self.method in ("exact", "stack"):
            self.changed_buffers = tuple(each.base for each in self.adapters)
        return {}

    def round(self, state: State, net: Network) -> State:
        held, cohort = {r: self._held(r) for r in self.ranks}, net.sample()
        parts = {r: state.x if mask.all() else state.x[mask] for r, mask in held.items()}
        replies = net.exchange(self.train, cohort, part={i: parts[self._rank(i)] for i in cohort})
        total, weight = torch.zeros_like(state.x), torch.zeros_like(state.x)
        shares = replies.weights("delta")
        for r, delta in replies.mean("delta").items():
            total[held[r]] += shares[r] * delta
            weight[held[r]] += shares[r]
        delta = total / weight.where(weight > 0, 1)
        if self.method == "mean":
            return state.step(delta)
        rows = {r: iter(own) for r, own in replies.rows("delta").items()}
        ranks = [*map(self._rank, replies.clients)]
        each = [self._padded(parts[r] + next(rows[r]), held[r]) for r in ranks]
        state.x = state.x + delta
        self._combine(state.x, torch.stack(each), ranks, replies, net)
        return state

    def train(self, message: Vectors, clients: Clients, local: Local) -> dict[str, Any]:
        held = self._held(r := self._rank(clients.ids[0])).to(message["part"].device)
        steps = local.descend(x=self._padded(message["part"], held))
        return {"delta": [{r: row} for row in steps.delta()[:, held]]}

    def _combine(
        self, x: Tensor, each: Tensor, ranks: list[int], replies: Replies, net: Network
    ) -> None:
        """Sets x's adapters, and the base, from a row for each client."""
        new, theirs = self.context.layout.views(x), self.context.layout.views(each)
        changes, sent, least = {}, 0, min(self.ranks)
        for adapter in self.adapters:
            a, b = new[adapter.a], new[adapter.b]
            stacked_a = theirs[adapter.a].flatten(0, 1)
            stacked_b = torch.cat([*(replies.weights()[:, None, None] * theirs[adapter.b])], 1)
            rank = sum(min(r, len(a)) for r in ranks)  # of what the base is to gain
            if self.method == "svd":
                _approximate(a, b, stacked_a, stacked_b)
                continue
            if self.method == "exact":
                b[:, least:], rank = 0, rank - min(least, len(a))
            else:
                bound = a.shape[1] ** -0.5  # as PEFT starts it
                a.uniform_(-bound, bound, generator=self.context.generator)
                b.zero_()
            changes[adapter.base] = adapter.merged(stacked_b @ stacked_a - b @ a)
            sent += min(rank * (len(b) + a.shape[1]), len(b) * a.shape[1]) * x.itemsize
        if changes:
            net.add_to_buffers(changes, sent)

    def _rank(self, client: int) -> int:
        return self.ranks[client % len(self.ranks)]

    def _held(self, rank: int) -> Tensor:
        """Returns [P], which is true for the weights that a client of this rank has."""
        held = torch.ones(self.context.layout.shared_size, dtype=torch.bool)
        views = self.context.layout.views(held)
        for adapter in self.adapters:
            views[adapter.a][rank:] = views[adapter.b][:, rank:] = False
        return held

    @staticmethod
    def _padded(part: Tensor, held: Tensor) -> Tensor:
        return part.new_zeros(len(held)).masked_scatter(held, part)


def _approximate(a: Tensor, b: Tensor, wide_a: Tensor, wide_b: Tensor) -> None:
    """Sets B = U·S and A = Vᵀ from the SVD of a product, which is never formed."""
    if not (wide_a.isfinite().all() and wide_b.isfinite().all()):
        b.fill_(torch.nan)  # the run has diverged
        return
    (left, of_b), (right, of_a) = torch.linalg.qr(wide_b), torch.linalg.qr(wide_a.T)
    u, s, vt = torch.linalg.svd(of_b @ of_a.T, full_matrices=False)
    rank = min(len(a), len(s))
    b[:, :rank], b[:, rank:], a[:rank] = left @ (u * s)[:, :rank], 0, vt[:rank] @ right.T
