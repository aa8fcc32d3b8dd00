"""Compressors: what a receiver would decode from a vector, and how many bits that would take.

Each takes a whole vector v of P numbers, of w bits each. A sender's bits are rounded up to bytes.
For an unbiased compressor C, ω bounds E‖C(v) − v‖²/‖v‖². Buffers are never compressed.

With `error_feedback`, a sender keeps what was left out in a residual e. With d = `feedback_decay`:

    p = v + d·e
    it sends c = C(p)/(1 + ω)
    e ← p − c

The division makes an unbiased compressor a contraction, which the method needs. Each client's
residual takes a vector in the state store, and is in the checkpoints.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad


class Compressor(ABC):
    """The base of every compressor. Name a subclass as `module:Class` in `compression.update`.

    Its constructor gets `args`, and also `fraction` or `bits` if it has those parameters. A result
    that depends on what an earlier call left on `self` is refused, so use `error_feedback` for a
    residual. The encoded size can't depend on the values, since deadlines are settled before the
    clients train.
    """

    @abstractmethod
    def compress(self, v: Tensor, generator: torch.Generator) -> Tensor:
        """Returns what the receiver decodes from one vector, which it may overwrite.

        The generator is on the CPU, and is seeded for this sender, message and round.
        """

    @abstractmethod
    def encoded_bits(self, size: int, word: int) -> int:
        """Returns the bits that encode `size` numbers of `word` bits each, indices included."""

    def variance(self, size: int) -> float:
        """Returns ω, the most that E‖C(v) − v‖²/‖v‖² can be, if C is unbiased. Otherwise 0.

        Error feedback needs a contraction, and so sends C(v)/(1 + ω).
        """
        return 0.0


class _Sparse(Compressor):
    def __init__(self, fraction: float) -> None:
        if not 0 < fraction <= 1:
            raise ValueError("its fraction must be in (0, 1]")
        self.fraction = fraction

    def kept(self, size: int) -> int:
        """Returns k = ⌈fraction·P⌉. In floating point, 0.07·100 is a hair above 7."""
        return math.ceil(self.fraction * size * (1 - 1e-14))


class TopK(_Sparse):
    """Keeps the k = ⌈fraction·P⌉ largest magnitudes, in k·(w + ⌈log₂P⌉) bits.

    Ties go to the lower index.

    Args:
        fraction: The share of the entries to keep.
    """

    def compress(self, v: Tensor, generator: torch.Generator) -> Tensor:
        return v.where(_largest(v, self.kept(len(v))), 0)

    def encoded_bits(self, size: int, word: int) -> int:
        return self.kept(size) * (word + (size - 1).bit_length())


class BlockTopK(_Sparse):
    """Keeps the ⌈fraction·n⌉ largest magnitudes of each block of n, as SparseLoCo does.

    The blocks of a matrix are 64 × 64, and those of any other tensor are runs of 4,096. `shapes`
    are those of the model's parameters, which make up any vector of their total length. Each entry
    that is kept takes ⌈log₂n⌉ bits for its place, and w bits or what `quantize` takes for its
    value.

    Args:
        fraction: The share of each block to keep.
        bits: If it is given, the values that are kept go through `quantize` with this many bits.
    """

    SIDE = 64
    shapes: Sequence[tuple[int, ...]] = ()

    def __init__(self, fraction: float, bits: int = 0) -> None:
        super().__init__(fraction)
        self.quantize = Quantize(bits) if bits else None

    def compress(self, v: Tensor, generator: torch.Generator) -> Tensor:
        kept = torch.zeros_like(v, dtype=torch.bool)
        for values, marks in zip(self._blocks(v), self._blocks(kept), strict=True):
            rows = values.flatten(2)
            marks.copy_(_largest(rows, self.kept(rows.shape[2])).view(marks.shape))
        if self.quantize:
            v[kept] = self.quantize.compress(v[kept], generator)
        return v.where(kept, 0)

    def encoded_bits(self, size: int, word: int) -> int:
        count = places = 0
        for blocks in self._blocks(torch.empty(size, device="meta")):
            width = blocks[0, 0].numel()
            count += (own := blocks.numel() // width * self.kept(width))
            places += own * (width - 1).bit_length()
        return places + (self.quantize.encoded_bits(count, word) if self.quantize else count * word)

    def _blocks(self, v: Tensor) -> Iterator[Tensor]:
        """Yields views of a vector, each a grid of blocks of one shape: [n, m, rows, columns]."""
        shapes = self.shapes if sum(map(math.prod, self.shapes)) == len(v) else [(len(v),)]
        for shape, part in zip(shapes, v.split([*map(math.prod, shapes)]), strict=True):
            matrix = part.view(shape if len(shape) == 2 else (1, len(part)))
            height, width = (self.SIDE, self.SIDE) if len(shape) == 2 else (1, self.SIDE**2)
            for band in matrix.tensor_split([len(matrix) // height * height]):
                for area in band.tensor_split([band.shape[1] // width * width], 1):
                    if area.numel():
                        rows, columns = min(height, area.shape[0]), min(width, area.shape[1])
                        yield area.unfold(0, rows, rows).unfold(1, columns, columns)


class Quantize(Compressor):
    """Sends a sign and one of 2^(bits − 1) magnitudes, without chance, in blocks of 512.

    A block's magnitudes are sorted into that many equal groups, and each becomes its group's mean.

    It takes P·bits bits, and w for each group.

    Args:
        bits: The bits for each entry, from 1 to 6, of which one is the sign.
    """

    BLOCK = 512

    def __init__(self, bits: int) -> None:
        if not 1 <= bits <= 6:
            raise ValueError("it takes 1 to 6 bits, of which one is the sign")
        self.bits, self.levels = bits, 1 << bits - 1

    def compress(self, v: Tensor, generator: torch.Generator) -> Tensor:
        whole, rest = v.tensor_split([len(v) // self.BLOCK * self.BLOCK])
        blocks = whole.view(-1, self.BLOCK), rest[None]
        magnitudes = torch.cat([self._rounded(each.abs()).flatten() for each in blocks])
        return torch.where(v < 0, -magnitudes, magnitudes)

    def _rounded(self, blocks: Tensor) -> Tensor:
        ordered, places = blocks.sort(stable=True)
        for group in ordered.tensor_split(self.levels, 1):
            group.copy_(group.mean(1, keepdim=True))
        return blocks.scatter_(1, places, ordered)

    def encoded_bits(self, size: int, word: int) -> int:
        return size * self.bits + word * self.levels * math.ceil(size / self.BLOCK)


class RandK(_Sparse):
    """Keeps k = ⌈fraction·P⌉ seeded places, times P/k.

    The receiver can draw the places too, so it takes k·w bits. ω = P/k − 1.

    Args:
        fraction: The share of the entries to keep.
    """

    def compress(self, v: Tensor, generator: torch.Generator) -> Tensor:
        k = self.kept(len(v))
        places = torch.randperm(len(v), generator=generator)[:k].to(v.device)
        return torch.zeros_like(v).index_copy_(0, places, v[places] * (len(v) / k))

    def encoded_bits(self, size: int, word: int) -> int:
        return self.kept(size) * word

    def variance(self, size: int) -> float:
        return size / self.kept(size) - 1


class QSGD(Compressor):
    """Rounds at random to s = 2^(bits − 1) − 1 levels of each block's norm (Alistarh et al., 2017).

    A block has 512 entries. It takes P·bits bits, and w for each block. ω = min(512/s², √512/s).

    Args:
        bits: The bits for each entry, from 2 to 16, of which one is the sign.
    """

    BLOCK = 512

    def __init__(self, bits: int) -> None:
        if not 2 <= bits <= 16:
            raise ValueError("it takes 2 to 16 bits, of which one is the sign")
        self.bits, self.levels = bits, (1 << bits - 1) - 1

    def compress(self, v: Tensor, generator: torch.Generator) -> Tensor:
        blocks = pad(v, (0, -len(v) % self.BLOCK)).view(-1, self.BLOCK)
        step = torch.linalg.vector_norm(blocks, dim=1, keepdim=True) / self.levels
        exact = blocks / step.masked_fill(step == 0, 1)
        chance = torch.rand(blocks.shape, generator=generator, dtype=v.dtype).to(v.device)
        level = (exact.floor() + (chance < exact - exact.floor())).clamp(-self.levels, self.levels)
        return torch.mul(level, step).view(-1)[: len(v)]

    def encoded_bits(self, size: int, word: int) -> int:
        return size * self.bits + word * math.ceil(size / self.BLOCK)

    def variance(self, size: int) -> float:
        return min(self.BLOCK / self.levels**2, math.sqrt(self.BLOCK) / self.levels)


class EDEN(Compressor):
    """Rotates, rounds to a Gaussian's best levels, and rescales (Vargaftik et al., 2022).

    The rotation is a seeded Hadamard transform, and the rescaling makes the result unbiased. It
    takes `bits` times P rounded up to a power of two, and w more. ω is 0.571, 0.133 and 0.0096 at
    1, 2 and 4 bits.

    Args:
        bits: The bits for each entry, from 1 to 8.
    """

    def __init__(self, bits: int) -> None:
        if not 1 <= bits <= 8:
            raise ValueError("it takes 1 to 8 bits")
        self.bits = bits
        self.levels, self._energy = _lloyd_max(2**bits)

    def compress(self, v: Tensor, generator: torch.Generator) -> Tensor:
        size = _power_of_two(len(v))
        signs = torch.empty(size).random_(2, generator=generator).mul_(2).sub_(1).to(v)
        rotated = _hadamard(pad(v, (0, size - len(v))) * signs)
        return (_hadamard(self.quantise(rotated)) * signs)[: len(v)]

    def quantise(self, r: Tensor) -> Tensor:
        """Returns Q·‖r‖²/⟨r, Q⟩, where Q has the nearest level to each of r·√P/‖r‖."""
        levels, spread = self.levels.to(r), r.square().mean().sqrt()
        unit = r / spread.masked_fill(spread == 0, 1)
        edges, place = (levels[1:] + levels[:-1]) / 2, torch.zeros_like(r, dtype=torch.int32)
        for bit in reversed(range(self.bits)):  # a search without branches, unlike bucketize's
            place.add_(unit > edges[2**bit - 1 :].index_select(0, place), alpha=2**bit)
        q = levels.index_select(0, place)
        return q * (spread / (unit * q).mean()).masked_fill(spread == 0, 0)

    def encoded_bits(self, size: int, word: int) -> int:
        return self.bits * _power_of_two(size) + word

    def variance(self, size: int) -> float:
        return 1 / self._energy - 1


class Sign(Compressor):
    """Sends sign(v)·‖v‖₁/P in P + w bits, where sign(0) = 1 (Karimireddy et al., 2019)."""

    def compress(self, v: Tensor, generator: torch.Generator) -> Tensor:
        magnitude = v.abs().mean()
        return torch.where(v < 0, -magnitude, magnitude)

    def encoded_bits(self, size: int, word: int) -> int:
        return size + word


def _largest(v: Tensor, k: int) -> Tensor:
    """Marks the k largest magnitudes along the last axis. Ties go to the lower index."""
    magnitudes = v.abs().nan_to_num(math.inf, math.inf)
    least = magnitudes.topk(k, sorted=False).values.amin(-1, keepdim=True)
    above, level = magnitudes > least, magnitudes == least
    return above | (level & (level.cumsum(-1) <= k - above.sum(-1, keepdim=True)))


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _hadamard(v: Tensor) -> Tensor:
    """Returns H·v/√P. H is a Kronecker product of small ones, and its own inverse."""
    small, left = v.new_ones(1, 1), len(v)
    while len(small) < min(16, len(v)):
        small = torch.kron(v.new_tensor([[1, 1], [1, -1]]), small)
    while left > 1:
        width = min(len(small), left)
        v, left = v.view(width, -1).T @ small[:width, :width], left // width
    return v.view(-1) / math.sqrt(v.numel())


def _lloyd_max(count: int) -> tuple[Tensor, float]:
    """Returns the levels that best quantise a standard normal, and the mean square of the result.

    Each is the mean of the values that are nearest to it. Newton's method finds that fixed point.
    """
    ends = torch.tensor([-40.0, 40.0], dtype=torch.float64)
    levels = 3**0.5 * torch.special.ndtri((torch.arange(count, dtype=ends.dtype) + 0.5) / count)
    for _ in range(12):
        edges = torch.cat([ends[:1], (levels[1:] + levels[:-1]) / 2, ends[1:]])
        density = (-(edges**2) / 2).exp() / math.sqrt(2 * math.pi)
        mass = torch.special.ndtr(edges).diff()
        means = -density.diff() / mass
        below = density[:-1] * (means - edges[:-1]) / mass / 2
        above = density[1:] * (edges[1:] - means) / mass / 2
        slope = (below + above - 1).diag() + below[1:].diag(-1) + above[:-1].diag(1)
        levels = levels - torch.linalg.solve(slope, means - levels)
    return levels, float(mass @ levels**2)
