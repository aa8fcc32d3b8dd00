"""Dropout's masks on a GPU, for all the clients at once.

A client's masks follow from its seed alone. They have the law of PyTorch's, and other bits.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from auxfed_client.capture.graph import aten
from auxfed_client.capture.schemas import schema
from auxfed_client.counted_draws import bernoulli
from auxfed_client.numerics import unfused
from auxfed_client.transfers import sent_to

_STRETCH = 2**40
"""How many of a stream's numbers are set aside for each mask."""

Draw = Callable[[int, Tensor, Tensor], tuple[Tensor, ...]]
"""From the mask's number in the pass, the clients' keys and the input, gives the outputs."""


def keys_of(seeds: list[int], device: torch.device) -> Tensor:
    return sent_to(torch.tensor(seeds)[:, None], device)


def draw_for(op: Any, args: tuple[Any, ...]) -> Draw | None:
    """Returns what takes this call's place, if it draws a mask on a GPU."""
    if op is aten.native_dropout.default and args[2] is not False:
        chance, scales = 1 - args[1], True
    elif op is aten.bernoulli_.float:
        chance, scales = args[1], False
    else:
        return None

    def draw(number: int, keys: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        mask = bernoulli(keys, number * _STRETCH, math.prod(x.shape[1:]), chance).view(x.shape)
        return ((x * mask).mul_(chance and 1 / chance), mask) if scales else (mask.to(x.dtype),)

    return None if args[0].device.type == "cpu" else draw


@contextmanager
def as_in_graph(seed: int, device: torch.device) -> Iterator[None]:
    """Gives one client's plain pass the operations and the masks that its graph has."""
    with unfused(device), nullcontext() if device.type == "cpu" else _SameMasks(seed):
        yield


class _SameMasks(TorchDispatchMode):
    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seed, self._drawn = seed, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes over a second

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (draw := draw_for(op, schema(op).filled(args))) is None:
            return op(*args, **(kwargs or {}))
        found = draw(self._drawn, keys_of([self._seed], args[0].device), args[0][None])
        self._drawn += 1
        return args[0].copy_(found[0][0]) if len(found) == 1 else tuple(each[0] for each in found)
