"""FedALA (Zhang et al., 2023, "Adaptive Local Aggregation for Personalized Federated Learning")."""

import math

import torch
from torch import Tensor, nn

from aux_opt import Algorithm, Client, Clients, Examples, Loader, Local, Steps, Vectors


class FedALA(Algorithm):
    """Runs FedAvg from a start that mixes the global head with the client's last one.

    A client that has trained before takes the body from x, and the head as v + W∘(x − v), where v
    is its last y_i. W starts at 1, and is learnt in batches on a random sample of the client's
    examples:

        W ← clamp(W − inner_lr·∇h_i∘(x − v), 0, 1)

    The gradient is taken at that start, in evaluation mode and without weight decay, and counts in
    the costs. There is one pass over the sample, except on the second visit. There the pass is
    repeated until the last batch's loss, in each of the last ten of at least eleven passes, has a
    deviation below 0.1, or else 100 times. A client is scored on such a start. PFLlib samples
    adjacent examples instead of random ones.

    Args:
        sample: The share of a client's examples on which W is learnt, rounded up.
        inner_lr: The step size for W.
        layer: The module to take as the head, in place of the last one with weights.
    """

    def __init__(self, sample: float = 0.8, inner_lr: float = 1.0, layer: str | None = None):
        if not 0 < sample <= 1 or inner_lr <= 0:
            raise ValueError("algorithm.sample must be in (0, 1], and algorithm.inner_lr positive")
        self.sample, self.inner_lr, self.layer = sample, inner_lr, layer

    def start(self, x: Tensor) -> Vectors:
        self._head = self.context.layout.mask(self.layer or self.context.layout.head)
        if len(x) < len(self._head) or not self._head.any():
            raise ValueError("it needs a head, as algorithm.layer, and no personal weights")
        ones = torch.ones_like(x)[self._head]
        self.client_state = {"v": 0 * ones, "w": ones, "visits": torch.tensor(0)}
        return {}

    def take_steps(self, message: Vectors, clients: Clients, local: Local) -> Steps:
        state = clients.state
        each = state["v"], state["w"], state["visits"], clients.train, clients.generators
        starts = [self._mixed(local.x, *own) for own in zip(*each, strict=True)]
        steps = local.descend(start=torch.stack(starts))
        state["v"] = steps.weights()[:, self._head]
        state["visits"] += 1
        return steps

    def personalise(self, model: nn.Module, loader: Loader, client: Client, state: Vectors) -> None:
        own = client.state["v"], client.state["w"], client.state["visits"], client.train
        client.load(self._mixed(client.x, *own, client.generator))

    def _mixed(
        self, x: Tensor, v: Tensor, w: Tensor, visits: Tensor, own: Examples, rng: torch.Generator
    ) -> Tensor:
        """Learns W in place, for one pass or, the first time, until the loss settles."""
        head, y, losses = self._head.to(x.device), x.clone(), list[Tensor]()
        sample = own[torch.randperm(len(own), generator=rng)[: math.ceil(self.sample * len(own))]]
        gap, batches = x[head] - v, sample.batches()
        y[head] = v + w * gap
        for _ in range(0 if visits == 0 else 100 if visits == 1 else 1):
            for batch in batches:
                if visits == 1 and batch is batches[-1]:
                    losses.append(batch.loss(y))
                w.sub_(self.inner_lr * batch.gradient(y)[head] * gap).clamp_(0, 1)
                y[head] = v + w * gap
            if len(losses) > 10 and torch.stack(losses[-10:]).std(correction=0) < 0.1:
                break
        return y
