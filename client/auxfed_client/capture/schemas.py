"""What the recorder needs to know about each of PyTorch's operations."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tag

from auxfed_client.capture.graph import aten

_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
"""In training they update arguments 3 and 4, though their schemas don't say so."""
_UNDECLARED_WRITES = ("batch_norm_update_stats", "batch_norm_gather_stats")
_SHAPE_FROM_VALUES = ("_pack_padded_sequence", "_ctc_loss", "unique_dim_consecutive")
_UNTAGGED_NAMES = """_to_copy elu elu_backward gelu gelu_backward hardsigmoid hardsigmoid_backward
    hardswish hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward mish
    mish_backward softplus softplus_backward silu_backward native_dropout_backward floor_divide"""
_UNTAGGED = {getattr(aten, name).default for name in _UNTAGGED_NAMES.split()}
"""Elementwise operations that some releases of torch don't tag as such."""


def is_pointwise(op: Any) -> bool:
    return op in _UNTAGGED or Tag.pointwise in getattr(op, "tags", ())


@dataclass(frozen=True)
class Schema:
    """What one of PyTorch's operations takes, overwrites and reveals."""

    op: Any
    name: str
    positional: dict[str, Any]
    """Each positional argument's default."""
    written: tuple[int, ...]
    unsupported: bool

    def filled(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Adds the positional arguments that were left at their defaults."""
        return args + tuple(self.positional.values())[len(args) :]

    def writes(self, args: tuple[Any, ...]) -> tuple[int, ...]:
        """Returns the places of the arguments that this call overwrites."""
        if self.name in _BATCH_NORMS and args[5]:
            return tuple(place for place in (3, 4) if args[place] is not None)
        return self.written

    def draws(self, args: tuple[Any, ...]) -> bool:
        """Returns whether this call may draw random numbers."""
        if Tag.nondeterministic_seeded not in self.op.tags:
            return False
        named = dict(zip(self.positional, args, strict=True))
        return bool(named.get("dropout_p", named.get("dropout", 1)))

    def reads_values(self, args: tuple[Any, ...]) -> bool:
        """Returns whether Python would learn of the inputs' values, if only from a shape."""
        if self.op is aten.index.Tensor:
            return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
        tags = Tag.data_dependent_output, Tag.dynamic_output_shape
        return self.name in _SHAPE_FROM_VALUES or any(tag in self.op.tags for tag in tags)

    @property
    def out_of_place(self) -> Any:
        """The twin of an elementwise operation such as `add_`, if there is one."""
        if not self.name.endswith("_"):
            return None
        twin = getattr(getattr(aten, self.name[:-1], None), self.op._overloadname, None)
        if twin is None or _signature(twin) != _signature(self.op):
            return None
        return twin if is_pointwise(twin) else None


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments]


@cache
def schema(op: Any) -> Schema:
    name, arguments = op.overloadpacket.__name__, op._schema.arguments
    written = [(i, a) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]
    awkward = any(a.kwarg_only or "List" in str(a.type) for _, a in written)
    return Schema(
        op,
        name,
        {a.name: a.default_value for a in arguments if not a.kwarg_only},
        tuple(place for place, _ in written),
        op.namespace != "aten" or awkward or name.startswith(_UNDECLARED_WRITES),
    )
