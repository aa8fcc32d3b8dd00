"""Making the same model on every machine."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.utils.rnn import PackedSequence

from auxfed_client.model.adapted import prepare_adapters
from auxfed_client.model.criterion import call_model
from auxfed_client.model.frozen import NARROW
from auxfed_client.randomness import Purpose, derive, seed_globals
from auxfed_client.trees import Tree, map_leaves
from auxfed_common.errors import InputError, user_errors
from auxfed_common.settings.problem import LoraSettings

_built: "WeakValueDictionary[int, object]" = WeakValueDictionary()
"""The weights, buffers and dropout layers of each model that this process has built, by id."""


def _unshared(module: nn.Module) -> nn.Module:
    """Copies a model that has parts of an earlier one, as with `lambda: net`.

    Workers in one process would otherwise load their weights and set their modes over each other.
    """
    parts: list[object] = [*module.parameters(), *module.buffers()]
    parts += [part for part in module.modules() if isinstance(part, _DropoutNd)]
    if any(id(part) in _built for part in parts):
        return copy.deepcopy(module)
    _built.update({id(part): part for part in parts})
    return module


@dataclass(frozen=True)
class ModelRecipe:
    """What it takes to build the same model on every machine."""

    factory: Callable[[], nn.Module]
    seed: int
    dtype: torch.dtype
    widens: bool = True
    """Whether frozen 16-bit weights act as the run's type. If not, the model casts for itself."""
    private: bool = False
    """Whether the model may see no real example while it is built."""
    lora: LoraSettings = field(default_factory=LoraSettings)

    @property
    def widened(self) -> torch.dtype | None:
        return self.dtype if self.widens else None

    def build(self, example: Tree = None) -> nn.Module:
        """Builds the model.

        Lazy layers take their sizes from a made-up batch in the form of `example`.
        """
        seed_globals(derive(self.seed, Purpose.MODEL))
        with user_errors("while building the model"):
            module = self.factory()
            if not isinstance(module, nn.Module):
                raise InputError(f"model: expected an nn.Module, not a {type(module).__name__}")
            module = _unshared(module)
            prepare_adapters(module, self.lora)
            self._cast(module.cpu())
            if example is not None and is_lazy(module):
                self._size(module.eval(), example)
        return module

    @torch.no_grad()
    def _size(self, module: nn.Module, example: Tree) -> None:
        """Sizes the lazy layers, and leaves the others as they were.

        Some inputs can't be made up, such as a graph. Only without privacy does the real one serve.
        """
        tables = [m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        moving = [p for p in module.parameters() if p.requires_grad] + [*module.buffers()]
        moving += [table.weight for table in tables if table.max_norm is not None]
        before = [(t, t.clone()) for t in moving if not nn.parameter.is_lazy(t)]
        try:
            call_model(module, map_leaves(self._made_up, example))
        except Exception as error:
            if self.private:
                raise InputError(
                    "model: under privacy a lazy layer can't take its size from a real example, "
                    f"and a made-up one fails ({error}). Give each layer its size"
                ) from error
            call_model(module, example)
        for tensor, values in before:
            if tensor.layout == torch.strided and not tensor.equal(values):
                tensor.copy_(values)

    def _made_up(self, part: Any) -> Any:
        """Returns random numbers for floats, and else ones, which suit ids, masks and lengths."""
        if isinstance(part, PackedSequence):
            return part._replace(data=self._made_up(part.data))
        if not isinstance(part, Tensor):
            if part is None or not self.private:
                return part
            raise TypeError(f"an input is a {type(part).__name__}")
        if not part.is_floating_point():
            return torch.ones_like(part)
        return torch.rand(part.shape, generator=torch.Generator().manual_seed(0)).to(part)

    def _cast(self, module: nn.Module) -> None:
        """Casts everything but frozen 16-bit weights, which would then take twice the memory."""
        narrow = [p for p in module.parameters() if not p.requires_grad and p.dtype in NARROW]
        kept = [p.data for p in narrow]
        for parameter in narrow:
            parameter.data = parameter.new_empty(0)
        module.double() if self.dtype == torch.float64 else module.float()
        for parameter, data in zip(narrow, kept, strict=True):
            parameter.data = data


def is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()]))


class Copies:
    """A factory of copies of a model that the user has built. They share its frozen weights."""

    def __init__(self, module: nn.Module) -> None:
        self._module = copy.deepcopy(module).cpu()
        # Copying a parameter drops its hooks.
        self._hooks: dict[str, tuple[list[Any], list[Any]]] = {
            name: (_listed(p._backward_hooks), _listed(p._post_accumulate_grad_hooks))
            for name, p in module.named_parameters()
            if p.requires_grad
        }

    def __call__(self) -> nn.Module:
        frozen = (p for p in self._module.parameters() if not p.requires_grad)
        shared = {id(p): nn.Parameter(p.data, False) for p in frozen if type(p) is nn.Parameter}
        module = copy.deepcopy(self._module, shared)
        for name, (on_gradient, after_gradient) in self._hooks.items():
            for hook in on_gradient:
                module.get_parameter(name).register_hook(hook)
            for hook in after_gradient:
                module.get_parameter(name).register_post_accumulate_grad_hook(hook)
        return module


def _listed(hooks: dict[Any, Any] | None) -> list[Any]:
    return list((hooks or {}).values())
