"""IFCA (Ghosh et al., 2020, "An Efficient Framework for Clustered Federated Learning")."""

from typing import Any

import torch
from torch import Tensor, nn

from aux_opt import Algorithm, Channel, Client, Clients, Examples, Loader, Local, Network, State


class IFCA(Algorithm):
    """Keeps several models, of which each client trains the one that suits it best.

    A client is sent all the models, and takes a forward pass over its training examples with each.
    It trains the one with the least loss, or the first of those that tie, and is scored on the one
    that it would choose. Each model takes an outer step of its own along the p-weighted mean of its
    clients' moves, or stays if it had none.

    x is the model that had the most weight in the last round, and `result.state` has them all, from
    `model0` on. Model 0 starts as x, and each other as x with the entries of each tensor shuffled.
    Clusters can collapse, so watch the record `clusters_used` and try several seeds. The models
    share their buffers, so running statistics are refused.

    Args:
        clusters: The number of models.
        spread: Starts the other models at x plus normal noise of this deviation instead. Set it for
            pretrained weights or zeros.
    """

    def __init__(self, clusters: int = 2, spread: float | None = None) -> None:
        if not 1 <= clusters <= 1000 or (spread is not None and spread <= 0):
            raise ValueError("algorithm.clusters must be 1 to 1,000, and algorithm.spread above 0")
        self.clusters, self.spread = clusters, spread
        self.channels = {"delta": Channel(keys=clusters)}

    def start(self, x: Tensor) -> dict[str, Tensor]:
        """Starts the other models as x with each tensor shuffled, or plus noise of a `spread`."""
        if any(getattr(m, "track_running_stats", False) for m in self.context.model.modules()):
            raise ValueError("its models would share statistics. Set track_running_stats=False")
        models, rng = x.repeat(self.clusters, 1), self.context.generator
        for model in models[1:]:
            for part in self.context.layout.views(model).values():
                if self.spread:
                    part += self.spread * torch.randn(part.shape, generator=rng, dtype=x.dtype)
                else:
                    part.view(-1)[:] = part.view(-1)[torch.randperm(part.numel(), generator=rng)]
        return {f"model{j}": model for j, model in enumerate(models)}

    def round(self, state: State, net: Network) -> State:
        replies = net.exchange(self.train, net.sample(), state)
        for j, delta in replies.mean("delta").items():
            state.step(delta, f"model{j}")
        weights = replies.weights("delta")
        self.context.record("clusters_used", len(weights))
        state.x = state[f"model{max(weights, key=weights.get)}"]
        return state

    def train(self, message: Any, clients: Clients, local: Local) -> dict[str, Any]:
        chosen = [self._best(message, examples) for examples in clients.train]
        steps = local.descend(x=torch.stack([message[f"model{j}"] for j in chosen]))
        return {"delta": [{j: move} for j, move in zip(chosen, steps.delta(), strict=True)]}

    def personalise(self, model: nn.Module, loader: Loader, client: Client, state: Any) -> None:
        client.load(state[f"model{self._best(state, client.train)}"])

    def _best(self, models: dict[str, Tensor], examples: Examples) -> int:
        return min(range(self.clusters), key=lambda j: examples.loss(models[f"model{j}"]).item())
