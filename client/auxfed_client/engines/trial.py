"""Tries a model on a few examples, to refuse what can't be exact and to find its fast paths.

The verdicts come from what the model does, so the user's models get the same paths as ours.
"""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from auxfed_client.data.examples import digest
from auxfed_client.engines.batched import BatchedEngine
from auxfed_client.engines.folding import PER_CLIENT_FUNCTIONS, linear_arguments
from auxfed_client.engines.loop import LoopEngine
from auxfed_client.engines.traits import Traits
from auxfed_client.errors import InputError
from auxfed_client.feed import Batch
from auxfed_client.losses import Measure
from auxfed_client.network import Network
from auxfed_client.randomness import global_state, seed_globals

CLIENTS, WIDTH = 2, 3
"""The trial takes CLIENTS × WIDTH examples."""

_READS_VALUES = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy"}
_READS_VALUES |= {"nonzero", "unique", "equal", "allclose", "__array__", "__contains__"}


class _Watch(TorchFunctionMode):
    """Notes what a forward pass does with its parameters, and how much work it is."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self._places = {id(p): place for place, p in enumerate(network.parameters)}
        self._weights = {id(p) for p in network.module.parameters() if p.ndim > 1}
        self.work = self.activations = 0
        self.linear_rows: Counter[int] = Counter()
        self.used_otherwise: set[int] = set()
        self.obstacle: str | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "a function")
        values = [*args, *(kwargs or {}).values()]
        values += [item for value in values if isinstance(value, list | tuple) for item in value]
        output = result[0] if isinstance(result, tuple) and result else result
        if name in _READS_VALUES:
            self.obstacle = self.obstacle or "its control flow depends on a tensor's value"
        if not isinstance(output, Tensor):
            return result
        self.activations += output.numel()
        if func is not functional.embedding:
            self.work += sum(
                output.numel() * v[0].numel() for v in values if id(v) in self._weights
            )
        used = {self._places[id(value)] for value in values if id(value) in self._places}
        if func is functional.linear:
            inputs, weight, _ = linear_arguments(*args, **(kwargs or {}))
            if (place := self._places.get(id(weight))) is not None:
                self.linear_rows[place] += inputs.numel() // inputs.shape[-1]
                used.remove(place)
        self.used_otherwise |= used
        if used and func not in PER_CLIENT_FUNCTIONS:
            self.obstacle = self.obstacle or f"it passes trainable weights to {name}"
        if func is functional.embedding and (kwargs or {}).get("max_norm") is not None:
            self.obstacle = self.obstacle or "an embedding rewrites its own weights"
        return result


def examine(network: Network, loss: Measure, inputs: Tensor, targets: Tensor) -> Traits:
    """The model's traits. Its weights and buffers are left as they were."""
    _check_parameters(network)
    weights, buffers = network.weights(), network.buffers()
    network.module.train()
    seed_globals(0)
    undrawn, given = global_state(), inputs.clone()
    with _Watch(network) as watch:
        output = network.module(given)
    random = global_state() != undrawn
    losses = loss(output, targets)
    if not losses.requires_grad:
        raise InputError("model: the loss doesn't depend on any trainable parameter")
    if appeared := dict(network.module.named_buffers()).keys() - buffers.keys():
        raise InputError(f"model: buffer {min(appeared)} must have a value before the first batch")
    changed = [n for n, value in network.buffers().items() if digest(value) != digest(buffers[n])]

    def losses_again(inputs: Tensor) -> Tensor:
        network.load(weights)
        network.load_buffers(buffers)
        seed_globals(0)
        return loss(network.module(inputs.clone()), targets).detach()

    if digest(losses_again(inputs)) != digest(losses):
        raise InputError(
            f"model: {type(network.module).__name__} gives different outputs for the same weights, "
            "buffers, batch and seed, so it keeps state elsewhere. Put that in register_buffer"
        )
    others_replaced = inputs.clone()
    others_replaced[1:] = inputs[0] * 3 + 100 if inputs.is_floating_point() else inputs[0]
    mixes = not _close(losses_again(others_replaced)[0], losses[0])
    network.load(weights)
    network.load_buffers(buffers)

    obstacles = {
        "it draws random numbers": random,
        f"training changes its buffers ({', '.join(changed[:1])})": changed,
        "it mixes the examples of a batch": mixes,
        "it overwrites its input": not given.equal(inputs),
        "its output isn't a single tensor": not isinstance(output, Tensor),
        watch.obstacle: watch.obstacle,
    }
    traits = Traits(
        first_loss=losses.mean().item(),
        work=watch.work // len(inputs),
        activations=max(1, watch.activations // len(inputs)),
        separable=not (changed or mixes or needs_pairs(network)),
        obstacle=next((reason for reason, applies in obstacles.items() if applies), None),
        linear_rows={
            place: -(-rows // len(inputs))
            for place, rows in watch.linear_rows.items()
            if place not in watch.used_otherwise
        },
    )
    batch = Batch(inputs, targets, weights.new_full((CLIENTS, WIDTH), 1 / WIDTH))
    traits = replace(
        traits,
        obstacle=traits.obstacle or _disagreement(network, loss, batch),
        channels_last=_takes_channels_last(network, loss, batch),
    )
    network.load(weights)
    network.load_buffers(buffers)
    return traits


def needs_pairs(network: Network) -> bool:
    """Whether the model has BatchNorm, whose statistics mean nothing for a batch of one."""
    return any(
        isinstance(m, torch.nn.modules.batchnorm._BatchNorm) for m in network.module.modules()
    )


def _check_parameters(network: Network) -> None:
    if not network.parameters:
        raise InputError("model: it has no trainable parameter")
    for name, parameter in network.module.named_parameters():
        if parameter.requires_grad and parameter.is_complex():
            raise InputError(f"model: {name} is complex. Store it with torch.view_as_real")
    for name, buffer in network.module.named_buffers():
        if buffer.layout != torch.strided:
            raise InputError(f"model: buffer {name} is sparse. Store it dense")


def _close(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).norm() <= 1e-3 * b.norm() + 1e-9)


def _disagreement(network: Network, loss: Measure, batch: Batch) -> str | None:
    """Gives two clients different weights, and compares the engines' gradients."""
    x = network.weights()
    noise = torch.randn(CLIENTS, len(x), dtype=x.dtype, generator=torch.Generator().manual_seed(0))
    y = x + noise * (0.1 * x.abs() + 1e-3)
    try:
        together = BatchedEngine(network, loss, 0, Traits()).gradient(y, batch)[1]
    except Exception as error:
        return f"it fails when clients share a batch ({error})"
    loop = LoopEngine(network, loss, 0, Traits())
    for client in range(CLIENTS):
        rows = slice(client * WIDTH, (client + 1) * WIDTH)
        alone = Batch(batch.inputs[rows], batch.targets[rows], batch.weights[:1])
        if not _close(together[client], loop.gradient(y[client], alone)[1][0]):
            return "its gradients change when clients share a batch"
    return None


def use_channels_last(module: torch.nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight.data = layer.weight.data.clone(memory_format=torch.channels_last)


def _takes_channels_last(network: Network, loss: Measure, batch: Batch) -> bool:
    """A model that calls `view` on a convolution's output fails in that layout."""
    if not any(isinstance(layer, torch.nn.Conv2d) for layer in network.module.modules()):
        return False
    try:
        twin = Network(copy.deepcopy(network.module))
        use_channels_last(twin.module)
        x = network.weights()
        losses = [LoopEngine(n, loss, 0, Traits()).gradient(x, batch)[0] for n in (twin, network)]
    except Exception:
        return False
    return _close(*losses)
