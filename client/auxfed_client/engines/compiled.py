"""A captured pass, ready for many clients, with linear layers' gradients left as their factors."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from aux_opt import Vectors
from auxfed_client.capture.branches import Conditions
from auxfed_client.capture.graph import Graph, Node, Value, aten, needed
from auxfed_client.capture.products import multiply
from auxfed_client.capture.program import Call, Program
from auxfed_client.capture.rules import over
from auxfed_client.data.batches import Step
from auxfed_client.engines.weights import FastWeights, Gradient, LowRank
from auxfed_client.model.buffers import ClientBuffers


@dataclass
class GradientParts:
    """A gradient in the graph: the sum of `dense`, and of p·q or its transpose for each product."""

    dense: list[Value] = field(default_factory=list)
    products: list[tuple[Value, Value, bool]] = field(default_factory=list)

    def add(self, value: Value, transposed: bool = False) -> bool:
        """Takes the value apart. Returns False if that would leave a transposed dense term."""
        node = value.node
        if value.ndim == 2 and node:
            if node.op is aten.permute.default:
                return self.add(node.args[0], not transposed)
            if node.op is aten.mm.default:
                self.products.append((node.args[0], node.args[1], transposed))
                return True
            alike = [v for v in node.inputs if (v.shape, v.dtype) == (value.shape, value.dtype)]
            if node.op is aten.add.Tensor and len(alike) == 2 and node.kwargs.get("alpha", 1) == 1:
                return all(self.add(part, transposed) for part in alike)
        self.dense.append(value)
        return not transposed

    @classmethod
    def of(cls, gradient: Value | None) -> "GradientParts":
        terms = cls()
        if gradient is None or (terms.add(gradient) and len(terms.dense) <= 1):
            return terms
        return cls([gradient])

    def values(self) -> list[Value]:
        return [*self.dense, *(value for p, q, _ in self.products for value in (p, q))]

    def gradient(self, tensors: Iterator[Tensor]) -> Gradient:
        """Takes the tensors of `values`, in order."""
        gradient = Gradient(next(tensors) if self.dense else None)
        for _, _, transposed in self.products:
            p, q = next(tensors), next(tensors)
            gradient.factors.append((q, p.mT) if transposed else (p.mT, q))
        return gradient


class Compiled:
    """The graph for one shape of batch, ready to run for many clients."""

    def __init__(self, graph: Graph, shape: Hashable) -> None:
        self.graph, self.shape, self.width = graph, shape, graph.batch[-1].shape[0]
        self._terms = [GradientParts.of(gradient) for gradient in graph.gradients]
        results = [graph.loss, *graph.new_buffers.values()]
        results += [value for terms in self._terms for value in terms.values()]
        nodes, own, parameters = needed(graph.nodes, results), {}, set(graph.parameters)
        for place, node in enumerate(nodes):
            if found := _product_with_weights(node, parameters):
                nodes[place], call = found
                own[nodes[place]] = call
        nodes = needed(nodes, results)
        read = {v for node in nodes for v in (node.inputs[::2] if node in own else node.inputs)}
        self.linear_rows = {
            place: sum(p.shape[1] for p, _, _ in terms.products)
            for place, (value, terms) in enumerate(zip(graph.parameters, self._terms, strict=True))
            if terms.products and not terms.dense and value not in read and value not in results
        }
        """For each parameter that is only ever a linear layer's weight: its gradient's rank."""
        self._program, self.conditions = Program(nodes, results, own), Conditions(graph)
        self.batched_share = graph.batched_share(self._program.apart)

    def __call__(
        self, weights: list[FastWeights], step: Step, clients: slice, buffers: ClientBuffers
    ) -> tuple[Tensor, list[Gradient], Vectors]:
        """Returns the clients' losses, each parameter's gradient, and the buffers that changed."""
        graph = self.graph
        inputs: dict[Value, object] = {
            v: buffers.rows(n, clients) for n, v in graph.buffers.items()
        }
        inputs.update(zip(graph.batch, step.stacked(clients, self.width), strict=True))
        for place, (value, own) in enumerate(zip(graph.parameters, weights, strict=True)):
            if isinstance(own, LowRank) and place in self.linear_rows:
                inputs[value] = partial(own.times, clients)
            else:
                weights[place] = own = own.dense()
                inputs[value] = own.rows(clients)
        count = clients.stop - clients.start
        found = self._program(inputs, count, lambda c: step.seed(clients.start + c))
        results = _apart_from(
            [inputs[v] for v in (*graph.parameters, *graph.buffers.values())], found
        )
        loss, new_buffers = next(results), {name: next(results) for name in graph.new_buffers}
        return loss, [terms.gradient(results) for terms in self._terms], new_buffers


def _apart_from(lasting: list[object], results: list[Tensor]) -> Iterator[Tensor]:
    """Copies each result that is a view of a weight or a buffer, which the step will overwrite."""
    memory = {t.untyped_storage()._cdata for t in lasting if isinstance(t, Tensor)}
    return iter([t.clone() if t.untyped_storage()._cdata in memory else t for t in results])


def _product_with_weights(node: Node, parameters: set[Value]) -> tuple[Node, Call] | None:
    """Rewrites a·W + bias, or a·Wᵀ + bias, to take the parameter W in either representation."""
    scaled = any(factor != 1 for factor in node.kwargs.values())
    if node.op not in (aten.mm.default, aten.addmm.default) or scaled:
        return None
    *bias, rows, matrix = node.args
    transposed = matrix.made_by(aten.permute.default)
    matrix = transposed.args[0] if transposed else matrix
    if matrix not in parameters:
        return None

    def times(
        a: Tensor, weights: Tensor | Callable[..., Tensor], b: Tensor | None = None
    ) -> Tensor:
        b = None if b is None else over(a, b)
        if isinstance(weights, Tensor):
            return multiply(a, weights.mT if transposed else weights, b)
        result = weights(a, bool(transposed))
        return result if b is None else result.add_(b)

    rewritten = Node(times, (rows, matrix, *bias), outputs=node.outputs)
    return rewritten, Call(times, rewritten.inputs, node.outputs, expands=True)
