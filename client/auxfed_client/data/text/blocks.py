"""Packed blocks of tokens as examples, and their division among splits and clients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from auxfed_client.data.examples import Data, Examples, Form, Packed, digest
from auxfed_client.data.partition import Indices, Partition
from auxfed_client.data.text import cache, tokenizers
from auxfed_common.errors import InputError
from auxfed_common.settings.problem import DataSettings

LENGTH = 128


@dataclass(frozen=True, eq=False)
class Blocks(Examples):
    """Runs of `length` tokens. Each has for its targets the tokens one place further on."""

    tokens: cache.Tokens
    length: int
    vocabulary: int
    offsets: Indices
    """Where in the file each stretch of consecutive blocks begins."""
    stretches: Partition
    """Which blocks each stretch has."""
    shifted: bool = True
    """If not, the targets are the inputs, for a loss that shifts them itself."""

    is_stored = True

    @property
    def form(self) -> Form:
        return Form(labelled=False)

    def __len__(self) -> int:
        return int(self.stretches.starts[-1])

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        places, starts = indices.numpy(), self.stretches.starts
        stretch = starts.searchsorted(places, "right") - 1
        firsts = self.offsets[stretch] + (places - starts[stretch]) * self.length
        rows = torch.from_numpy(self.tokens.rows(firsts, self.length + 1))
        inputs, targets = rows[:, :-1], rows[:, 1:] if self.shifted else rows[:, :-1]
        dense = torch.contiguous_format
        return inputs.clone(memory_format=dense), targets.clone(memory_format=dense)

    def fingerprint(self) -> str:
        return digest(self.tokens.checksum, self.length, self.offsets, self.stretches.starts)

    def target_values(self) -> Tensor:
        """Returns the largest token, which stands for all."""
        return torch.tensor([self.vocabulary - 1])


class Source(NamedTuple):
    """One client's text in one split. The client −1 stands for nobody."""

    split: str
    client: int
    text: cache.Text


class _Stretch(NamedTuple):
    client: int
    offset: int
    blocks: int


def pack(
    sources: Sequence[Source],
    names: list[str] | None,
    settings: DataSettings,
    tokenizer_name: str,
    length: int | None,
) -> Data:
    """Cuts texts into blocks. There is one training text for each of `names`, or one in all.

    A split that has no text of its own takes the end of each client's, since a block from the
    middle would be scored beside its own neighbours.
    """
    tokenizer, length = tokenizers.load(tokenizer_name), length or LENGTH
    tokens = cache.tokenized([source.text for source in sources], tokenizer)
    if tokens.counts.sum() * tokens.dtype.itemsize <= 1e9 * (settings.memory_gb or 0):
        tokens = replace(tokens, held=tokens.whole())
    splits: dict[str, list[_Stretch]] = {"train": [], "test": [], "validation": []}
    offsets = tokens.counts.cumsum() - tokens.counts
    for source, offset, count in zip(sources, offsets, tokens.counts, strict=True):
        splits[source.split].append(_Stretch(source.client, offset, max(0, count - 1) // length))
    for split, own in splits.items():
        if own and not any(stretch.blocks for stretch in own):
            raise InputError(
                f"data.args.length: no {split} text has the {length + 1:,} tokens that one block "
                "takes. Give more text, or a shorter length"
            )
    if splits["validation"] and settings.validation_fraction:
        raise InputError("data.validation_fraction: the data already has a validation set")
    fractions = {"test": settings.test_fraction, "validation": settings.validation_fraction}
    for split, fraction in fractions.items():
        if fraction and not splits[split]:
            cuts = [_cut(stretch, fraction, length) for stretch in splits["train"]]
            splits["train"], splits[split] = ([cut[side] for cut in cuts] for side in (0, 1))
            if not any(stretch.blocks for stretch in splits[split]):
                raise InputError(f"data.{split}_fraction: there is too little text to hold any out")

    def blocks(own: list[_Stretch]) -> Blocks:
        _, firsts, sizes = np.array(own, np.int64).T.copy()
        return Blocks(tokens, length, tokenizer.size, firsts, Partition.of_sizes(sizes))

    def owners(own: list[_Stretch]) -> Indices | None:
        found = np.repeat([each.client for each in own], [each.blocks for each in own])
        return found if names and len(found) and found.max() >= 0 else None

    train, validation_owners = blocks(splits["train"]), owners(splits["validation"])
    if validation_owners is not None and validation_owners.min() < 0:
        validation_owners = None
    return Data(
        train=train,
        test=blocks(splits["test"]) if splits["test"] else None,
        validation=blocks(splits["validation"]) if splits["validation"] else None,
        clients=train.stretches if names else None,
        names=names,
        test_owners=owners(splits["test"]),
        validation_owners=validation_owners,
        packed=Packed(tokenizer_name, tokenizer.size, length, tokenizer.fingerprint),
    )


def _cut(stretch: _Stretch, fraction: float, length: int) -> tuple[_Stretch, _Stretch]:
    """Parts a stretch from its end, which has at least one block if that leaves one."""
    held = max(0, min(max(1, round(fraction * stretch.blocks)), stretch.blocks - 1))
    kept = stretch.blocks - held
    end = _Stretch(stretch.client, stretch.offset + kept * length, held)
    return stretch._replace(blocks=kept), end


def unshifted(data: Data) -> Data:
    """Returns packed data whose targets are its inputs."""
    splits = {
        n: replace(s, shifted=False) for n, s in data.splits().items() if isinstance(s, Blocks)
    }
    return replace(data, **splits)  # type: ignore[arg-type]
