"""Checks of what a hook returns. Broadcasting would hide a wrong shape."""

from collections.abc import Mapping, Sequence
from typing import Any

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
