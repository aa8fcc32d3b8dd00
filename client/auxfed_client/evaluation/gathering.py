"""Joins a split's outputs, so that a loss that compares examples sees all of them at once."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from auxfed_client.data.batches import Batch
from auxfed_client.data.limits import check_size
from auxfed_client.trees import Tree, leaves, with_leaves

Piece = tuple[Any, Batch]
"""The model's output for a batch, and the batch."""

_USUAL_BYTES = 2**30


def gathered(
    pieces: Iterator[Piece], padding: int | None, adds_up: Callable[[Piece, list[Piece]], bool]
) -> Iterator[Piece]:
    """Joins the pieces into one, or into as few as their shapes allow.

    Sequences of unequal length are joined only if the targets' `padding` is known. Outputs beyond
    1 GiB are taken in parts if the loss `adds_up`, which is checked on each part and its pieces.
    """
    kept: list[Piece] = []
    size, form, compares = 0, None, False
    for output, batch in pieces:
        own_size = sum(leaf.nbytes for leaf in leaves(output) if isinstance(leaf, Tensor))
        own_form = _row_form(output, batch, any_length=padding is not None)
        ends = bool(kept) and (form is None or own_form != form)
        if len(kept) > 1 and not (ends or compares) and size + own_size > _USUAL_BYTES:
            ends = adds_up(_joined(kept, padding or 0), kept)
            compares = not ends
        if ends:
            yield _joined(kept, padding or 0)
            kept, size = [], 0
        kept.append((output, Batch(None, batch.targets, batch.weights)))
        size, form = size + own_size, own_form
        if compares:
            check_size(
                size,
                "loss: it compares examples, so it needs all of a split's outputs at once, which",
                "Lower evaluation.train_examples or hold out fewer examples. Or return the loss "
                "from the model, with loss: model, which is scored in batches",
            )
    yield _joined(kept, padding or 0)


def _row_form(output: Any, batch: Batch, any_length: bool) -> list[Any] | None:
    """Returns the shape of a row of each tensor, if they all have the same rows."""
    parts = [leaf for leaf in leaves((output, batch.targets)) if leaf is not None]
    lengths = {leaf.shape[:1] if isinstance(leaf, Tensor) else () for leaf in parts}
    if len(lengths) > 1 or () in lengths:
        return None
    if any_length:
        return [leaf.ndim for leaf in parts]
    pairs = any(leaf.shape == (len(batch), len(batch)) for leaf in parts)  # as in CLIP's logits
    return None if pairs else [leaf.shape[1:] for leaf in parts]


def _joined(pieces: list[Piece], ignored: int) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    outputs, batches = zip(*pieces, strict=True)
    targets = _concatenated([batch.targets for batch in batches], ignored)
    weights = torch.cat([batch.weights for batch in batches])
    return _concatenated([*outputs], 0), Batch(None, targets, weights)


def _concatenated(trees: list[Tree], integer_padding: int) -> Tree:
    """Concatenates the trees, leaf by leaf. Sequences are padded to the longest."""

    def join(parts: tuple[Tensor, ...]) -> Tensor:
        shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
        integer = not (parts[0].is_floating_point() or parts[0].dtype == torch.bool)
        whole = parts[0].new_full((sum(map(len, parts)), *shape), integer_padding * integer)
        for rows, part in zip(whole.split([*map(len, parts)]), parts, strict=True):
            rows[tuple(map(slice, part.shape))] = part
        return whole

    each = zip(*map(leaves, trees), strict=True)
    return with_leaves(trees[0], (None if parts[0] is None else join(parts) for parts in each))
