"""A recorded pass and what is done with its gradient, compiled together."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aux_opt import Vectors
from auxfed_client.capture.graph import Graph, Value
from auxfed_client.data.batches import Step
from auxfed_client.engines.base import Subset
from auxfed_client.engines.compiled import GradientParts
from auxfed_client.kernels.arrays import Array, View, fma
from auxfed_client.kernels.contractions import Term, accumulate
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.kernels.routine import Picked, Workspace
from auxfed_client.kernels.translation import Translation
from auxfed_client.model.buffers import ClientBuffers


@dataclass(frozen=True)
class Update:
    """An update: out ← start + α·gradient or, with a shift, out ← β·start + γ·shift + α·gradient.

    Each tensor has a row for each client. `out` may be `start`, or the weights of the pass, and its
    rows may all be the same memory, since the clients are taken one after another.
    """

    out: Tensor
    start: Tensor
    factors: Tensor
    """α, β and γ, and then three more if there are personal weights."""
    shift: Tensor | None = None
    only: Subset | None = None
    """The others' part of `out` is left as it is."""

    def vectors(self) -> list[Tensor]:
        return [self.out, self.start, self.factors, *([] if self.shift is None else [self.shift])]

    def apply(self, clients: slice, gradients: Tensor, shared: int) -> None:
        """Applies the update with PyTorch, from gradients that were formed elsewhere."""
        for client, gradient in enumerate(gradients, clients.start):
            roles = slice(shared), slice(shared, None)
            for part, factors in zip(roles, self.factors[client].split(3), strict=False):
                (alpha, beta, gamma), start = factors, self.start[client, part]
                if self.shift is not None:
                    start = beta * start + gamma * self.shift[client, part]
                out, new = self.out[client, part], torch.addcmul(start, alpha, gradient[part])
                out.copy_(out.where(self.only.still[part], new) if self.only else new)


class FusedPass:
    """A pass and its update, compiled together.

    A linear layer's gradient is never formed: the product of its factors goes into the update. The
    first `shared` parameters are shared, and only those at the places `moved` get a gradient.
    """

    def __init__(
        self,
        graph: Graph,
        shifted: bool,
        shared: int,
        moved: frozenset[int] | None,
        unit: VectorUnit,
        scratch: Workspace,
    ) -> None:
        self._graph, code = graph, Translation(unit, graph.parameters)
        places = range(len(graph.gradients)) if moved is None else sorted(moved)
        parts = [GradientParts.of(graph.gradients[place]) for place in places]
        reported = [graph.loss, *graph.new_buffers.values()]
        code.add(graph.nodes, [*reported, *(value for each in parts for value in each.values())])
        results = [*map(code.result, reported), *code.faults()]
        terms = [_terms(code, each) for each in parts]  # all of them, before any weight changes

        (out, outs), (start, starts), (shift, shifts) = (code.flat_input() for _ in range(3))
        factors, view = code.input(3 if shared == len(graph.gradients) else 6)
        for place, (dense, products) in zip(places, terms, strict=True):
            alpha, beta, gamma = (view.select(0, n + 3 * (place >= shared)) for n in range(3))
            base: Array = (
                fma(gamma, shifts[place], beta * starts[place]) if shifted else starts[place]
            )
            base = base if dense is None else fma(alpha, dense, base)
            for p, q in products:
                accumulate(
                    code.script, Term(p, "ik"), Term(q, "kj"), Term(outs[place], "ij"), base, alpha
                )
                base = outs[place]
            if not products:
                code.script.assign((outs[place], base))
        self._inputs = [code.weights, out, start, factors, shift][: 4 + shifted]
        self._program = code.program(results, [out], scratch)
        self._masks, self.imported = code.masks, max(1, code.imported)
        self.is_self_contained = not (code.exports or graph.buffers)
        """Whether PyTorch's part of a step, such as drawing masks, needs nothing from the last."""

    def __call__(
        self, weights: Tensor, step: Step, clients: slice, buffers: ClientBuffers, update: Update
    ) -> tuple[Tensor, Vectors]:
        """Returns the clients' losses, and the buffers that changed."""
        graph, count = self._graph, clients.stop - clients.start
        vectors = [v if count == v.shape[0] else v[clients] for v in (weights, *update.vectors())]
        own = {value: buffers.rows(name, clients) for name, value in graph.buffers.items()}
        loss, *found = self._run(vectors, step, clients, own)
        return loss, {
            name: rows.clone() for name, rows in zip(graph.new_buffers, found, strict=True)
        }

    def take_steps(self, steps: Sequence[Step], update: Update) -> Tensor:
        """Takes each client through all these steps from `update.out`, and sums its losses."""
        owners = torch.arange(len(steps[0].sizes)).repeat_interleave(len(steps))
        vectors = [Picked(each, owners) for each in (update.out, *update.vectors())]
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


def _terms(code: Translation, parts: GradientParts) -> tuple[Array | None, list[tuple[View, View]]]:
    """Returns a gradient as a dense part, and pairs of matrices whose products add to it."""
    dense = [code.apart_from_weights(code.array(value)) for value in parts.dense]
    products = []
    for *factors, transposed in parts.products:
        p, q = (code.script.stored(code.apart_from_weights(code.array(v))) for v in factors)
        products.append((q.permute([1, 0]), p.permute([1, 0])) if transposed else (p, q))
    return dense[0] if dense else None, products
