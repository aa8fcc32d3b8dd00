"""Runs a model's own `forward` for many clients at once.

The clients' batches are folded into one, so activations, pooling, reshapes and frozen layers run
unchanged. Only the calls that use a trainable parameter are replaced, by ones that give each
client's rows that client's weights.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from auxfed_client.engines.weights import Dense, FastWeights, Gradient

PER_CLIENT_FUNCTIONS = frozenset(
    getattr(functional, name)
    for name in (
        *("linear", "embedding", "prelu", "conv1d", "conv2d", "conv3d"),
        *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
        *("group_norm", "instance_norm", "layer_norm", "rms_norm"),
    )
)
"""Each takes the batch as its first argument, and parameters among the others."""


def channels_last(images: Tensor) -> Tensor:
    """`contiguous` won't do: it leaves one-channel images with strides that read as the default."""
    if images.stride(1) == 1 and images.is_contiguous(memory_format=torch.channels_last):
        return images
    return images.clone(memory_format=torch.channels_last)


def linear_arguments(
    input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    return input, weight, bias


class Folding(TorchFunctionMode):
    """One forward and backward pass. `places` maps the id of a parameter to its index."""

    def __init__(
        self, places: Mapping[int, int], weights: Sequence[FastWeights], clients: int
    ) -> None:
        super().__init__()
        self._places, self._weights, self._clients = places, weights, clients
        self._leaves: dict[int, Tensor] = {}
        self._taps: list[tuple[int, Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            inputs, weight, bias = linear_arguments(*args, **kwargs)
            if id(weight) in self._places:
                return self._linear(inputs, self._places[id(weight)], weight, bias)
        if func in PER_CLIENT_FUNCTIONS:
            return self._per_client(func, args[0], args[1:], kwargs)
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            return Tensor.reshape(*args)  # the layout may not be the one that the model expects
        return func(*args, **kwargs)

    def backward(self, loss: Tensor) -> list[Gradient]:
        """Each parameter's gradient, from the sum of the clients' losses."""
        gradients = [Gradient() for _ in self._weights]
        wanted = [*self._leaves.values(), *(tap for _, tap, _ in self._taps)]
        found = iter(torch.autograd.grad(loss, wanted, allow_unused=True))
        for place in self._leaves:
            gradients[place].dense = next(found)
        for place, _, inputs in self._taps:
            if (delta := next(found)) is not None:
                gradients[place].factors.append((delta, inputs))
        return gradients

    def _leaf(self, parameter: Tensor) -> Tensor:
        place = self._places[id(parameter)]
        if place not in self._leaves:
            weights = self._weights[place]
            assert isinstance(weights, Dense)
            self._leaves[place] = weights.values[: self._clients].detach().requires_grad_()
        return self._leaves[place]

    def _linear(self, inputs: Tensor, place: int, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = inputs.reshape(self._clients, -1, inputs.shape[-1])
        if bias is not None and id(bias) in self._places:
            bias = self._leaf(bias)[:, None]
        else:
            bias = (weight.new_zeros(()) if bias is None else bias).detach().requires_grad_()
        tap = bias.expand(*rows.shape[:2], len(weight))  # its gradient is δ
        self._taps.append((place, tap, rows.detach()))
        return self._weights[place].linear(tap, rows).reshape(*inputs.shape[:-1], len(weight))

    def _per_client(
        self, func: Callable[..., Tensor], inputs: Tensor, args: Any, kwargs: Any
    ) -> Tensor:
        if func is functional.conv2d and inputs.is_cpu:
            inputs = channels_last(inputs)
        used = {id(v): self._leaf(v) for v in (*args, *kwargs.values()) if id(v) in self._places}

        def call(own_inputs: Tensor, *own_weights: Tensor) -> Tensor:
            own = dict(zip(used, own_weights, strict=True))
            own_kwargs = {key: own.get(id(value), value) for key, value in kwargs.items()}
            return func(own_inputs, *(own.get(id(value), value) for value in args), **own_kwargs)

        if not used or self._clients == 1:
            return call(inputs, *(leaf.squeeze(0) for leaf in used.values()))
        # vmap applies an embedding's padding_idx to the first client alone.
        if self.vectorises(inputs) and func is not functional.embedding:
            stacked = inputs.unflatten(0, (self._clients, -1))
            outputs: Tensor = torch.vmap(call)(stacked, *used.values())
            return outputs.flatten(0, 1)
        each = zip(inputs.chunk(self._clients), *(v.unbind() for v in used.values()), strict=True)
        return torch.cat([call(*arguments) for arguments in each])

    @staticmethod
    def vectorises(inputs: Tensor) -> bool:
        """One grouped call suits a GPU. On a CPU it is slower than a call for each client."""
        return not inputs.is_cpu
