"""Which of a client's examples make up each of its batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from auxfed_client.data.partition import Indices, Partition
from auxfed_client.data.stream import stream_places
from auxfed_client.randomness import derive, generator
from auxfed_common.settings.scenario import dealt


class Cursor(NamedTuple):
    """Where a client is in its stream, and the seed of that stream's shuffles."""

    key: int
    position: int


@dataclass(frozen=True)
class Sampler:
    """A batching rule: `steps` full batches, or `epochs` passes that each end on a short one."""

    batch_size: int | Literal["full"]
    steps: int | None = 1
    epochs: int | None = None
    replacement: bool = False
    poisson: bool = False
    """Whether each example joins each batch by chance. The sizes are then the expected ones."""
    stream: bool = False
    """Whether a client's first draw in each round goes on from where its last one stopped."""
    micro: int | None = None
    """If given, a batch goes through the model in micro-batches of this size."""
    dealt: tuple[int, ...] = ()
    """If the clients' steps or epochs differ, those that they are dealt in turn. `steps` or
    `epochs` is then the most of these, and `of` gives each client's own rule."""

    @property
    def common_steps(self) -> int | None:
        """K, if every client takes as many steps."""
        return None if self.dealt else self.steps

    def of(self, client: int) -> "Sampler":
        """Returns one client's rule."""
        if not self.dealt:
            return self
        count = dealt(self.dealt, client)
        return replace(self, steps=self.steps and count, epochs=self.epochs and count, dealt=())

    def taking(self, steps: int) -> "Sampler":
        """Returns the rule under which every client takes these many steps."""
        return replace(self, steps=steps, epochs=None, dealt=())

    def repeated(self, passes: int) -> "Sampler":
        """Returns the rule that takes each client's steps or epochs so many times over."""
        steps, epochs = (n and n * passes for n in (self.steps, self.epochs))
        return replace(self, steps=steps, epochs=epochs, dealt=(*(n * passes for n in self.dealt),))

    def width(self, examples: int) -> int:
        """Returns the usual batch size of a client that has this many examples."""
        return examples if self.batch_size == "full" else min(self.batch_size, examples)

    def pass_width(self, examples: int) -> int:
        """Returns how many of its examples usually go through the model together."""
        return min(self.width(examples), self.micro or examples)

    def pass_sizes(self, examples: int) -> list[int]:
        """Returns the size of each micro-batch of each batch."""
        return [part for size in self.sizes(examples) for part in _cut(size, self.micro or size)]

    def sizes(self, examples: int) -> list[int]:
        """Returns the size of each batch. Their number never falls as `examples` grows."""
        width = self.width(examples)
        if not self.epochs:
            return [width] * (self.steps or 0)
        epoch = _cut(examples, width)
        return ([width] * len(epoch) if self.poisson else epoch) * self.epochs

    def totals(self, examples: Indices, clients: Indices | None = None) -> tuple[Indices, Indices]:
        """Counts the examples in all of each client's batches, and roughly the batches.

        `examples` is how many each holds. Without `clients`, each is taken to do the most work.
        """
        width = examples if self.batch_size == "full" else examples.clip(max=self.batch_size)
        counts = np.full_like(examples, self.epochs or self.steps or 0)
        if self.dealt and clients is not None:
            counts = np.take(self.dealt, clients % len(self.dealt))
        if self.epochs:
            return examples * counts, -(-examples // width.clip(min=1)) * counts
        return width * counts, counts

    def exact_totals(self, partition: Partition, clients: Indices, skipped: int = 0) -> Indices:
        """Returns [C, 2]: each client's batches after those `skipped`, and the examples in them."""
        each = zip(clients.tolist(), partition.sizes[clients].tolist(), strict=True)
        return np.reshape([_totals(self.of(c), held, skipped) for c, held in each], (-1, 2))

    def draw(
        self, examples: int, seed: int, cursor: Cursor | None = None
    ) -> tuple[Indices, list[int]]:
        """Draws places in the client's holding for all its batches, end to end, with the sizes."""
        sizes = self.sizes(examples)
        total = sum(sizes)
        if self.replacement and self.batch_size != "full" and self.batch_size <= examples:
            return generator(seed).integers(examples, size=total), sizes
        if self.width(examples) == examples:
            return np.tile(np.arange(examples), len(sizes)), sizes
        if cursor:
            return stream_places(examples, cursor.key, cursor.position, total), sizes
        rng = generator(seed)
        if 8 * total < examples:  # a small part of a large client: don't shuffle it all
            return rng.choice(examples, total, replace=False), sizes
        passes = [rng.permutation(examples) for _ in range(-(-total // examples))]
        return np.concatenate(passes)[:total], sizes

    def draw_poisson(self, examples: int, seed: int) -> list[Indices]:
        """Draws the places of each batch, which may be empty."""
        rng, rate = generator(seed), self.width(examples) / examples
        return [poisson_sample(rng, examples, rate) for _ in self.sizes(examples)]


@lru_cache(maxsize=2**16)
def _totals(sampler: Sampler, held: int, skipped: int) -> tuple[int, int]:
    sizes = sampler.sizes(held)[skipped:]
    return len(sizes), sum(sizes)


def _cut(examples: int, width: int) -> list[int]:
    """Returns the sizes of batches that take each example once."""
    whole, rest = divmod(examples, width)
    if rest == 1 and whole:  # a lone example joins the batch before it
        return [width] * (whole - 1) + [width + 1]
    return [width] * whole + [rest] * bool(rest)


def poisson_sample(rng: np.random.Generator, size: int, rate: float) -> Indices:
    """Returns the sorted places below `size` that join, each alone and with this chance."""
    return np.sort(rng.choice(size, rng.binomial(size, rate), replace=False))


@dataclass(frozen=True)
class BatchIndices:
    """The batches of several clients, side by side. Clients with more steps come first."""

    indices: Indices
    """[steps, clients, width]. A short batch is padded with its own first index."""
    sizes: Indices
    """[steps, clients], and 0 once a client has finished."""
    seeds: Sequence[int]
    micro: int | None = None
    """The size of the micro-batches that each step is a sum over, if it is one."""
    first: int = 0
    """Which of the round's steps is the first of these."""

    @classmethod
    def of(
        cls, batches: Sequence[tuple[Indices, list[int]]], seeds: Sequence[int]
    ) -> "BatchIndices":
        """Lays out the batches from each client's indices, end to end, and its batch sizes."""
        sizes = np.zeros((len(batches), len(batches[0][1])), np.int64)
        for client, (_, own_sizes) in enumerate(batches):
            sizes[client, : len(own_sizes)] = own_sizes
        indices = np.zeros((*sizes.shape, sizes.max()), np.int64)
        real = np.arange(sizes.max()) < sizes[..., None]
        indices[real] = np.concatenate([own_indices for own_indices, _ in batches])
        indices = np.where(real, indices, indices[..., :1])
        return cls(np.ascontiguousarray(indices.swapaxes(0, 1)), sizes.T, seeds)

    @classmethod
    def draw(
        cls, sampler: Sampler, partition: Partition, clients: Sequence[int], *keys: int
    ) -> "BatchIndices":
        """Draws the batches.

        A client's depend on `keys` and its id, and not on the other clients.
        """
        return cls.seeded(sampler, partition, clients, [derive(*keys, c) for c in clients])

    @classmethod
    def seeded(
        cls,
        sampler: Sampler,
        partition: Partition,
        clients: Sequence[int],
        seeds: Sequence[int],
        cursors: Sequence[Cursor] = (),
    ) -> "BatchIndices":
        """Draws each client's batches from its seed, or from its stream if it has a cursor."""
        batches = []
        for place, (client, seed) in enumerate(zip(clients, seeds, strict=True)):
            start, stop = partition.starts[client : client + 2].tolist()
            cursor = cursors[place] if cursors else None
            places, sizes = sampler.of(client).draw(stop - start, seed, cursor)
            batches.append((partition.at(start + places), sizes))
        # A small client's step is split too, or its seeds would depend on who shares its group.
        is_split = sampler.micro and (
            sampler.batch_size == "full" or sampler.batch_size > sampler.micro
        )
        return replace(cls.of(batches, seeds), micro=sampler.micro if is_split else None)

    def only(self, steps: range) -> "BatchIndices":
        """Returns some of the steps, with the seeds that they have among all."""
        part = slice(steps.start, steps.stop)
        return replace(self, indices=self.indices[part], sizes=self.sizes[part], first=steps.start)

    @property
    def is_split(self) -> bool:
        return self.micro is not None

    def micro_batches(self) -> Iterator[tuple[list[int], "BatchIndices"]]:
        """Yields each step's sizes, and its micro-batches as if they were steps."""
        assert self.micro
        for number, (indices, row) in enumerate(zip(self.indices, self.sizes, strict=True)):
            sizes = row[row > 0].tolist()
            cuts = [_cut(size, self.micro) for size in sizes]
            most = max(map(len, cuts))
            each = zip(indices, sizes, cuts, strict=False)
            own = [(places[:size], cut + [0] * (most - len(cut))) for places, size, cut in each]
            seeds = [derive(seed, self.first + number) for seed in self.seeds]
            yield sizes, BatchIndices.of(own, seeds)

    def padded(self) -> "BatchIndices":
        """Repeats a client's first batch wherever it has none, and a later client has one.

        That happens only in a probe, whose clients may be in the order of other examples.
        """
        later = np.logical_or.accumulate(self.sizes[:, ::-1] > 0, axis=1)[:, ::-1]
        gaps = later & (self.sizes == 0)
        indices = np.where(gaps[..., None], self.indices[:1], self.indices)
        return replace(self, indices=indices, sizes=np.where(gaps, self.sizes[:1], self.sizes))

    @property
    def counts(self) -> Indices:
        """K_i, for each client."""
        return np.asarray(np.count_nonzero(self.sizes, axis=0))
