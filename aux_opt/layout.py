"""Where each of a model's tensors lies in the flat vectors that algorithms work on."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

Role = Literal["shared", "personal", "frozen"]


@dataclass(frozen=True)
class Part:
    """One of the model's parameters.

    Attributes:
        name: As in `named_parameters`.
        shape: Its shape.
        role: shared, personal (it never leaves a client) or frozen (it is never trained).
        slice: Its place in a flat vector, which is empty if it is frozen.
    """

    name: str
    shape: tuple[int, ...]
    role: Role
    slice: slice


@dataclass(frozen=True)
class Layout:
    """The model's parameters. A flat vector has the P shared weights, and then any personal ones.

    >>> layout = Layout.of([("head", (2,), "personal"), ("body", (1, 3), "shared")])
    >>> layout.views(torch.arange(5))
    {'head': tensor([3, 4]), 'body': tensor([[0, 1, 2]])}

    Attributes:
        parts: Each `Part`, in the model's own order.
        layers: The names of the model's modules.
        head: The name of the last module with weights that a pass calls.
    """

    parts: tuple[Part, ...]
    layers: tuple[str, ...] = ()
    head: str = ""

    @classmethod
    def of(
        cls,
        parameters: list[tuple[str, tuple[int, ...], Role]],
        layers: tuple[str, ...] = (),
        head: str = "",
    ) -> "Layout":
        """Lays out parameters, from the name, the shape and the role of each."""
        places, end = {}, 0
        for role in ("shared", "personal"):
            for name, shape, _ in (each for each in parameters if each[2] == role):
                places[name] = slice(end, end := end + math.prod(shape))
        parts = tuple(Part(*each, places.get(each[0], slice(0, 0))) for each in parameters)
        return cls(parts, layers, head)

    @cached_property
    def size(self) -> int:
        """N, the number of trainable weights."""
        return max(part.slice.stop for part in self.parts)  # type: ignore[no-any-return]

    @cached_property
    def shared_size(self) -> int:
        """P, the number of shared weights."""
        return sum(math.prod(part.shape) for part in self.parts if part.role == "shared")

    def names(self, *roles: Role) -> list[str]:
        """Returns the names of the parameters that have any of these roles."""
        return [part.name for part in self.parts if part.role in roles]

    def mask(self, layer: str) -> Tensor:
        """Returns [N], which is true for the weights of a module and of those inside it."""
        mask = torch.zeros(self.size, dtype=torch.bool)
        for name, view in self.views(mask).items():
            view.fill_(not layer or name.startswith(f"{layer}."))
        return mask

    def views(self, weights: Tensor) -> dict[str, Tensor]:
        """Returns each parameter's part of [..., P] or [..., N], by name and in its shape."""
        return {
            part.name: weights[..., part.slice].view(weights.shape[:-1] + part.shape)
            for part in self.parts
            if part.role != "frozen" and part.slice.stop <= weights.shape[-1]
        }
