"""Frozen weights, which a node's workers read from one copy, in the type that they came in.

Frozen weights never travel in a round. A node's workers share one copy, and the coordinator keeps
one more copy for `result.model`. Frozen 16-bit weights are cast as they are used, so the passes
keep the run's `dtype`. In `result.model` they are cast for good, unless `execution.precision` is
bfloat16, in which case call that model under autocast.
"""

from typing import Any

import torch
from torch import Tensor, nn

from auxfed_client.trees import map_tensors

NARROW = (torch.bfloat16, torch.float16)

aten = torch.ops.aten


class Widened(Tensor):
    """A 16-bit tensor that acts as one of the run's type. Each use casts a passing copy."""

    narrow_tensor: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, tensor: Tensor, dtype: torch.dtype) -> "Widened":
        widened: Widened = Tensor._make_wrapper_subclass(
            cls, tensor.shape, tensor.stride(), tensor.storage_offset(), None, dtype, tensor.layout,
            tensor.device,
        )  # fmt: skip
        widened.narrow_tensor = tensor
        return widened

    def __init__(self, tensor: Tensor, dtype: torch.dtype) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Widened({self.narrow_tensor!r})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, Widened):
            if op.is_view:  # autograd then saves the narrow tensor, and not a copy
                views = op(first.narrow_tensor, *args[1:], **kwargs)
                return map_tensors(lambda view: Widened(view, first.dtype), views)
            if op is aten.embedding.default:
                return op(first.narrow_tensor, *args[1:]).to(first.dtype)
            if op is aten._to_copy.default:
                return first.narrow_tensor.to(
                    kwargs.get("device"), kwargs.get("dtype", first.dtype)
                )
        args, kwargs = map_tensors(widen, (args, kwargs))
        return op(*args, **kwargs)


def widen(tensor: Tensor) -> Tensor:
    return tensor.narrow_tensor.to(tensor.dtype) if isinstance(tensor, Widened) else tensor


def as_stored(tensor: Tensor) -> Tensor:
    return tensor.narrow_tensor if isinstance(tensor, Widened) else tensor


def aligned(tensor: Tensor) -> Tensor:
    """Returns it as it will lie on every worker. A product's rounding can depend on its address."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        return tensor
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 64 else tensor


def replace_frozen(module: nn.Module, new: dict[str, Tensor]) -> None:
    """Makes the named parameters, and those tied to them, read these tensors without copying."""
    swaps: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}
    for name, tensor in new.items():
        old = module.get_parameter(name)
        if isinstance(tensor, Widened) or isinstance(old, Widened):
            swaps[id(old)] = old, nn.Parameter(tensor, requires_grad=False)
        else:
            old.data = tensor
    for owner in module.modules() if swaps else ():
        for name, old in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            if id(old) in swaps:
                setattr(owner, name, swaps[id(old)][1])
