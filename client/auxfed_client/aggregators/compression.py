"""Compression of messages in either direction, with or without error feedback."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from aux_opt import Compressor, Rows
from aux_opt.rows import DenseRows
from auxfed_client.aggregators.base import Senders, Sent, Stage
from auxfed_client.hooks.memory import Attributes, checked_call
from auxfed_client.hooks.running import checked_vector, errors_of
from auxfed_client.randomness import Purpose, derive, seed_globals, torch_generator


@dataclass(frozen=True)
class Compression:
    """A compressor, and whether what it leaves out is added to the next message."""

    compressor: Compressor
    error_feedback: bool
    attributes: Attributes = field(default_factory=Attributes)
    feedback_decay: float = 1.0
    """The share of what was left out that is added."""

    def __call__(self, v: Tensor, residual: Tensor | None, seed: int, *keys: int | str) -> Tensor:
        """Returns what the receiver decodes. Under error feedback, it updates `residual`."""
        seed = derive(seed, Purpose.COMPRESSION, *keys)
        whole = v if residual is None else v.add(residual, alpha=self.feedback_decay)
        compressor = self.compressor
        seed_globals(derive(seed), v.device)
        with errors_of(compressor, f"the compressor's compress, in round {keys[0]}"):
            arguments = whole.clone(), torch_generator(seed)
            sent = checked_call(compressor, self.attributes, compressor.compress, *arguments)
            sent = checked_vector(sent, v)
            if residual is None:
                return sent
            sent = sent / (1 + compressor.variance(len(v)))
        torch.sub(whole, sent, out=residual).nan_to_num_(0, 0, 0)
        return sent

    def bytes(self, size: int, dtype: torch.dtype) -> int:
        """Returns the bytes in which `size` numbers travel."""
        with errors_of(self.compressor, "the compressor's encoded_bits"):
            return math.ceil(self.compressor.encoded_bits(size, 8 * dtype.itemsize) / 8)


@dataclass(frozen=True)
class Compressed(Stage):
    """Compresses each row."""

    compression: Compression

    linear = False

    def encode(self, rows: Rows, senders: Senders) -> Sent:
        sent, feedback = [], self.compression.error_feedback
        for place, v in enumerate(rows.dense()):
            client, number = senders.visits[place]
            residual = senders.residual(place, v.new_zeros(()).expand_as(v)) if feedback else None
            sent.append(
                self.compression(v, residual, senders.seed, number, senders.channel, client)
            )
        return self.inner.encode(DenseRows(torch.stack(sent)), senders)

    def bytes(self, size: int, dtype: torch.dtype) -> tuple[int, int]:
        sent = self.compression.bytes(size, dtype)
        return sent, size * dtype.itemsize - sent
