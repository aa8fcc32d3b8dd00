"""Dropout's masks for a whole pass at once, with the bits that PyTorch would draw.

On a CPU, PyTorch seeds a Mersenne Twister (Matsumoto and Nishimura's MT19937), and spends two of
its words on each element, in the order of memory. This does the same for eight elements at a time.
"""

import ctypes
import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor

from auxfed_client import baton
from auxfed_client.capture.graph import Node, aten
from auxfed_client.kernels.codegen import NAME
from auxfed_client.kernels.library import library
from auxfed_client.kernels.routine import aligned_rows

_BITS = 53
_MANY = 200_000
"""Drawing more than these repays passing the baton to another thread."""


def are_masks(draws: Sequence[Node]) -> bool:
    """Returns whether all of a pass's random operations can be made here. They share one stream."""
    plain = all(node.op is aten.bernoulli_.float for node in draws)
    return bool(draws) and plain and _agrees_with_pytorch()


class Masks:
    """A function that draws a pass's dropout masks.

    Each mask has a size, and the chance that an element is 1.
    """

    def __init__(self, masks: Sequence[tuple[int, float]], dtype: torch.dtype) -> None:
        self._size, self._dtype = sum(size for size, _ in masks), dtype
        limits = [torch.full([size], math.ceil(chance * 2**_BITS)) for size, chance in masks]
        self._limits = torch.cat([*limits, torch.zeros(8, dtype=torch.int64)])
        address = library().load(_assembly("double" if dtype == torch.float64 else "float"))
        self._draw = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(address)

    def __call__(self, seeds: Sequence[int]) -> Tensor:
        """Returns a row for each seed, with the masks end to end."""
        rows = aligned_rows(len(seeds), self._size + 8, self._dtype)  # whole vectors are written
        addresses, limits = [row.data_ptr() for row in rows], self._limits.data_ptr()
        with baton.passed_on() if rows.numel() > _MANY else nullcontext():
            for address, seed in zip(addresses, seeds, strict=True):
                self._draw(address, limits, self._size, seed % 2**32)
        return rows[:, : self._size]


@cache
def _agrees_with_pytorch() -> bool:
    """Returns whether PyTorch draws the same masks.

    Some builds of PyTorch draw masks with another generator, and then keep drawing them.
    """
    masks, generator = [(3, 0.5), (1000, 0.9)], torch.Generator().manual_seed(seed := 2**40 + 1)
    theirs = [torch.empty(size).bernoulli_(chance, generator=generator) for size, chance in masks]
    return Masks(masks, torch.float32)([seed])[0].tolist() == torch.cat(theirs).tolist()


def _assembly(number: str) -> str:
    """Returns LLVM's text for the generator.

    Each new word is stored twice, 624 places apart, so that no load has to wrap around.
    """
    words, pairs = "<16 x i32>", "<8 x i64>"
    swapped = ", ".join(f"i32 {place ^ 1}" for place in range(16))

    def each(value: int) -> str:
        return f"splat (i32 {ctypes.c_int32(value).value})"

    return f"""
define void @{NAME}(ptr %out, ptr %limits, i64 %size, i64 %seed) {{
entry:
  %state = alloca [1248 x i32], align 64
  %first = trunc i64 %seed to i32
  br label %seeding
seeding:
  %i = phi i32 [0, %entry], [%i.next, %seeding]
  %word = phi i32 [%first, %entry], [%word.next, %seeding]
  %word.at = getelementptr i32, ptr %state, i32 %i
  store i32 %word, ptr %word.at
  %i.next = add i32 %i, 1
  %top = lshr i32 %word, 30
  %mixed = xor i32 %word, %top
  %spread = mul i32 %mixed, 1812433253
  %word.next = add i32 %spread, %i.next
  %seeded = icmp eq i32 %i.next, 624
  br i1 %seeded, label %draw, label %seeding
draw:
  %n = phi i64 [0, %seeding], [%n.next, %draw]
  %k = phi i64 [0, %seeding], [%k.next, %draw]
  %own.at = getelementptr i32, ptr %state, i64 %k
  %next.at = getelementptr i32, ptr %own.at, i64 1
  %far.at = getelementptr i32, ptr %own.at, i64 397
  %copy.at = getelementptr i32, ptr %own.at, i64 624
  %own = load {words}, ptr %own.at, align 4
  %next = load {words}, ptr %next.at, align 4
  %far = load {words}, ptr %far.at, align 4
  %upper = and {words} %own, {each(0x80000000)}
  %lower = and {words} %next, {each(0x7FFFFFFF)}
  %joined = or {words} %upper, %lower
  %half = lshr {words} %joined, {each(1)}
  %odd = trunc {words} %next to <16 x i1>
  %twist = select <16 x i1> %odd, {words} {each(0x9908B0DF)}, {words} zeroinitializer
  %twisted = xor {words} %half, %twist
  %y0 = xor {words} %far, %twisted
  store {words} %y0, ptr %own.at, align 4
  store {words} %y0, ptr %copy.at, align 4
  %s1 = lshr {words} %y0, {each(11)}
  %y1 = xor {words} %y0, %s1
  %s2 = shl {words} %y1, {each(7)}
  %m2 = and {words} %s2, {each(0x9D2C5680)}
  %y2 = xor {words} %y1, %m2
  %s3 = shl {words} %y2, {each(15)}
  %m3 = and {words} %s3, {each(0xEFC60000)}
  %y3 = xor {words} %y2, %m3
  %s4 = lshr {words} %y3, {each(18)}
  %y4 = xor {words} %y3, %s4
  %low.first = shufflevector {words} %y4, {words} poison, {words} <{swapped}>
  %wide = bitcast {words} %low.first to {pairs}
  %uniform = and {pairs} %wide, splat (i64 {2**_BITS - 1})
  %limit.at = getelementptr i64, ptr %limits, i64 %n
  %limit = load {pairs}, ptr %limit.at, align 8
  %kept = icmp slt {pairs} %uniform, %limit
  %mask = uitofp <8 x i1> %kept to <8 x {number}>
  %mask.at = getelementptr {number}, ptr %out, i64 %n
  store <8 x {number}> %mask, ptr %mask.at, align 4
  %k.on = add i64 %k, 16
  %wraps = icmp eq i64 %k.on, 624
  %k.next = select i1 %wraps, i64 0, i64 %k.on
  %n.next = add i64 %n, 8
  %more = icmp ult i64 %n.next, %size
  br i1 %more, label %draw, label %done
done:
  ret void
}}
"""
