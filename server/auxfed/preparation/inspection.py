"""Watches one forward pass, for its cost and for what it takes its integers to be."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from auxfed.preparation.model import try_output
from auxfed_client.trees import leaves

_LOOKUPS = {functional.embedding: 0, functional.embedding_bag: 0, functional.one_hot: 0}
_LOOKUPS |= {Tensor.__getitem__: 1, torch.embedding: 1}
"""The place of each one's indices."""
_GATES: dict[Any, int] = {torch.lstm: 4, torch.gru: 3}


class Cost(TorchFunctionMode):
    """Counts, roughly, the multiplications and the numbers that a pass produces."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._weights = {id(p) for p in module.parameters() if p.ndim > 1}
        self.work = self.activations = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        output = result[0] if isinstance(result, tuple) and result else result
        if isinstance(output, Tensor) and not (args and id(args[0]) in self._weights):
            self.activations += output.numel()
            used = (v for v in leaves((args, kwargs)) if id(v) in self._weights)
            if func is not functional.embedding:
                gates = _GATES.get(func, 1)
                self.work += gates * sum(output.numel() * v.shape[1:].numel() for v in used)
        return result


class _Lookups(TorchFunctionMode):
    """Follows the inputs for as long as they stay integers."""

    def __init__(self) -> None:
        super().__init__()
        self._positions: list[Tensor] = []
        self.found = False

    def follow(self, tensor: Tensor) -> None:
        self._positions.append(tensor)

    def _follows(self, tree: Any) -> bool:
        return any(leaf is tensor for leaf in leaves(tree) for tensor in self._positions)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _LOOKUPS and self._follows(args[_LOOKUPS[func] :][:1]):
            self.found = True
        elif not self.found and self._follows((args, kwargs)):
            for output in leaves(result):
                if isinstance(output, Tensor) and output.dtype in (torch.int32, torch.int64):
                    self.follow(output)
        return result


def looks_up(module: nn.Module, inputs: Tensor) -> bool:
    """Returns whether the model uses these integers as indices, as it does token ids."""
    with _Lookups() as lookups:
        lookups.follow(indices := inputs.long())
        return try_output(module, indices) is not None and lookups.found
