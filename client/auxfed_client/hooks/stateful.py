"""The coordinator's state as hooks see it, with modules and optimizers, and as plain tensors."""

import copy
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from aux_opt import HookError, Vectors
from aux_opt.interface.checks import named, storable


@dataclass
class Stateful:
    """What `start` returned that has a `state_dict`, by name. Hooks only ever get copies.

    A module is stored as its tensors, such as "net.0.weight". Anything else, such as an optimizer,
    is stored as the bytes of `torch.save`.
    """

    objects: dict[Any, Any] = field(default_factory=dict)

    def first(self, returned: object) -> Vectors:
        """Notes the objects in what `start` returned, and gives it as tensors."""
        state = named("the first state", returned)
        self.objects = {name: value for name, value in state.items() if _has_state(value)}
        return self.stored(state)

    def stored(self, state: Mapping[Any, Any]) -> Vectors:
        """Returns the tensors that stand for a state."""
        found = {name: value for name, value in state.items() if name not in self.objects}
        for name, first in self.objects.items():
            if name not in state or type(value := state[name]) is not type(first):
                raise HookError(f"the state must keep the {type(first).__name__} under {name!r}")
            if isinstance(value, nn.Module):
                own = {f"{name}.{key}": each.clone() for key, each in value.state_dict().items()}
            else:
                torch.save(value.state_dict(), file := io.BytesIO())
                own = {name: torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)}
            if taken := found.keys() & own.keys():
                raise HookError(f"the state's {min(taken)!r} is also a part of its {name!r}")
            found |= own
        for name, value in found.items():
            if _has_state(value):
                raise HookError(f"the state can hold {name!r} only if `start` returns it")
        return storable("the state", found)

    def taken(self, tensors: dict[Any, Tensor]) -> dict[Any, Any]:
        """Returns new objects with their stored values, which it takes out of `tensors`."""
        objects = copy.deepcopy(self.objects)  # together, so an optimizer still has its module's
        for name, value in objects.items():
            if isinstance(value, nn.Module):
                value.load_state_dict({k: tensors.pop(f"{name}.{k}") for k in value.state_dict()})
            else:
                saved = io.BytesIO(tensors.pop(name).numpy().tobytes())
                value.load_state_dict(torch.load(saved, weights_only=True))
        return objects


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
