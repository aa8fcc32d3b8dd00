"""A model seen as algorithms see it: one flat vector of trainable weights, and its buffers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from aux_opt import Vectors
from auxfed_client.errors import InputError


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

    def frozen(self) -> Vectors:
        return {n: p.detach() for n, p in self.module.named_parameters() if not p.requires_grad}

    @torch.no_grad()
    def load_frozen(self, frozen: Mapping[str, Tensor]) -> None:
        for name, value in frozen.items():
            self.module.get_parameter(name).copy_(value)

    def buffers(self) -> Vectors:
        """A copy of every buffer."""
        return {name: buffer.detach().clone() for name, buffer in self._live_buffers()}

    @torch.no_grad()
    def load_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        for name, buffer in self._live_buffers():
            buffer.copy_(buffers[name])

    @contextmanager
    def buffers_untouched(self) -> Iterator[None]:
        before = self.buffers()
        yield
        self.load_buffers(before)

    def _live_buffers(self) -> Iterator[tuple[str, Tensor]]:
        for name, (owner, attribute, shape) in self._buffers.items():
            buffer = getattr(owner, attribute)
            if buffer is None or buffer.shape != shape:
                raise InputError(f"model: buffer {name} changes shape, so it can't be averaged")
            if buffer.requires_grad:  # the module stored a result, with its graph attached
                setattr(owner, attribute, buffer := buffer.detach())
            yield name, buffer
