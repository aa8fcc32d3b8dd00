"""oneDNN's LSTM layer, which is how PyTorch runs a float32 LSTM on a CPU.

Other recurrent layers reach the recorder as the operations of each time step.
"""

from dataclasses import dataclass
from typing import Any

from auxfed_client.capture.graph import Node
from auxfed_client.kernels.arrays import Array, View, fma, full
from auxfed_client.kernels.contractions import multiply
from auxfed_client.kernels.lowering.elementwise import sigmoid, tanh
from auxfed_client.kernels.lowering.products import transposed
from auxfed_client.kernels.lowering.registry import lowers
from auxfed_client.kernels.script import Script

_LSTM = 2


@dataclass(frozen=True)
class _Trace:
    """What the forward pass keeps. The states have the first one too, at the end that it reads."""

    inputs: View
    gates: View
    hidden: View
    cells: View
    squashed: View
    reverse: bool

    def times(self) -> list[int]:
        return sorted(range(self.gates.shape[0]), reverse=self.reverse)

    def before(self, states: View) -> View:
        return states.narrow(0, int(self.reverse), self.gates.shape[0])

    def after(self, states: View) -> View:
        return states.narrow(0, int(not self.reverse), self.gates.shape[0])


def _quarters(gates: Array) -> list[Any]:
    """Returns the input, forget, cell and output gates."""
    return [gates.split_axis(1, 4).select(1, which) for which in range(4)]


def _rows(x: View) -> View:
    return x.reshape((x.shape[0] * x.shape[1], x.shape[2]))


@lowers("mkldnn_rnn_layer", lambda node: node.args[9] == _LSTM and not node.args[8], private=3)
def _lstm(script: Script, node: Node, x: Array, *rest: Any) -> list[Any]:
    w_input, w_hidden, b_input, b_hidden, first_hidden, first_cell, reverse = rest[:7]
    (steps, batch, _), size, has_biases = x.shape, w_hidden.shape[1], rest[11]
    trace = _Trace(
        script.copied(x, order=range(3))[0],
        View.fresh((steps, batch, 4 * size)),
        View.fresh((steps + 1, batch, size)),
        View.fresh((steps + 1, batch, size)),
        View.fresh((steps, batch, size)),
        reverse,
    )
    from_inputs = multiply(script, _rows(trace.inputs), transposed(w_input)).split_axis(0, steps)
    bias = script.stored(b_input + b_hidden) if has_biases else full(0)
    recurrent = script.copied(transposed(w_hidden), order=range(2))[0]
    hidden, cells = trace.before(trace.hidden), trace.before(trace.cells)
    first, *_, last = trace.times() * 2
    script.assign((hidden.select(0, first), first_hidden), (cells.select(0, first), first_cell))
    outputs, new_cells = trace.after(trace.hidden), trace.after(trace.cells)
    for t in trace.times():
        raw = multiply(script, hidden.select(0, t), recurrent) + from_inputs.select(0, t) + bias
        gates = _quarters(trace.gates.select(0, t))
        for gate, value, squash in zip(gates, _quarters(raw), _SQUASHES, strict=True):
            script.assign((gate, squash(value)))
        cell = fma(gates[1], cells.select(0, t), gates[0] * gates[2])
        script.assign(
            (new_cells.select(0, t), cell),
            (trace.squashed.select(0, t), squashed := tanh(cell)),
            (outputs.select(0, t), gates[3] * squashed),
        )
    return [outputs, outputs.select(0, last), new_cells.select(0, last), trace]


_SQUASHES = sigmoid, sigmoid, tanh, sigmoid


@lowers("mkldnn_rnn_layer_backward")
def _lstm_backward(script: Script, node: Node, x: Array, *rest: Any) -> list[Array]:
    (w_input, w_hidden), trace = map(script.stored, rest[:2]), rest[-1]
    given = zip(rest[9:12], node.args[7:10], strict=True)
    of_outputs, of_hidden, of_cell = (full(0, v.shape) if g is None else g for g, v in given)
    of_outputs, of_gates = script.stored(of_outputs), View.fresh(trace.gates.shape)
    for t in reversed(trace.times()):
        i, f, g, o = _quarters(trace.gates.select(0, t))
        squashed, of_hidden = trace.squashed.select(0, t), of_hidden + of_outputs.select(0, t)
        total = fma(of_hidden * o, 1 - squashed * squashed, of_cell)
        slopes = [
            total * g * (i * (1 - i)),
            total * trace.before(trace.cells).select(0, t) * (f * (1 - f)),
            total * i * (1 - g * g),
            of_hidden * squashed * (o * (1 - o)),
        ]
        of_cell, outs = View.fresh(f.shape), _quarters(of_gates.select(0, t))
        script.assign(*zip(outs, slopes, strict=True), (of_cell, total * f))
        of_hidden = multiply(script, of_gates.select(0, t), w_hidden)
    rows, hidden = _rows(of_gates), _rows(trace.before(trace.hidden))
    of_weights = (multiply(script, transposed(rows), v) for v in (_rows(trace.inputs), hidden))
    of_bias = script.sum(rows, [0]).select(0, 0)
    of_x = multiply(script, rows, w_input).split_axis(0, x.shape[0])
    return [of_x, *of_weights, of_bias, of_bias, of_hidden, of_cell]
