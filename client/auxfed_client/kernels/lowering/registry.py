"""Which operations have a lowering.

A lowering takes the script, the node, and the node's arguments with arrays in place of tensors. It
returns the outputs as arrays. An operation without one is left to PyTorch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from auxfed_client.capture.graph import Node
from auxfed_client.capture.rules import ops

Lowering = TypeVar("Lowering", bound=Callable[..., Any])


class Entry(NamedTuple):
    """An operation's lowering, and when it can be used."""

    lower: Callable[..., Any]
    applies: Callable[[Node], bool]
    view: bool
    """Whether it only picks or rearranges elements, and so can stay with whoever made them."""
    labels: int | None
    """The place of an argument that holds integers."""
    private: int | None
    """The place of an output that only the operation's own backward pass can read."""


ENTRIES: dict[Any, Entry] = {}


def lowers(
    names: str | list[Any],
    when: Callable[[Node], bool] = lambda node: True,
    view: bool = False,
    labels: int | None = None,
    private: int | None = None,
) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        for op in ops(names) if isinstance(names, str) else names:
            ENTRIES[op] = Entry(function, when, view, labels, private)
        return function

    return register
