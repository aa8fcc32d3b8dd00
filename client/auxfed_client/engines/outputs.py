"""A model's outputs in evaluation mode, from kernels that take a few examples at a time.

A batch is cut into pieces only where its operations show that they treat each example alone, and in
the same way at both sizes. The pieces' activations then stay in the core's cache.
"""

from contextlib import suppress
from functools import partial

from torch import Tensor

from aux_opt import Vectors
from auxfed_client.capture.graph import Graph, Value
from auxfed_client.capture.identity import identity
from auxfed_client.capture.program import Program, ShapeChanged
from auxfed_client.capture.step import capture_output
from auxfed_client.data.batches import Batch
from auxfed_client.engines.graphs import paddable_form
from auxfed_client.engines.loop import LoopEngine
from auxfed_client.kernels.memo import Memo
from auxfed_client.kernels.nests import VectorUnit
from auxfed_client.kernels.routine import Workspace
from auxfed_client.kernels.translation import Translation
from auxfed_client.model.buffers import ClientBuffers
from auxfed_client.model.purity import Uncapturable

PIECE = 32


class CompiledOutputs:
    """A model's forward pass in evaluation mode, as kernels for `PIECE` examples at a time."""

    def __init__(self, loop: LoopEngine, unit: VectorUnit, memo: Memo) -> None:
        self._loop, self._unit, self._memo = loop, unit, memo
        self._forms: dict[int, str | None] = {}

    def __call__(self, x: Tensor, buffers: Vectors, batch: Batch) -> Tensor | None:
        """Returns the output, or None if the batch must go through the model, loaded with `x`."""
        pieces, at_hand = -(-len(batch) // PIECE), ClientBuffers(buffers, 1)
        if pieces < 4 or not self._loop.fixed_buffers_hold(at_hand):
            return None
        if (form := self._form(batch.part(slice(PIECE)))) is None or form != self._form(batch):
            return None
        graph, tensors = self._graph, batch.padded(pieces * PIECE).tensors()
        inputs: dict[Value, Tensor] = {self._weights: x.expand(pieces, -1)}
        inputs |= {v: at_hand.rows(name, slice(0, pieces)) for name, v in graph.buffers.items()}
        inputs |= {
            v: t.unflatten(0, (pieces, PIECE)) for v, t in zip(graph.batch, tensors, strict=True)
        }
        with suppress(ShapeChanged, RuntimeError, IndexError):  # the model will name the fault
            output, *faults = self._program(inputs, pieces, lambda piece: 0)
            if not any(fault.any() for fault in faults):
                return output.flatten(0, 1)[: len(batch)].contiguous()
        return None

    def _form(self, batch: Batch) -> str | None:
        if len(batch) not in self._forms:
            loop, self._forms[len(batch)] = self._loop, None
            with suppress(Uncapturable):
                graph = capture_output(
                    loop.learner, batch, loop.first_buffers, loop.info.moving_buffers
                )
                self._forms[len(batch)] = paddable_form(graph)
                if len(batch) == PIECE and self._forms[PIECE]:
                    key, translate = (identity(graph), self._unit), partial(self._translate, graph)
                    self._graph, self._weights, self._program = self._memo.get(key, translate)
        return self._forms[len(batch)]

    def _translate(self, graph: Graph) -> tuple[Graph, Value, Program]:
        code = Translation(self._unit, graph.parameters)
        code.add(graph.nodes, [graph.losses])
        results = [code.result(graph.losses), *code.faults()]
        return graph, code.weights, code.program(results, [], self._memo.get(Workspace, Workspace))
