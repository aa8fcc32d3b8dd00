"""Branches on a batch's whole numbers, such as on whether an attention mask has any padding.

A graph records one way through them, and the conditions for it. Each batch is checked against those
before the graph is used. Whole numbers don't round, so the check gives what the model's code would.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from auxfed_client.capture.graph import Graph, Value
from auxfed_client.capture.program import Program
from auxfed_client.model.purity import Uncapturable

READS_VALUES = "its control flow or shapes depend on a tensor's values"


class OtherBranch(Uncapturable):
    """This batch goes another way than the run's graphs. Another of its shape may not."""


class Branches:
    """The branches that one recording takes. It must take the `planned` ones, if they are given."""

    def __init__(self, planned: Sequence[bool] | None) -> None:
        self._planned = planned
        self.batch: Sequence[Value] = ()
        self.taken: list[tuple[Value, bool]] = []

    def take(self, condition: Value, answer: bool) -> bool:
        unplanned = self._planned is not None and len(self.taken) == len(self._planned)
        if unplanned or not self._is_exact(condition):
            raise Uncapturable(READS_VALUES)
        if self._planned is not None and answer != self._planned[len(self.taken)]:
            raise OtherBranch(READS_VALUES)
        self.taken.append((condition, answer))
        return answer

    def _is_exact(self, condition: Value) -> bool:
        """Returns whether it follows from the batch alone, through whole numbers alone."""
        seen, due = {condition}, [condition]
        while due:
            value = due.pop()
            if value.dtype.is_floating_point or value.dtype.is_complex:
                return False
            if (value.node is None and value not in self.batch) or (
                value.node and value.node.random
            ):
                return False
            inputs = [each for each in value.node.inputs if each.varies] if value.node else []
            due += [each for each in inputs if each not in seen]
            seen.update(inputs)
        return True


class Conditions:
    """Tells which of some batches a graph holds for."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        values = [value for value, _ in graph.conditions]
        behind, nodes = set(values), []
        for node in reversed(graph.nodes if values else []):
            if not behind.isdisjoint(node.outputs):
                nodes.append(node)
                behind.update(node.inputs)
        self._program = Program(nodes[::-1], values, {}) if values else None

    def __call__(self, batches: Sequence[Tensor]) -> list[bool]:
        """Takes the tensors of the batches, each as [C, ...]."""
        graph, count = self._graph, len(batches[0])
        if self._program is None:
            return [True] * count
        try:
            found = self._program(dict(zip(graph.batch, batches, strict=True)), count, lambda _: 0)
        except (RuntimeError, IndexError):  # an earlier branch may keep the model from asking this
            each_alone = ([rows[n : n + 1] for rows in batches] for n in range(count))
            return [count > 1 and self(batch)[0] for batch in each_alone]
        each = zip(found, graph.conditions, strict=True)
        agree = [rows.reshape(count).bool() == answer for rows, (_, answer) in each]
        return torch.stack(agree).all(0).tolist()
