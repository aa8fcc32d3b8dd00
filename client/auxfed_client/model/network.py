"""A model seen as algorithms see it: one flat vector of trainable weights, and its buffers."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aux_opt import Layout, Vectors
from aux_opt.layout import Role
from auxfed_client.model.frozen import NARROW, Widened, aligned, as_stored, replace_frozen
from auxfed_common.errors import InputError


class _Home(NamedTuple):
    """Where the model keeps a parameter or a buffer, and what it first had there."""

    owner: nn.Module
    attribute: str
    tensor: Tensor
    memory: Tensor


class Network:
    """A model's trainable weights as one flat vector, with its buffers and frozen weights.

    A tied parameter is in the flat vector once, and a frozen one not at all.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._owners = dict(module.named_modules(remove_duplicate=False))
        self.head = ""
        """As in a `Layout`, once a pass has shown it."""
        self.lay_out(())
        # Modules may replace a tensor rather than write to it, so it is always looked up anew.
        self._buffer_homes = self._homes(module.named_buffers(remove_duplicate=False))
        self.note_parameters()
        self._originals: Vectors = {}
        """Of the frozen weights that the model writes to, and so has its own copies of."""
        self._shared: dict[str, tuple[Tensor, int]] = {}

    def lay_out(self, personal: Collection[str]) -> None:
        """Puts the parameters of these names last in the flat vector."""
        named = dict(self.module.named_parameters())

        def role(name: str) -> Role:
            trained: Role = "personal" if name in personal else "shared"
            return trained if named[name].requires_grad else "frozen"

        parts = [(name, tuple(parameter.shape), role(name)) for name, parameter in named.items()]
        self.layout = Layout.of(parts, tuple(self._owners), self.head)
        self.names = self.layout.names("shared") + self.layout.names("personal")
        self.parameters = [named[name] for name in self.names]
        self.shared_parameters = len(self.layout.names("shared"))
        self._sizes = [parameter.numel() for parameter in self.parameters]
        self.size = sum(self._sizes)

    def note_parameters(self) -> None:
        """Takes the parameters, and the memory that they now have, as the model's own."""
        self._parameter_homes = self._homes(self.module.named_parameters(remove_duplicate=False))

    def _homes(self, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, _Home]:
        homes = {}
        for name, tensor in tensors:
            owner, _, attribute = name.rpartition(".")
            homes[name] = _Home(self._owners[owner], attribute, tensor, tensor.detach())
        return homes

    def views(self, flat: Tensor) -> list[Tensor]:
        """Returns each parameter's part of [..., P], in the parameter's shape."""
        lead = flat.shape[:-1]
        parts = flat.split_with_sizes(self._sizes, -1)
        return [part.view(lead + p.shape) for part, p in zip(parts, self.parameters, strict=True)]

    def weights(self) -> Tensor:
        return torch.cat([p.detach().reshape(-1) for p in self.parameters])

    @torch.no_grad()
    def load(self, weights: Tensor) -> None:
        self._restore_frozen()
        torch._foreach_copy_(list(self.parameters), self.views(weights))

    def _restore_frozen(self) -> None:
        replaced = self.restore_parameters()
        for name, original in self._originals.items():
            self._parameter_homes[name].memory.copy_(original)
        for name, new in replaced.items():
            if not _is_rounding(new, self._parameter_homes[name].tensor):
                raise InputError(f"model: it replaces the parameter {name}. Make it a buffer")

    def restore_parameters(self) -> dict[str, Tensor | None]:
        """Puts back the parameters that a pass has replaced, and returns what took their place."""
        replaced: dict[str, Tensor | None] = {}
        for name, (owner, attribute, tensor, _) in self._parameter_homes.items():
            now = owner._parameters[attribute] if attribute in owner._parameters else None  # noqa: SIM401
            if now is not tensor:
                replaced[name] = now
                vars(owner).pop(attribute, None)
                owner._parameters[attribute] = tensor  # type: ignore[assignment]
        return replaced

    @torch.no_grad()
    def save(self, weights: Tensor) -> None:
        """Copies the parameters into `weights`, since a forward pass may have rewritten them."""
        torch._foreach_copy_(self.views(weights), list(self.parameters))

    def frozen(self) -> Vectors:
        """Returns the frozen weights, in the types that they are stored in."""
        self._restore_frozen()
        named = self.module.named_parameters()
        return {
            name: self._originals.get(name, as_stored(parameter)).detach()
            for name, parameter in named
            if not parameter.requires_grad
        }

    def use_frozen(self, frozen: Mapping[str, Tensor], widened: torch.dtype | None) -> None:
        """Makes the model read these tensors, and not copies. 16-bit ones act as `widened`."""
        written = {id(p) for layer in self.module.modules() for p in _written_in_a_pass(layer)}
        new, self._originals = {}, {}
        for name, tensor in frozen.items():
            if id(self.module.get_parameter(name)) in written:
                new[name] = tensor.to(widened or tensor.dtype, copy=True)
                self._originals[name] = tensor
            elif widened and tensor.dtype in NARROW:
                new[name] = Widened(aligned(tensor), widened)
            else:
                new[name] = aligned(tensor)
        replace_frozen(self.module, new)
        self.note_parameters()
        parameters = ((name, self.module.get_parameter(name)) for name in new)
        self._shared = {n: (p, p._version) for n, p in parameters if n not in self._originals}

    def unwritten_frozen(self) -> list[Tensor]:
        """Returns the frozen weights that no pass may change."""
        return [as_stored(parameter).to_dense() for parameter, _ in self._shared.values()]

    def check_frozen(self) -> None:
        for name, (parameter, version) in self._shared.items():
            memory = self._parameter_homes[name].memory
            if parameter._version != version or _storage(parameter) != _storage(memory):
                raise InputError(f"model: it overwrites {name}, which is frozen. Make it a buffer")

    def buffers(self) -> Vectors:
        """Returns a copy of every buffer."""
        return {name: buffer.detach().clone() for name, buffer in self.live_buffers()}

    @torch.no_grad()
    def load_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        """Writes to the model's first tensors. Those that a pass has left may share memory."""
        for name, (owner, attribute, tensor, memory) in self._buffer_homes.items():
            tensor.data = memory.copy_(buffers[name])
            owner._buffers[attribute] = tensor

    def check_buffers(self) -> None:
        if self._buffer_homes:
            weights = {_storage(parameter) for parameter in self.parameters}
            for name, buffer in self.live_buffers():
                if _storage(buffer) in weights:
                    raise InputError(f"model: buffer {name} is a view of a parameter. Clone it")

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
        for name, (owner, attribute, *_) in self._buffer_homes.items():
            owner._buffers[attribute] = buffers[name]

    def live_buffers(self) -> Iterator[tuple[str, Tensor]]:
        for name, (owner, attribute, _, first) in self._buffer_homes.items():
            buffer = owner._buffers[attribute] if attribute in owner._buffers else None  # noqa: SIM401
            if buffer is None or buffer.shape != first.shape:
                raise InputError(f"model: buffer {name} changes shape, so it can't be averaged")
            if buffer.is_floating_point() and not first.is_floating_point():
                raise InputError(f"model: buffer {name} becomes a float. Register it as one")
            if buffer.requires_grad:  # the module stored a result, with its graph attached
                setattr(owner, attribute, buffer := buffer.detach())
            yield name, buffer


def _written_in_a_pass(layer: nn.Module) -> Iterable[Tensor]:
    """Returns the layer's parameters if its forward pass writes to them.

    A lookup renormalises its table. PEFT adds an adapter to attention, then subtracts it.
    """
    renorms = isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
    adapted = isinstance(layer, nn.MultiheadAttention) and not isinstance(layer.out_proj, nn.Linear)
    return layer.parameters() if renorms or adapted else ()


def _storage(tensor: Tensor) -> int | None:
    tensor = as_stored(tensor)
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None


def _is_rounding(new: Tensor | None, old: Tensor) -> bool:
    """Returns whether a frozen weight has been replaced by what is all but itself."""
    if new is None or old.requires_grad or new.shape != old.shape:
        return False
    return bool((new - old).abs().max() <= 8 * torch.finfo(old.dtype).eps * old.abs().max())
