"""Runs a graph for several clients, in one call for each operation wherever a rule allows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from auxfed_client.capture import counted_masks, gpu_rules, layer_rules, rules
from auxfed_client.capture.builder import Layout
from auxfed_client.capture.convolutions import IMAGES, Convolution
from auxfed_client.capture.graph import Node, Shape, Value, needed
from auxfed_client.randomness import torch_generators

_PRODUCTS = rules.ops("mm addmm")
_ANY_LAYOUT = {*rules.POOLS}
_ANY_LAYOUT |= {*rules.ops("native_batch_norm native_batch_norm_backward sum.dim_IntList mean.dim")}
_ANY_LAYOUT |= {*rules.ops("select.int slice.Tensor split.Tensor split_with_sizes unbind.int cat")}


class ShapeChanged(Exception):
    """The error for an output whose shape depends on values, though its schema doesn't say so."""


@dataclass(frozen=True)
class Call:
    """A node as a function of its input tensors."""

    function: Callable[..., Any]
    inputs: list[Value]
    outputs: list[Value | None]
    expands: bool = False
    """Whether inputs that all the clients share need an axis for the clients."""
    last_uses: list[Value] = field(default_factory=list)


@dataclass
class _Stage:
    """Calls that one client takes from first to last, while its tensors are in the cache."""

    calls: list[Call] = field(default_factory=list)
    random: bool = False
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    last_uses: list[Value] = field(default_factory=list)


class Program:
    """A schedule of calls that computes `results` from the graph's inputs.

    `own` gives the rule for nodes of the caller's. While it runs, a value that varies is one tensor
    [C, ...], or a list with one for each client.
    """

    def __init__(
        self, nodes: Sequence[Node], results: Sequence[Value], own: dict[Node, Call]
    ) -> None:
        self._generators = torch_generators(results[0].device)
        self._results, nodes = list(results), needed(nodes, results)
        self._keys = Value((1,), torch.int64, results[0].device)
        masks = _masks(nodes, self._keys)
        read = [*results, *(value for node in nodes for value in node.inputs)]
        self._constants = {value: value.constant for value in read if value.constant is not None}
        self._steps, self._has_masks = _schedule(nodes, own | masks), bool(masks)
        self.apart = sum(len(step.calls) for step in self._steps if isinstance(step, _Stage))
        """How many of its operations are called for each client."""
        _note_lifetimes(self._steps, set(results))

    def __call__(
        self, inputs: dict[Value, Any], clients: int, seeds: Callable[[int], int]
    ) -> list[Tensor]:
        """Computes the results. `seeds` gives the seed of each client's random numbers."""
        known: dict[Value, Any] = self._constants | inputs
        if self._has_masks:
            each = [*map(seeds, range(clients))]
            known[self._keys] = counted_masks.keys_of(each, self._keys.device)
        streams: list[list[Tensor] | None] = [None] * clients
        for step in self._steps:
            if isinstance(step, Call):
                found = step.function(
                    *[_read(known, v, clients, step.expands) for v in step.inputs]
                )
                if isinstance(found, Tensor):
                    known[step.outputs[0]] = found  # type: ignore[index]
                elif found is not None:
                    known.update(zip(step.outputs, found, strict=True))  # type: ignore[arg-type]
            else:
                _run_apart(step, known, self._generators, streams, seeds)
            for value in step.last_uses:
                del known[value]
        return [_read(known, value, clients, expands=True) for value in self._results]


def _masks(nodes: Sequence[Node], keys: Value) -> dict[Node, Call]:
    """Returns the calls that draw a GPU's masks, from the clients' `keys`."""
    calls: dict[Node, Call] = {}
    for node in nodes:
        if node.random and (draw := counted_masks.draw_for(node.op, node.args)):
            calls[node] = Call(partial(draw, len(calls)), [keys, *node.inputs], node.outputs, True)
    return calls


def _read(known: dict[Value, Any], value: Value, clients: int, expands: bool) -> Any:
    found = known[value]
    if type(found) is list:
        found = known[value] = torch.stack(found) if clients > 1 else found[0][None]
    return found.expand(clients, *value.shape) if expands and not value.varies else found


def _run_apart(
    stage: _Stage,
    known: dict[Value, Any],
    generators: list[torch.Generator],
    streams: list[list[Tensor] | None],
    seeds: Callable[[int], int],
) -> None:
    """Runs a stage for one client after another.

    Each client draws from torch's own generators, in the state that its last draw left.
    """
    shared = {value: known[value] for value in stage.inputs if not value.varies}
    apart = {value: known[value] for value in stage.inputs if value.varies}
    known.update((value, []) for value in stage.outputs)
    for client, stream in enumerate(streams):
        own: dict[Any, Any] = shared | {value: each[client] for value, each in apart.items()}
        for place, generator in enumerate(generators if stage.random else ()):
            generator.set_state(stream[place]) if stream else generator.manual_seed(seeds(client))
        for call in stage.calls:
            found = call.function(*[own[value] for value in call.inputs])
            found = (found,) if isinstance(found, Tensor) else found or ()
            for value, tensor in zip(call.outputs, found, strict=True):
                if value and tensor.shape != value.shape:
                    raise ShapeChanged
                own[value] = tensor
            for value in call.last_uses:
                del own[value]
        if stage.random:
            streams[client] = [generator.get_state() for generator in generators]
        for value in stage.outputs:
            known[value].append(own[value])


