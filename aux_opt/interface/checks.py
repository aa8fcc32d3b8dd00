"""Checks of what a hook returns. Broadcasting would hide a wrong shape."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor


class HookError(ValueError):
    """Refuses the run from inside a hook. It becomes an `InputError` that names the hook."""


def shaped(what: str, returned: object, *shapes: Sequence[int]) -> Tensor:
    """Returns the value, if it is a tensor with one of these shapes."""
    if not isinstance(returned, Tensor) or [*returned.shape] not in map(list, shapes):
        found = list(returned.shape) if isinstance(returned, Tensor) else type(returned).__name__
        wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise HookError(f"{what} a tensor of shape {wanted}, not {found}")
    return returned


def check_type(what: str, value: Tensor, declared: Tensor) -> None:
    """Refuses a value that would be cut to whole numbers."""
    if not torch.can_cast(value.dtype, declared.dtype):
        raise HookError(f"{what} is declared as {declared.dtype}, and can't hold {value.dtype}")


def steps_within(whose: str, steps: object, allowed: range) -> range:
    """Returns the value, if it is a run of one or more of the allowed steps."""
    if not (isinstance(steps, range) and steps and steps.step == 1) or not (
        allowed.start <= steps.start and steps.stop <= allowed.stop
    ):
        raise HookError(f"{whose} steps must be a range within {allowed}, not {steps!r}")
    return steps


def named(what: str, returned: object) -> dict[Any, Any]:
    """Returns the value, if it is a dictionary."""
    if not isinstance(returned, Mapping):
        raise HookError(f"{what} must be a dictionary, not a {type(returned).__name__}")
    return dict(returned)


def tensors(what: str, returned: object) -> dict[Any, Tensor]:
    """Returns the value, if it is a dictionary of tensors."""
    values = named(what, returned)
    for name, value in values.items():
        if not isinstance(value, Tensor):
            raise HookError(
                f"{what} may hold only tensors, and {name!r} is a {type(value).__name__}"
            )
    return values


def storable(what: str, returned: object) -> dict[Any, Tensor]:
    """Returns a dictionary of tensors in the form that a checkpoint gives back."""
    values, texts = tensors(what, returned), set[str]()
    for name, value in values.items():
        if not _is_plain(name) or f"{name}" in texts:
            raise HookError(
                f"{what} can't have the key {name!r}. Its keys must be strings, numbers or tuples "
                "of those, and no two may print alike"
            )
        if value.layout != torch.strided or value.dtype == torch.complex128:
            raise HookError(
                f"{what} can't store {name!r}. Make it dense, or real with torch.view_as_real"
            )
        texts.add(f"{name}")
    return {name: value.detach().contiguous() for name, value in values.items()}


def _is_plain(key: object) -> bool:
    return (
        all(map(_is_plain, key)) if isinstance(key, tuple) else isinstance(key, str | Real | None)
    )
