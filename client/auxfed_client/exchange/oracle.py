"""What an algorithm can ask about one step's batches: gradients, losses and layers' outputs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aux_opt import HookError, Vectors
from aux_opt.interface.checks import shaped
from auxfed_client.capture.counted_masks import as_in_graph
from auxfed_client.data.batches import Batch, Step
from auxfed_client.exchange.messages import Cost, Costs
from auxfed_client.hooks.draws import engines_turn
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.model.losses import unwrapped
from auxfed_client.model.personal import ClientModels
from auxfed_client.numerics import without_cudnn
from auxfed_client.randomness import preserved_globals, seed_globals
from auxfed_client.trees import leaves, map_tensors
from auxfed_client.workers.worker import Worker
from auxfed_common.errors import suggestion


@dataclass(frozen=True)
class StepOracle:
    """An `aux_opt.Oracle`. The `models` complete weights that are only the shared ones."""

    _worker: Worker
    _costs: Costs
    _models: ClientModels
    _buffers: ClientBuffers
    _step: Step
    number: int
    _in_descent: bool = True
    """If so, layers' outputs count as a part of the step's own pass."""

    @property
    def inputs(self) -> list[Any]:
        return [map_tensors(Tensor.clone, batch.inputs) for batch in self._batches()]

    @property
    def targets(self) -> list[Any]:
        return [map_tensors(Tensor.clone, batch.targets) for batch in self._batches()]

    def gradient(self, weights: Tensor) -> Tensor:
        sizes = self._step.sizes
        self._costs[: len(sizes), Cost.h_calls] += 1
        self._costs[: len(sizes), Cost.h_examples] += sizes
        return self._pass(weights)[1][:, : weights.shape[-1]]

    def loss(self, weights: Tensor) -> Tensor:
        self._costs[: len(self._step.sizes), Cost.loss_examples] += self._step.sizes
        return self._pass(weights)[0]

    def outputs(
        self, weights: Tensor, layer: str | None = "", before: bool = False
    ) -> list[Tensor]:
        worker, rows, outputs = self._worker, self._rows(weights), []
        with engines_turn():
            own_masks = worker.engine.own_masks(rows.detach(), self._step, self._buffers)
        for client, (own, batch) in enumerate(zip(rows.unbind(), self._batches(), strict=True)):
            arguments = worker, own, batch, self._buffers.of(client), layer, before
            outputs.append(layer_output(*arguments, training=True, own_masks=own_masks[client]))
        return (
            outputs if self._in_descent else [*map(counted, outputs, self._step.sizes, self._costs)]
        )

    def _batches(self) -> list[Batch]:
        return [self._step.batch(client) for client in range(len(self._step.sizes))]

    def _rows(self, weights: Tensor) -> Tensor:
        clients = len(self._step.sizes)
        rows = checked_weights(self._worker, weights, self._buffers.clients, clients)
        return self._models.with_shared(rows)

    @engines_turn()
    def _pass(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        return self._worker.engine.gradient(self._rows(weights).detach(), self._step, self._buffers)


def counted(output: Tensor, examples: int, costs: Costs) -> Tensor:
    """Counts a forward pass, which becomes a gradient if its output is differentiated."""

    def backward(_: Tensor) -> None:
        costs[[Cost.loss_examples, Cost.h_examples, Cost.h_calls]] += -examples, examples, 1
        hook.remove()

    costs[Cost.loss_examples] += examples
    if output.requires_grad:
        hook = output.register_hook(backward)
    return output


def layer_output(
    worker: Worker,
    weights: Tensor,
    batch: Batch,
    buffers: Vectors,
    layer: str | None,
    before: bool,
    training: bool,
    own_masks: bool = False,
) -> Tensor:
    """Returns a layer's output or input on a batch, which can be differentiated by the weights.

    With `own_masks`, dropout has the masks of a GPU's graph.
    """
    learner, network = worker.learner, worker.network
    if layer is not None and layer not in (layers := worker.problem.layout.layers):
        raise HookError(f"no layer is {layer!r}. {suggestion(layer, layers[1:])}")
    buffers = {name: value.clone() for name, value in buffers.items()}
    weighted = [m for m in network.module.modules() if next(m.parameters(False), None) is not None]
    watched = weighted if layer is None else [network.module.get_submodule(layer)]

    @(engines_turn() if training else evaluating(worker))
    def run(weights: Tensor, slope: Tensor | None = None) -> Tensor:
        seen: list[Tensor] = []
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
            as_in_graph(batch.seed, weights.device) if own_masks else nullcontext(),
            ExitStack() as hooks,  # gone before the guard looks for what the pass changed
        ):
            for each in watched:
                hooks.enter_context(each.register_forward_hook(note))
            learner.losses(batch)
            if len(seen) != 1:
                raise HookError(
                    f"the layer {layer!r} gives {len(seen)} tensors in a pass. Name one that the "
                    "model calls once"
                )
            if slope is None:
                return seen[0].to(weights.dtype)
            learner.backward((seen[0] * slope).sum())
            return learner.gradient()

    return _Recomputed.apply(weights, run)  # type: ignore[no-any-return]


@contextmanager
def evaluating(worker: Worker) -> Iterator[None]:
    """Puts the model in evaluation mode for a while, and leaves the hook's draws as they were."""
    with preserved_globals(), without_cudnn():  # whose recurrent layers have no backward then
        worker.begin(training=False)
        try:
            yield
        finally:
            worker.begin(training=True)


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
    layout = worker.problem.layout
    leads, widths = ((), (clients,), (active,)), (layout.shared_size, layout.size)
    shaped("weights must be", weights, *((*lead, width) for lead in leads for width in widths))
    weights = weights.to(worker.device, worker.problem.model.dtype)
    return weights.expand(active, -1) if weights.ndim == 1 else weights[:active]