def _schedule(nodes: Sequence[Node], own: dict[Node, Call]) -> list[Call | _Stage]:
    """Divides the nodes into calls for all the clients, and stages that each takes alone.

    Large tensors that are already apart stay apart, since stacking them costs a copy. So do smaller
    images, which the next convolution would take apart again.
    """
    steps: list[Call | _Stage] = []
    apart: set[Value] = set()
    images: set[Value] = set()
    stage, in_stage = _Stage(), set[Value | None]()
    for node in nodes:
        call = own.get(node)
        if not (node.random or any(value.varies for value in node.inputs)):
            call = Call(_as_recorded(node), node.inputs, node.outputs)
        elif call is None and not node.random:
            rule, on_cpu = rules.rule_for(node), node.inputs[0].device.type == "cpu"
            if rule and (not on_cpu or apart.isdisjoint(node.inputs) or node.op in _PRODUCTS):
                call = Call(rule, node.inputs, node.outputs, not rules.is_elementwise(node))
            elif not on_cpu and (rule := gpu_rules.mapped(node)):
                call = Call(rule, node.inputs, node.outputs, expands=True)
        if call is None:
            stage.calls.append(Call(_as_recorded(node), node.inputs, node.outputs))
            stage.random |= node.random
            in_stage.update(node.outputs)
            from_images = node.op in IMAGES or not images.isdisjoint(node.inputs)
            for value in filter(None, node.outputs):
                if from_images and value.ndim > 2:
                    images.add(value)
                if math.prod(value.shape) > layer_rules.SMALL // (16 if value in images else 1):
                    apart.add(value)
            continue
        if not in_stage.isdisjoint(call.inputs):  # or else it can go before the stage
            steps.append(stage)
            stage, in_stage = _Stage(), set()
        steps.append(call)
    return [*steps, stage] if stage.calls else steps


def _note_lifetimes(steps: list[Call | _Stage], later: set[Value]) -> None:
    """Notes each tensor's last use, after which it is freed. `later` starts as the results."""

    def note(call: Call, alive: set[Value]) -> None:
        touched = dict.fromkeys([*call.inputs, *filter(None, call.outputs)])
        call.last_uses.extend(value for value in touched if value not in alive)
        alive.update(call.inputs)

    for step in reversed(steps):
        if isinstance(step, Call):
            note(step, later)
            continue
        made = dict.fromkeys(value for call in step.calls for value in call.outputs if value)
        read = dict.fromkeys(value for call in step.calls for value in call.inputs)
        step.outputs = [value for value in made if value in later]
        step.inputs = [value for value in read if value not in made]
        step.last_uses = [value for value in step.inputs if value not in later]
        alive = set(step.outputs)
        for call in reversed(step.calls):
            note(call, alive)
        later.update(step.inputs)


def _as_recorded(node: Node) -> Callable[..., Any]:
    """Returns the very call that PyTorch made, with its inputs laid out in memory as they were.

    Some kernels assume a layout without checking it, and random ones fill memory in order.
    """
    call = node.bound(_on_copies(node) if node.writes else node.op)
    on_cpu = node.op in IMAGES and node.inputs[0].device.type == "cpu"
    if on_cpu and Convolution.of(node).suits_channels_last:
        place = IMAGES[node.op]
        return lambda *t: call(*t[:place], _channels_last(t[place]), *t[place + 1 :])
    if node.strides is None or node.op in _ANY_LAYOUT or rules.is_elementwise(node):
        return call
    layouts = [Layout(v.shape, s) for v, s in zip(node.inputs, node.strides, strict=True)]
    return lambda *tensors: call(*map(_laid_out, tensors, layouts))


def _on_copies(node: Node) -> Callable[..., list[Tensor]]:
    returns = len(node.outputs) > len(node.writes)

    def copy(tensor: Tensor) -> Tensor:
        return _copy_with(tensor, tensor.stride()) if node.random else tensor.clone()

    def call(*args: Any, **kwargs: Any) -> list[Tensor]:
        copies = [copy(arg) if i in node.writes else arg for i, arg in enumerate(args)]
        found = node.op(*copies, **kwargs)
        fresh = ([found] if isinstance(found, Tensor) else found) if returns else []
        return [*fresh, *(copies[place] for place in node.writes)]

    return call


def _laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    strides: Shape = tensor.stride()
    if strides == layout.strides:
        return tensor
    if layout.same_strides(strides):
        return tensor.as_strided(layout.shape, layout.strides)
    return _copy_with(tensor, layout.strides)


def _copy_with(tensor: Tensor, strides: Shape) -> Tensor:
    """Returns a copy with these strides.

    Gaps and repeats are kept, since they decide which kernel runs.
    """
    copy = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple(slice(None if step else 1) for step in strides)
    copy[once] = tensor[once]
    return copy


def _channels_last(images: Tensor) -> Tensor:
    """Returns the images with their channels last in memory.

    `contiguous` won't do: it leaves one-channel images with strides that read as the default.
    """
    if images.stride(1) == 1 and images.is_contiguous(memory_format=torch.channels_last):
        return images
    return images.clone(memory_format=torch.channels_last)
