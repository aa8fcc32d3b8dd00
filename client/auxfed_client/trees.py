"""Batches and outputs as trees: tuples, lists and dictionaries, with anything else as a leaf."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Tree = Any


def _branches(tree: Tree) -> Iterable[Tree] | None:
    if isinstance(tree, dict):
        return tree.values()
    if isinstance(tree, tuple | list) and not isinstance(tree, PackedSequence | torch.Size):
        return tree
    return None


def leaves(tree: Tree) -> list[Any]:
    """Lists the leaves, depth first."""
    branches = _branches(tree)
    return [tree] if branches is None else [leaf for b in branches for leaf in leaves(b)]


def map_leaves(change: Callable[[Any], Any], tree: Tree) -> Tree:
    """Returns a tree of the same form, with each leaf changed."""
    branches = _branches(tree)
    if branches is None:
        return change(tree)
    changed = [map_leaves(change, branch) for branch in branches]
    if isinstance(tree, dict):
        items = dict(zip(tree, changed, strict=True))
        return items if type(tree) is dict else type(tree)(**items)
    return type(tree)(*changed) if hasattr(tree, "_fields") else type(tree)(changed)


def map_tensors(change: Callable[[Tensor], Any], tree: Tree) -> Tree:
    """Returns a tree with each tensor changed. Leaves that aren't tensors stay as they are."""
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def with_leaves(tree: Tree, new: Iterable[Any]) -> Tree:
    """Returns a tree of the same form, with these leaves."""
    remaining = iter(new)
    return map_leaves(lambda _: next(remaining), tree)


def outline(tree: Tree) -> str:
    """Describes the form of a tree, and the type and shape of each tensor in it."""
    return str(map_tensors(lambda tensor: f"{tensor.dtype}{list(tensor.shape)}", tree))
