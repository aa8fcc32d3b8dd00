"""The engine for any module: one client at a time, through ordinary autograd."""

import torch
from torch import Tensor

from auxfed_client.engines.base import Engine
from auxfed_client.feed import Batch
from auxfed_client.randomness import seed_globals

_WHOLE_BATCH = 512
"""Larger batches go through the model in pieces where that changes nothing but rounding."""


class LoopEngine(Engine):
    def groups(self, clients: int) -> list[slice]:
        return [slice(index, index + 1) for index in range(clients)]

    def data_gradient(self, weights: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        self.network.load(weights.reshape(-1))
        seed_globals(batch.seed, weights.device)
        columns = batch.inputs, batch.targets, batch.weights.reshape(-1)
        size = len(batch.targets)
        if self.traits.separable:
            size = max(_WHOLE_BATCH, self.traits.examples_at_once())
        pieces = zip(*(column.split(size) for column in columns), strict=True)
        loss, gradient = self.piece(*next(pieces))
        for piece in pieces:
            more_loss, more_gradient = self.piece(*piece)
            loss, gradient = loss + more_loss, gradient.add_(more_gradient)
        return loss[None], gradient[None]

    @torch.enable_grad()
    def piece(self, inputs: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Σ weights·loss at the loaded weights, and its gradient."""
        parameters = self.network.parameters
        # A model may overwrite its input, and the same batch may be needed again.
        loss = (self.loss(self.network.module(inputs.clone()), targets) * weights).sum()
        if not loss.requires_grad:  # this batch took a branch with no trainable weight
            return loss, weights.new_zeros(self.network.size)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        flat = weights.new_empty(self.network.size)
        torch._foreach_copy_(self.network.views(flat), [g.to_dense() for g in gradients])
        return loss.detach(), flat
