"""A fingerprint of everything in a graph, so that equal graphs can share what is made from them."""

from typing import Any

from auxfed_client.capture.graph import Graph, Value
from auxfed_client.data.examples import digest
from auxfed_client.model.frozen import as_stored
from auxfed_client.trees import map_leaves


def identity(graph: Graph) -> str:
    names: dict[Value, int] = {}

    def described(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf
        if leaf in names:
            return f"%{names[leaf]}"
        names[leaf], constant = len(names), leaf.constant
        content = None if constant is None else (constant.stride(), digest(as_stored(constant)))
        return f"{leaf.shape} {leaf.dtype} {leaf.device} {leaf.varies} {content}"

    parts: list[Any] = [graph.batch, graph.parameters, graph.buffers]
    for node in graph.nodes:
        parts.append([node.op, node.args, node.kwargs, node.outputs])
        parts.append(f"{node.strides} {node.writes} {node.random}")
    parts += [graph.losses, graph.loss, graph.gradients, graph.new_buffers]
    return digest(repr(map_leaves(described, parts)))
