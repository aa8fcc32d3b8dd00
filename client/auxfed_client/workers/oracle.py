"""What an algorithm can ask about one step's batches: gradients, losses and layers' outputs."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from auxfed_client.data.batches import Step
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.model.losses import unwrapped
from auxfed_client.model.personal import ClientModels
from auxfed_client.randomness import seed_globals
from auxfed_client.trees import leaves
from auxfed_client.workers.hook_draws import engines_turn
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import InputError, suggestion


@dataclass(frozen=True)
class StepOracle:
    """An `aux_opt.Oracle`. The `models` complete weights that are only the shared ones."""

    _worker: Worker
    _models: ClientModels
    _buffers: ClientBuffers
    _step: Step
    number: int

    def gradient(self, weights: Tensor) -> Tensor:
        return self._pass(weights)[1][:, : weights.shape[-1]]

    def loss(self, weights: Tensor) -> Tensor:
        return self._pass(weights)[0]

    def outputs(
        self, weights: Tensor, layer: str | None = "", before: bool = False
    ) -> list[Tensor]:
        if layer is not None and layer not in (layers := self._worker.job.layout.layers):
            raise InputError(f"algorithm: no layer is {layer!r}. {suggestion(layer, layers[1:])}")
        return [
            _Recomputed.apply(own, self._layer_pass(client, layer, before))
            for client, own in enumerate(self._rows(weights).unbind())
        ]

    def _rows(self, weights: Tensor) -> Tensor:
        clients = len(self._step.sizes)
        rows = checked_weights(self._worker, weights, self._buffers.clients, clients)
        return self._models.with_shared(rows)

    @engines_turn()
    def _pass(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        return self._worker.engine.gradient(self._rows(weights.detach()), self._step, self._buffers)

    def _layer_pass(self, client: int, layer: str | None, before: bool) -> Callable[..., Tensor]:
        """Returns a function from weights to the layer's output or, given a slope, its gradient."""
        learner, batch = self._worker.learner, self._step.batch(client)
        buffers = {name: value.clone() for name, value in self._buffers.of(client).items()}

        module = learner.network.module
        weighted = [m for m in module.modules() if next(m.parameters(False), None) is not None]
        watched = weighted if layer is None else [module.get_submodule(layer)]

        @engines_turn()
        def run(weights: Tensor, slope: Tensor | None = None) -> Tensor:
            network, seen = learner.network, list[Tensor]()
            network.load(weights)
            network.load_buffers(buffers)
            seed_globals(batch.seed, weights.device)

            def note(module: object, inputs: Any, output: Any) -> None:
                found = (t for t in leaves(inputs if before else unwrapped(output)))
                if layer is None:
                    seen.clear()
                seen.extend([t.clone() for t in found if isinstance(t, Tensor)][:1])

            with (
                torch.no_grad() if slope is None else learner.differentiating(),
                learner.purity.guarded(),
                ExitStack() as hooks,  # gone before the guard looks for what the pass changed
            ):
                for each in watched:
                    hooks.enter_context(each.register_forward_hook(note))
                learner.losses(batch)
                if len(seen) != 1:
                    raise InputError(
                        f"algorithm: the layer {layer!r} gives {len(seen)} tensors in a pass. Name "
                        "one that the model calls once"
                    )
                if slope is None:
                    return seen[0].to(weights.dtype)
                learner.backward((seen[0] * slope).sum())
                return learner.gradient()

        return run


class _Recomputed(torch.autograd.Function):
    """A pass that runs again to be differentiated, since the model holds other weights by then."""

    @staticmethod
    def forward(context: Any, weights: Tensor, run: Callable[..., Tensor]) -> Tensor:
        context.run = run
        context.save_for_backward(weights)
        return run(weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None]:
        return context.run(*context.saved_tensors, slope), None


def checked_weights(worker: Worker, weights: Tensor, clients: int, active: int) -> Tensor:
    """Returns a row for each of the first `active` clients, from weights that a hook gave."""
    layout = worker.job.layout
    leads, widths = ((), (clients,), (active,)), (layout.shared_size, layout.size)
    if weights.shape[:-1] not in leads or not weights.ndim or weights.shape[-1] not in widths:
        wide = " or ".join(dict.fromkeys(map(str, widths)))
        raise ValueError(
            f"weights must be one vector or a row for each client, and {wide} wide, not of shape "
            f"{list(weights.shape)}"
        )
    weights = weights.to(worker.device, worker.job.model.dtype)
    return weights.expand(active, -1) if weights.ndim == 1 else weights[:active]
