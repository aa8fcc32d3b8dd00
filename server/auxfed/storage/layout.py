"""Where a model's tensors lie in a checkpoint's flat vectors, so that they are read without it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aux_opt import Vectors
from auxfed_client.model.network import Network
from auxfed_client.workers.states import OWN_MODEL, PERSONAL


@dataclass(frozen=True)
class Part:
    """One tensor of a flat vector. It takes as many of the vector's numbers as hold its bytes."""

    names: list[str]
    """A tied tensor has several."""
    shape: list[int]
    dtype: str


@dataclass(frozen=True)
class StoredLayout:
    """The parts of the shared weights, and of the models in each client's state."""

    shared: list[Part]
    personal: list[Part]
    own: list[Part]
    """The whole second model of a client, if the algorithm keeps one."""
    unsaved: list[str]
    """The buffers that the model's `state_dict` leaves out."""
    widens: bool
    """Whether frozen 16-bit weights take the run's type."""

    @classmethod
    def of(
        cls, network: Network, personal_buffers: Iterable[str], own_model: bool, widens: bool
    ) -> "StoredLayout":
        module, names = network.module, defaultdict(list)
        for name, parameter in module.named_parameters(remove_duplicate=False):
            names[id(parameter)].append(name)
        weights = [_part(names[id(parameter)], parameter) for parameter in network.parameters]
        buffers = {name: _part([name], buffer) for name, buffer in network.live_buffers()}
        count = network.shared_parameters
        return cls(
            shared=weights[:count],
            personal=[*weights[count:], *(buffers[name] for name in personal_buffers)],
            own=[*weights, *buffers.values()] if own_model else [],
            unsaved=sorted(buffers.keys() - module.state_dict().keys()),
            widens=widens,
        )

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "StoredLayout":
        parts = {
            key: [Part(**each) for each in values[key]] for key in ("shared", "personal", "own")
        }
        return cls(**parts, unsaved=values["unsaved"], widens=values["widens"])

    def sizes(self, word: int) -> dict[str, int]:
        """Returns the bytes of each model in a client's state, whose numbers have `word` bytes."""
        models = {PERSONAL: self.personal, OWN_MODEL: self.own}
        return {
            name: sum(word * math.ceil(_empty(part).nbytes / word) for part in parts)
            for name, parts in models.items()
            if parts
        }

    def client(self, models: Vectors) -> Vectors:
        """Returns the tensors in which a client's model differs from the shared one."""
        name = OWN_MODEL if OWN_MODEL in models else PERSONAL
        return unpack(self.own if name == OWN_MODEL else self.personal, models[name])


def _empty(part: Part) -> Tensor:
    return torch.empty(part.shape, dtype=getattr(torch, part.dtype))


def unpack(parts: Iterable[Part], vector: Tensor) -> Vectors:
    """Returns the tensors at the start of a vector, by name."""
    tensors: Vectors = {}
    start = 0
    for part in parts:
        tensor = _empty(part)
        end = start + math.ceil(tensor.nbytes / vector.itemsize)
        if tensor.nbytes:
            tensor.view(-1).view(torch.uint8).copy_(
                vector[start:end].view(torch.uint8)[: tensor.nbytes]
            )
        tensors |= {name: tensor.clone() for name in part.names}
        start = end
    return tensors


def _part(names: list[str], tensor: Tensor) -> Part:
    return Part(names, [*tensor.shape], str(tensor.dtype).removeprefix("torch."))
