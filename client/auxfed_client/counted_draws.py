"""Random numbers for many clients in a fixed number of operations.

torch's generators give one stream at a time. Here the nth number of a stream is a hash of n and the
stream's keys, by the mixing function of SplitMix64 (Steele, Lea and Flood, 2014). Arithmetic on
int64 wraps around, on every device.
"""

import math

import torch
from torch import Tensor

_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)


def _mixed_(words: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        words ^= (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # >> copies the sign
        if factor != 1:
            words *= factor
    return words


def words(keys: Tensor, start: int, count: int) -> Tensor:
    """Returns [C, count] random int64, from place `start` of the streams with these [C, n] keys.

    With one key, two streams are parts of one sequence, and may overlap. With two they aren't.
    """
    first, *others = keys.split(1, 1)
    places = torch.arange(start + 1, start + count + 1, device=keys.device)
    found = _mixed_(first.add(places, alpha=_STEP))
    for key in others:
        found = _mixed_(found.bitwise_xor_(key))
    return found


def bernoulli(keys: Tensor, start: int, count: int, chance: float) -> Tensor:
    """Returns [C, count] truth values. Each word gives two, so `chance` is rounded to 2⁻³²."""
    if chance >= 1:
        return keys.new_ones(len(keys), count, dtype=torch.bool)
    halves = words(keys, start, (count + 1) // 2).view(torch.int32)
    return halves[:, :count] < math.floor(chance * 2**32) - 2**31


def normal(keys: Tensor, start: int, count: int) -> Tensor:
    """Returns [C, count] standard normals in float64, each the quantile of 53 random bits."""
    centred = words(keys, start, count).bitwise_right_shift_(11).double().add_(0.5)
    return centred.mul_(2.0**-52).erfinv_().mul_(math.sqrt(2))
