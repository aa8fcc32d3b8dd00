"""A client's endless stream of examples: one shuffle of them all after another."""

import numpy as np

from auxfed_client.data.partition import Indices
from auxfed_client.randomness import generator

_FEW = 4096
_ROUNDS = 6


def stream_places(examples: int, key: int, start: int, count: int) -> Indices:
    """Returns `count` places in a client's holding, from the `start`th of its stream.

    Each run of `examples` from the stream's beginning has every place once.
    """
    epochs = range(start // examples, (start + count - 1) // examples + 1)
    parts = []
    for epoch in epochs:
        first, stop = max(0, start - epoch * examples), start + count - epoch * examples
        parts.append(_shuffled(np.arange(first, min(stop, examples)), examples, key, epoch))
    return np.concatenate(parts)


def _shuffled(places: Indices, examples: int, *keys: int) -> Indices:
    """Returns where a seeded permutation takes some places, in memory for those alone.

    A Feistel network permutes the next even power of two, and is applied again to whatever lands
    beyond the examples (Black and Rogaway, 2002, "Ciphers with Arbitrary Finite Domains").
    """
    rng = generator(*keys)
    if examples <= _FEW:  # on so few bits, such a network is far from uniform
        return rng.permutation(examples)[places]
    half = np.uint64(((examples - 1).bit_length() + 1) // 2)
    salts, mask = rng.integers(2**64, size=_ROUNDS, dtype=np.uint64), np.uint64(2 ** int(half) - 1)
    found, pending = places.astype(np.uint64), np.arange(len(places))
    while len(pending):
        left, right = found[pending] >> half, found[pending] & mask
        for salt in salts:
            mixed = (right ^ salt) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ mixed >> (np.uint64(64) - half)
        found[pending] = left << half | right
        pending = pending[found[pending] >= examples]
    return found.astype(np.int64)
