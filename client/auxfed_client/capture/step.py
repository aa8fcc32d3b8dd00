"""Records a learner's pass over one client's batch."""

import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from aux_opt import Vectors
from auxfed_client.capture.branches import Branches
from auxfed_client.capture.graph import Graph, needed
from auxfed_client.capture.recorder import Recorder
from auxfed_client.data.batches import Batch
from auxfed_client.model.learner import Learner
from auxfed_client.model.purity import Uncapturable
from auxfed_client.numerics import unfused
from auxfed_client.randomness import Purpose, derive, preserved_globals, python_state, seed_globals
from auxfed_client.trees import leaves

_Work = Callable[[Learner, Batch, Recorder], tuple[Tensor, Tensor]]


def capture(
    learner: Learner,
    batch: Batch,
    buffers: Vectors,
    moving: Collection[str],
    dry: bool = False,
    branches: Sequence[bool] | None = (),
) -> Graph:
    """Returns a graph for every batch of this shape that meets its conditions, or raises.

    The `buffers` that aren't `moving` become its constants. The pass must take the `branches`,
    unless they are None. The model is left as it was.
    """
    recorder = Recorder(learner.device, dry, Branches(branches))
    return _captured(_pass, learner, batch, buffers, moving, recorder)


def capture_output(
    learner: Learner, batch: Batch, buffers: Vectors, moving: Collection[str]
) -> Graph:
    """Returns a graph without gradients, whose `losses` are the model's output."""
    with preserved_globals():
        return _captured(_output, learner, batch, buffers, moving, Recorder(learner.device))


def _pass(learner: Learner, batch: Batch, recorder: Recorder) -> tuple[Tensor, Tensor]:
    losses = learner.losses(batch)[1]
    loss = learner.total(losses, batch.weights)
    recorder.backward(loss)
    return losses, learner.recorded(losses, loss)


def _output(learner: Learner, batch: Batch, recorder: Recorder) -> tuple[Tensor, Tensor]:
    if not isinstance(output := learner.output(batch.inputs), Tensor):
        raise Uncapturable("its output isn't one tensor")
    return output, output


def _captured(
    work: _Work,
    learner: Learner,
    batch: Batch,
    buffers: Vectors,
    moving: Collection[str],
    recorder: Recorder,
) -> Graph:
    for leaf in leaves((batch.inputs, batch.targets)):
        if not isinstance(leaf, Tensor | int | float | str | None):
            raise Uncapturable(f"its batches hold a {type(leaf).__name__}")
    seed_globals(derive(Purpose.PREFLIGHT), learner.device)
    undrawn = python_state()
    learner.network.restore_parameters()
    gradients = learner.differentiating() if work is _pass else torch.no_grad()
    try:
        with learner.purity.capturing(), gradients, _uncompiled(), unfused(learner.device):
            graph = _record(work, learner, batch, buffers, moving, recorder)
    except (Uncapturable, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Uncapturable(f"recording it fails with {error!r:.200}") from error
    finally:
        replaced = learner.network.restore_parameters()
    if replaced:
        raise Uncapturable(f"it replaces the parameter {min(replaced)}")
    if python_state() != undrawn:
        raise Uncapturable("it draws from NumPy's or Python's random numbers")
    return graph


def _uncompiled() -> AbstractContextManager[object]:
    """Returns a context in which a model under torch.compile runs as written.

    It is empty unless the compiler is loaded, since asking would import it.
    """
    compiler_in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if compiler_in_use else nullcontext()


def _record(
    work: _Work,
    learner: Learner,
    batch: Batch,
    buffers: Vectors,
    moving: Collection[str],
    recorder: Recorder,
) -> Graph:
    network, traced_batch = learner.network, batch.map(recorder.input)
    for parameter in network.parameters:
        recorder.stand_in(parameter, recorder.input(parameter.detach(), owner="its own weights"))
    traced, twins = {}, {}
    for name, live in network.live_buffers():
        if id(live) not in twins:
            if name in moving:
                twins[id(live)] = recorder.input(buffers[name].clone())
            else:
                twins[id(live)] = recorder.input(buffers[name], False, f"the buffer {name}")
            recorder.stand_in(live, twins[id(live)])
        elif name in moving:
            raise Uncapturable(f"it changes the buffer {name}, which has two names")
        traced[name] = twins[id(live)]
    inputs = recorder.branches.batch = [recorder.value(each) for each in traced_batch.tensors()]
    before = {name: recorder.value(tensor) for name, tensor in traced.items()}

    with network.buffers_replaced(traced), recorder.recording():
        losses, loss = work(learner, traced_batch, recorder)
        after = dict(network.live_buffers())

    new = {n: v for n, tensor in after.items() if (v := recorder.value(tensor)) is not before[n]}
    if unforeseen := new.keys() - set(moving):
        raise Uncapturable(f"it replaces the buffer {min(unforeseen)}")
    gradients = [None if p.grad is None else recorder.value(p.grad) for p in network.parameters]
    results = [recorder.value(losses), recorder.value(loss), *gradients, *new.values()]
    results += [value for value, _ in recorder.branches.taken]
    return Graph(
        nodes=needed(recorder.builder.nodes, results),
        batch=inputs,
        parameters=[recorder.value(parameter) for parameter in network.parameters],
        buffers={name: before[name] for name in moving},
        losses=recorder.value(losses),
        loss=recorder.value(loss),
        gradients=gradients,
        new_buffers=new,
        stock_backward=not recorder.custom_backward,
        conditions=recorder.branches.taken,
    )
