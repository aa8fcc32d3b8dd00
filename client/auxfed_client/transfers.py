"""Moving tensors between the host and a worker's device, as seldom as can be."""

from collections.abc import Hashable

import torch
from torch import Tensor

from auxfed_client.trees import Tree, map_leaves


def sent_to(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns a small tensor on the device. A plain copy would wait for a GPU's queued work."""
    if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_device(tree: Tree, device: torch.device) -> Tree:
    """Moves tensors, and objects such as a batch of graphs that know how to move."""

    def moved(leaf: Tree) -> Tree:
        if isinstance(leaf, Tensor):
            return sent_to(leaf, device)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(moved, tree)


class Uploads:
    """A GPU's copies of the host's tensors: the global weights, and one request's messages.

    Neither ever changes on the host. Each is known by its address, and is held, so that no other
    can take that address.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._request: object = None
        self._x: Tensor | None = None

    def begin(self, request: object, x: Tensor | None) -> None:
        """Forgets other requests' messages. `x` is the global weights, if this one has them."""
        if request is self._request or self._device.type == "cpu":
            return
        self._request, kept = request, None if self._x is None else _address(self._x)
        if x is not None and _address(x) != kept:  # a copy from before it was global may be stale
            self._x, kept = x, None
        self._copies = {key: pair for key, pair in self._copies.items() if key == kept}

    def __call__(self, tensor: Tensor) -> Tensor:
        """Returns one of the request's tensors on the device. It may not be written to."""
        if tensor.device.type == self._device.type:
            return tensor
        if (key := _address(tensor)) not in self._copies:
            self._copies[key] = tensor, tensor.to(self._device)
        return self._copies[key][1]


def _address(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
