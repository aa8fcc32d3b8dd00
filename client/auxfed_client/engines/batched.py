"""The engine that advances a whole chunk of clients in each tensor operation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from aux_opt import Steps
from auxfed_client.engines.base import Descent, Engine
from auxfed_client.engines.folding import Folding
from auxfed_client.engines.weights import Dense, FastWeights, Gradient, LowRank
from auxfed_client.feed import Batch


@dataclass
class _FusedSteps:
    count: Tensor
    mean_gradient: Tensor | None
    _weights: Sequence[FastWeights]

    def delta(self) -> Tensor:
        return torch.cat([w.delta().reshape(len(self.count), -1) for w in self._weights], dim=1)

    def weighted_delta(self, weights: Tensor) -> Tensor:
        return torch.cat([w.weighted_delta(weights) for w in self._weights])


class BatchedEngine(Engine):
    def groups(self, clients: int) -> list[slice]:
        return [slice(0, clients)]

    def data_gradient(self, weights: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        clients = len(batch.weights)
        loss, gradients = self._pass(self._at(weights, clients), batch)
        flat = weights.new_empty(clients, self.network.size)
        for gradient, target in zip(gradients, self.network.views(flat), strict=True):
            gradient.write_to(target)
        return loss, flat

    def weighted_probe(self, x: Tensor, batch: Batch, weights: Tensor) -> Tensor:
        """All are at x, so the sum is the gradient of one client that holds every example."""
        pooled = (batch.weights * weights[:, None]).reshape(1, -1)
        _, gradient = self.data_gradient(x, Batch(batch.inputs, batch.targets, pooled, batch.real))
        return gradient[0].addcmul_(weights.sum(), x, value=self.decay)

    def descend(self, task: Descent) -> tuple[Steps, Tensor]:
        correction, lr = task.correction, task.optimizer.lr
        only_offset = (correction.scale, correction.anchor, correction.proximal) == (1, 0, 0)
        hidden = task.needs_mean_gradient and not (only_offset and lr)
        if hidden or not task.optimizer.is_plain or correction.first is not None:
            return super().descend(task)
        weights, at_x = self._fast_weights(task), self._at(task.x, len(task.count))
        pull = lr * (correction.scale * self.decay + correction.proximal)
        losses = task.x.new_zeros(len(task.count))
        for batch in task.batches:
            active = len(batch.weights)
            loss, gradients = self._pass(weights, batch)
            losses[:active] += loss
            terms = [[(-lr * correction.scale, gradient)] for gradient in gradients]
            if correction.anchor:
                for own_terms, gradient in zip(terms, self._pass(at_x, batch)[1], strict=True):
                    own_terms.append((lr * correction.anchor, gradient))
            for parameter, own_terms in zip(weights, terms, strict=True):
                parameter.step(active, pull, lr, own_terms)
        steps = _FusedSteps(task.count, None, weights)
        if task.needs_mean_gradient:  # the move is −η·K·(mean gradient + offset)
            mean = steps.delta().div_(-lr * task.count[:, None])
            steps.mean_gradient = mean if correction.offset is None else mean - correction.offset
        return steps, losses / task.count

    @cached_property
    def _places(self) -> dict[int, int]:
        return {id(parameter): place for place, parameter in enumerate(self.network.parameters)}

    def _at(self, weights: Tensor, clients: int) -> list[FastWeights]:
        return [Dense(view.expand(clients, *view.shape[1:])) for view in self._rows(weights)]

    def _rows(self, weights: Tensor) -> list[Tensor]:
        return self.network.views(weights.reshape(-1, self.network.size))

    def _fast_weights(self, task: Descent) -> list[FastWeights]:
        """Every client at x. Decay splits into λ·(y − x), which pulls, and λ·x, which pushes."""
        clients, correction = len(task.count), task.correction
        push = correction.offset
        if decay := self.decay * (correction.scale - correction.anchor):
            push = decay * task.x if push is None else push.add(task.x, alpha=decay)
        xs = self.network.views(task.x)
        pushes = [None] * len(xs) if push is None else self.network.views(push)
        examples = task.examples * (2 if correction.anchor else 1)
        weights: list[FastWeights] = []
        for place, (x, own_push) in enumerate(zip(xs, pushes, strict=True)):
            rank = examples * self.traits.linear_rows.get(place, 0)
            if rank and rank * sum(x.shape) <= x.numel():  # the factors are the smaller form
                weights.append(LowRank(clients, rank, x, own_push))
            else:
                weights.append(Dense(x.repeat(clients, *[1] * x.ndim), x, own_push))
        return weights

    @torch.enable_grad()
    def _pass(self, weights: Sequence[FastWeights], batch: Batch) -> tuple[Tensor, list[Gradient]]:
        """Each client's loss, and each parameter's gradient."""
        with Folding(self._places, weights, len(batch.weights)) as folding:
            outputs = self.network.module(batch.inputs)
        if batch.real is None:
            losses = self.loss(outputs, batch.targets)
        else:
            losses = self.loss(outputs[batch.real], batch.targets[batch.real])
            losses = losses.new_zeros(len(outputs)).index_copy(0, batch.real, losses)
        losses = (losses.view_as(batch.weights) * batch.weights).sum(1)
        # Given the weights as grad_outputs instead, autograd would spend 0.3 s importing sympy.
        return losses.detach(), folding.backward(losses.sum())
