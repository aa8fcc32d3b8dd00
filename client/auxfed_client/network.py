"""A model seen as algorithms see it: one flat vector of trainable weights, and its buffers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from aux_opt import Vectors
from auxfed_client.errors import InputError
from auxfed_client.frozen import NARROW, Widened, aligned, as_stored, replace_frozen


class Network:
    """A shared parameter is in the flat vector once, and a frozen one not at all."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parameters = [p for p in module.parameters() if p.requires_grad]
        self._sizes = [p.numel() for p in self.parameters]
        self.size = sum(self._sizes)
        # Modules may replace a buffer rather than write to it, so it is always looked up anew.
        self._buffers = {
            name: (module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], b.shape)
            for name, b in module.named_buffers(remove_duplicate=False)
        }
        self._renormed: list[tuple[Tensor, Tensor]] = []
        self._shared: dict[str, tuple[Tensor, int]] = {}

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's part of [..., P], in the parameter's shape."""
        lead = flat.shape[:-1]
        parts = flat.split_with_sizes(self._sizes, -1)
        return [part.view(lead + p.shape) for part, p in zip(parts, self.parameters, strict=True)]

    def weights(self) -> Tensor:
        return torch.cat([p.detach().reshape(-1) for p in self.parameters])

    @torch.no_grad()
    def load(self, weights: Tensor) -> None:
        torch._foreach_copy_(list(self.parameters), self.views(weights))
        for table, original in self._renormed:
            table.copy_(original)

    @torch.no_grad()
    def save(self, weights: Tensor) -> None:
        """Copies the parameters into `weights`, since a forward pass may have rewritten them."""
        torch._foreach_copy_(self.views(weights), list(self.parameters))

    def frozen(self) -> Vectors:
        """The frozen weights, in the types that they are stored in."""
        named = self.module.named_parameters()
        return {name: as_stored(p).detach() for name, p in named if not p.requires_grad}

    def use_frozen(self, frozen: Mapping[str, Tensor], widened: torch.dtype | None) -> None:
        """Has the model read these tensors, and not copies. 16-bit ones act as `widened`."""
        renormed = {
            id(layer.weight)
            for layer in self.module.modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
        }
        new, self._renormed = {}, []
        for name, tensor in frozen.items():
            if id(self.module.get_parameter(name)) in renormed:  # a lookup writes to the table
                new[name] = tensor.to(widened or tensor.dtype, copy=True)
                self._renormed.append((new[name], tensor))
            elif widened and tensor.dtype in NARROW:
                new[name] = Widened(aligned(tensor), widened)
            else:
                new[name] = aligned(tensor)
        replace_frozen(self.module, new)
        parameters = ((name, self.module.get_parameter(name)) for name in new)
        self._shared = {n: (p, p._version) for n, p in parameters if id(p) not in renormed}

    def unwritten_frozen(self) -> list[Tensor]:
        """The frozen weights that no pass may change."""
        return [as_stored(parameter).to_dense() for parameter, _ in self._shared.values()]

    def check_frozen(self) -> None:
        for name, (parameter, version) in self._shared.items():
            if parameter._version != version:
                raise InputError(f"model: it overwrites {name}, which is frozen. Make it a buffer")

    def buffers(self) -> Vectors:
        """A copy of every buffer."""
        return {name: buffer.detach().clone() for name, buffer in self.live_buffers()}

    @torch.no_grad()
    def load_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        for name, buffer in self.live_buffers():
            buffer.copy_(buffers[name])

    @contextmanager
    def buffers_replaced(self, new: Mapping[str, Tensor]) -> Iterator[None]:
        """Gives the model these very tensors as its buffers, for a while."""
        before = dict(self.live_buffers())
        try:
            self._set_buffers(new)
            yield
        finally:
            self._set_buffers(before)

    def _set_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        for name, (owner, attribute, _) in self._buffers.items():
            owner._buffers[attribute] = buffers[name]

    def live_buffers(self) -> Iterator[tuple[str, Tensor]]:
        for name, (owner, attribute, shape) in self._buffers.items():
            buffer = owner._buffers.get(attribute)
            if buffer is None or buffer.shape != shape:
                raise InputError(f"model: buffer {name} changes shape, so it can't be averaged")
            if buffer.requires_grad:  # the module stored a result, with its graph attached
                setattr(owner, attribute, buffer := buffer.detach())
            yield name, buffer
