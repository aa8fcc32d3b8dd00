"""Divides a graph's nodes between the compiler and PyTorch, in as few turns as it can."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch

from auxfed_client.capture.graph import Node, Value
from auxfed_client.kernels.lowering import ENTRIES


def turns(
    nodes: Sequence[Node], results: Collection[Value], dtype: torch.dtype
) -> Iterator[tuple[list[Node], list[Node]]]:
    """Gives some nodes to compile and then some for PyTorch, until all have had their turn."""
    compiled = _compiled(nodes, results, dtype)
    ready: dict[Value | None, int] = {}
    """The first turn in which compiled code can read each value, doubled, less one for PyTorch."""
    lists: dict[int, list[Node]] = defaultdict(list)
    last_draw = 0
    for node in nodes:
        when = max((ready.get(value, 0) for value in node.inputs), default=0)
        if node.random:  # they share a stream, so they keep their order
            when = last_draw = max(when, last_draw)
        when += (when % 2 == 1) != (node in compiled)
        lists[when].append(node)
        ready |= dict.fromkeys(node.outputs, when)
    for when in range(0, max(lists, default=0) + 2, 2):
        yield lists[when - 1], lists[when]


def _compiled(nodes: Sequence[Node], results: Collection[Value], dtype: torch.dtype) -> set[Node]:
    readers: dict[Value | None, list[Node]] = defaultdict(list)
    for node in nodes:
        for value in node.inputs:
            readers[value].append(node)
    compiled, refused, private = set[Node](), set[Node](), set[Value | None]()
    for node in nodes:
        if not (entry := ENTRIES.get(node.op)) or node in refused:
            continue
        own = None if entry.private is None else node.outputs[entry.private]
        partners = readers[own] if own else []
        backward = f"{node.op.overloadpacket}_backward" if own else ""
        fits = _can_compile(node, dtype, private | {own}) and own not in results
        fits = fits and all(
            str(getattr(each.op, "overloadpacket", "")) == backward
            and _can_compile(each, dtype, {own})
            for each in partners
        )
        source = node.inputs[0].node if entry.view else None
        if fits and (source is None or source in compiled):
            compiled.add(node)
            private.add(own)
        else:
            refused.update(partners)
    return compiled


def _can_compile(node: Node, dtype: torch.dtype, private: set[Value | None]) -> bool:
    entry = ENTRIES[node.op]
    labels = None if entry.labels is None else node.args[entry.labels]
    values = [
        v for v in (*node.inputs, *node.outputs) if v and v not in private and v is not labels
    ]
    return (
        not node.random
        and any(value.varies for value in node.inputs)
        and all(value.dtype in (dtype, torch.bool) for value in values)
        and all(value.device.type == "cpu" for value in values)
        and all(math.prod(value.shape) or _is_placeholder(value) for value in values)
        and entry.applies(node)
    )


def _is_placeholder(value: Value) -> bool:
    """Returns whether it is a batch norm's, whose statistics are empty in evaluation mode."""
    return value.node is not None and value.node.op is torch.ops.aten.native_batch_norm.default
