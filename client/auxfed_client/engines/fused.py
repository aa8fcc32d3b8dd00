"""A recorded pass and what is done with its gradient, compiled together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aux_opt import Vectors
from auxfed_client.capture.graph import Graph, Value
from auxfed_client.data.batches import Step
from auxfed_client.engines.compiled import GradientParts
from auxfed_client.engines.updates import Form, Terms, Update
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.kernels.routine import Picked, Workspace
from auxfed_client.kernels.translation import Translation
from auxfed_client.model.buffers import ClientBuffers


class FusedPass:
    """A pass and its update, compiled together.

    Under an affine update a linear layer's gradient is never formed: the product of its factors
    goes into the weights.
    """

    def __init__(self, graph: Graph, form: Form, unit: VectorUnit, scratch: Workspace) -> None:
        self._graph, code = graph, Translation(unit, graph.parameters)
        places = range(len(graph.gradients)) if form.moved is None else sorted(form.moved)
        parts = {place: GradientParts.of(graph.gradients[place]) for place in places}
        reported = [graph.loss, *graph.new_buffers.values()]
        code.add(graph.nodes, [*reported, *(v for each in parts.values() for v in each.values())])
        results = [*map(code.result, reported), *code.faults()]
        # All the terms come first, before any weight changes.
        inputs, written = form.lower(code, {at: _terms(code, each) for at, each in parts.items()})
        self._inputs = [code.weights, *inputs]
        self._program = code.program(results, written, scratch)
        self.batched_share = graph.batched_share(self._program.apart)
        self._masks, self.imported = code.masks, max(1, code.imported)
        self.is_self_contained = not (code.exports or graph.buffers)
        """Whether PyTorch's part of a step, such as drawing masks, needs nothing from the last."""

    def __call__(
        self,
        weights: Tensor,
        step: Step,
        clients: slice,
        buffers: ClientBuffers,
        update: Update,
        number: int,
    ) -> tuple[Tensor, Vectors]:
        """Returns the clients' losses, and the buffers that changed."""
        graph, count = self._graph, clients.stop - clients.start
        vectors = [weights, *(v[:, number] if v.ndim == 3 else v for v in update.vectors())]
        vectors = [v if count == v.shape[0] else v[clients] for v in vectors]
        own = {value: buffers.rows(name, clients) for name, value in graph.buffers.items()}
        loss, *found = self._run(vectors, step, clients, own)
        return loss, {
            name: rows.clone() for name, rows in zip(graph.new_buffers, found, strict=True)
        }

    def take_steps(self, steps: Sequence[Step], update: Update, first: int) -> Tensor:
        """Takes each client from `update.out` through steps `first` on, and sums its losses."""
        owners = torch.arange(len(steps[0].sizes)).repeat_interleave(len(steps))

        def picked(rows: Tensor) -> Picked:
            if rows.ndim == 2:
                return Picked(rows, owners)
            numbers = first + torch.arange(len(owners)) % len(steps)
            return Picked(rows.flatten(0, 1), owners * rows.shape[1] + numbers)

        vectors = [*map(picked, (update.out, *update.vectors()))]
        return self.take_passes(steps, vectors).sum(1)

    def take_passes(self, steps: Sequence[Step], vectors: Sequence[Picked]) -> Tensor:
        """Returns the losses, [clients, steps]. The weights and the update have a row for each."""
        losses = self._run(vectors, steps[0].joined(steps), slice(0, len(vectors[0])), {})[0]
        return losses.view(-1, len(steps))

    def _run(
        self, vectors: Sequence[object], step: Step, clients: slice, buffers: dict[Value, Tensor]
    ) -> list[Tensor]:
        graph, count = self._graph, clients.stop - clients.start
        batch = step.stacked(clients, graph.batch[-1].shape[0])
        inputs = dict(zip([*self._inputs, *graph.batch], [*vectors, *batch], strict=True)) | buffers
        for value, draw in self._masks.items():
            inputs[value] = draw([step.seed(c) for c in range(clients.start, clients.stop)])
        found = self._program(inputs, count, lambda c: step.seed(clients.start + c))
        reported = 1 + len(graph.new_buffers)
        if any(faults.any() for faults in found[reported:]):
            raise IndexError("a label is out of range")
        return found[:reported]


def _terms(code: Translation, parts: GradientParts) -> Terms:
    dense = [code.apart_from_weights(code.array(value)) for value in parts.dense]
    products = []
    for *factors, transposed in parts.products:
        p, q = (code.script.stored(code.apart_from_weights(code.array(v))) for v in factors)
        products.append((q.permute([1, 0]), p.permute([1, 0])) if transposed else (p, q))
    return Terms(dense[0] if dense else None, products)
