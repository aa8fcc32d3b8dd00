"""HeteroFL (Diao, Ding and Tarokh, 2021, "Computation and Communication Efficient FL")."""

from typing import Any

import torch
from torch import Tensor, nn

from aux_opt import Algorithm, Channel, Client, Loader, Network, State, Submodel, Vectors


class HeteroFL(Algorithm):
    """Gives each client a narrower model, and averages each weight over those that held it.

    A client of width r holds the first ⌈r·n⌉ of each hidden layer's n units, and receives and sends
    only their weights. During its steps, the output of each hidden linear or convolutional layer is
    divided by r. Each weight's Δ is the p-weighted mean over the clients that held it, or 0. Every
    client is scored on the full model.

    The model's layers must be linear, convolutional, or BatchNorm with `track_running_stats=False`,
    and be defined in the order in which they are called. The simulator computes a narrow model as
    the full one with zeros. The scaling was written from a description of the paper, and hasn't
    been compared with its authors' code.

    Args:
        widths: Shares of the full width, which are dealt to the clients in turn.
    """

    def __init__(self, widths: tuple[float, ...] = (1.0, 0.5, 0.25, 0.125, 0.0625)) -> None:
        if not widths or not all(0 < r <= 1 for r in widths):
            raise ValueError("algorithm.widths must list shares in (0, 1]")
        self.widths = widths

    def first_unit(self) -> int:
        """Returns where each hidden layer's window starts, in this round."""
        return 0

    def start(self, x: Tensor) -> Vectors:
        sizes = [int(self._submodel(self.context.model, r).mask.sum()) for r in self.widths]
        self.channels = {"part": Channel(keys=dict(enumerate(sizes)))}
        return {}

    def round(self, state: State, net: Network) -> State:
        masks = [self._submodel(self.context.model, r).mask for r in self.widths]
        parts, cohort = [state.x[mask] for mask in masks], net.sample()
        replies = net.exchange(self.train, cohort, part={i: parts[i % len(parts)] for i in cohort})
        total, held = torch.zeros_like(state.x), torch.zeros_like(state.x)
        for j, delta in replies.mean("part").items():
            weight = replies.weights("part")[j]
            total[masks[j]] += weight * delta
            held[masks[j]] += weight
        return state.step(total / held.where(held > 0, 1))

    def train_client(self, model: nn.Module, loader: Loader, client: Client, message: Any) -> Any:
        r, part = self.widths[j := client.id % len(self.widths)], message["part"]
        submodel = self._submodel(model, r)
        mask = submodel.mask.to(part.device)
        client.load(part.new_zeros(len(mask)).masked_scatter(mask, part))
        for name, held in self.context.layout.views(mask).items():
            model.get_parameter(name).register_hook(held.mul)  # no gradient outside the submodel
        for layer in submodel.hidden:
            layer.register_forward_hook(lambda _, __, output: output / r)
        for inputs, targets in loader:
            client.step(client.loss(inputs, targets))
        return {"part": {j: client.weights()[: len(mask)][mask] - part}}

    def _submodel(self, model: nn.Module, width: float) -> Submodel:
        return Submodel.of(model, self.context.layout, width, self.first_unit())
