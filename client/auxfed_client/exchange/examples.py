"""Examples on which a hook evaluates weights: a client's own, or the coordinator's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aux_opt import HookError, Vectors
from aux_opt.interface.checks import shaped
from auxfed_client.data.batches import Batch
from auxfed_client.data.partition import Indices
from auxfed_client.evaluation.scores import (
    GRADIENT,
    ModelState,
    Scores,
    Slice,
    batches_of,
    evaluate,
)
from auxfed_client.exchange.messages import Cost, Costs
from auxfed_client.exchange.oracle import counted, evaluating, layer_output
from auxfed_client.model.personal import ClientModels
from auxfed_client.randomness import preserved_globals, seed_globals
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import suggestion


@dataclass(frozen=True)
class ExampleSet:
    """An `aux_opt.Examples`. `model` completes the weights, and `costs` counts the passes."""

    _worker: Worker
    _split: str
    _indices: Indices
    _model: ClientModels
    _costs: Costs

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, places: slice | Tensor | Sequence[int]) -> "ExampleSet":
        chosen = places.cpu().numpy() if isinstance(places, Tensor) else places
        return replace(self, _indices=np.atleast_1d(self._indices[chosen]))

    @property
    def inputs(self) -> Any:
        return self._batches(len(self))[0].inputs

    @property
    def targets(self) -> Any:
        return self._batches(len(self))[0].targets

    def batches(self, size: int | None = None) -> list["ExampleSet"]:
        size = size or self._worker.trial.step_sampler.pass_width(max(1, len(self)))
        return [self[start : start + size] for start in range(0, len(self), size)]

    def loss(self, weights: Tensor | nn.Module, buffers: Vectors | None = None) -> Tensor:
        scores = self._evaluate(weights, buffers, prefix="train")
        return self._worker.tensor(scores.values(self._worker.metrics)["train_loss"])

    def score(
        self, weights: Tensor | nn.Module, metric: str, buffers: Vectors | None = None
    ) -> float:
        if metric not in (metrics := self._worker.metrics):
            hint = suggestion(metric, metrics)
            raise HookError(f"{metric!r} isn't among evaluation.metrics. {hint}")
        return self._evaluate(weights, buffers, prefix="own").values(metrics)[f"own_{metric}"]

    def gradient(self, weights: Tensor | nn.Module, buffers: Vectors | None = None) -> Tensor:
        scores = self._evaluate(weights, buffers, gradient=True)
        gradient = scores.statistics[GRADIENT].sums[0].to(self._worker.device)
        return gradient[: len(weights)] if isinstance(weights, Tensor) else gradient

    def outputs(
        self,
        weights: Tensor | nn.Module,
        layer: str | None = "",
        before: bool = False,
        buffers: Vectors | None = None,
    ) -> Tensor:
        worker, (weights, buffers) = self._worker, self._whole(weights, buffers)
        batches = self._batches(worker.plan.scoring_size)
        outputs = [layer_output(worker, weights, b, buffers, layer, before, False) for b in batches]
        return counted(torch.cat(outputs), len(self), self._costs)

    def _evaluate(
        self,
        weights: Tensor | nn.Module,
        buffers: Vectors | None,
        prefix: str = "",
        gradient: bool = False,
    ) -> Scores:
        weights, buffers = self._whole(weights, buffers)
        self._costs[Cost.h_calls] += gradient
        self._costs[Cost.h_examples if gradient else Cost.loss_examples] += len(self)
        part = replace(self._slice(), prefix=prefix, gradient=gradient)
        with evaluating(self._worker):
            return evaluate(self._worker, ModelState(None, weights.detach(), buffers), part)

    def _slice(self) -> Slice:
        if not len(self):
            raise HookError(f"it evaluates an empty set of {self._split} examples")
        weights, given = np.ones(len(self)), self._worker.problem.helper.weights
        if self._split == "helper" and given is not None:
            weights = given[self._indices]
        return Slice(self._split, self._indices, weights / len(self))

    def _batches(self, size: int) -> list[Batch]:
        part = replace(self._slice(), weights=np.full(len(self), 1 / len(self)))
        with preserved_globals():
            seed_globals(int(self._indices[0]), self._worker.device)
            return [batch for _, batch in batches_of(self._worker, part, size)]

    def _whole(self, given: Tensor | nn.Module, buffers: Vectors | None) -> tuple[Tensor, Vectors]:
        """Returns a whole model's weights and buffers."""
        worker, layout = self._worker, self._worker.problem.layout
        if isinstance(given, nn.Module):
            buffers = dict(given.named_buffers(remove_duplicate=False)) | (buffers or {})
            given = torch.cat([given.get_parameter(n).flatten() for n in worker.network.names])
        shaped("weights must be", given, [layout.shared_size], [layout.size])
        weights = self._model.with_shared(given.to(worker.device, worker.problem.model.dtype))
        return weights, self._model.buffers | (buffers or {})
