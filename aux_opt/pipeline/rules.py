"""Robust rules: estimates of the honest clients' mean from n rows, of which f may be bad.

f is `aggregation.tolerate`, and a rule needs n ≥ 2f + 1 unless it says otherwise. Clients count
equally, whatever `cohort.weighting` says. A rule applies to each message separately: the update,
the probe, SCAFFOLD's control variate, FedNova's τ, and the change of the float buffers that
training moves. Integer buffers still take the cohort's maximum.

- A row that holds NaN or an infinity is dropped, as one of the f. One client that diverges
  therefore doesn't end the run, and `local_loss` leaves it out.
- A cohort that is too small for f is refused. If absences, a Poisson draw or dropped rows leave a
  round with too few, the round changes nothing and its record says `skipped`.
- The coordinator holds every row at once. A run whose rows would take over a quarter of the memory
  is refused.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from aux_opt.interface.checks import shaped
from aux_opt.rows import DenseRows

_BLOCK = 2**20
"""Work that needs a copy of the rows takes about this many numbers at a time."""


class Rule(ABC):
    """The base of every rule. Name a subclass as `module:Class` in `aggregation.rule`.

    Its constructor gets `aggregation.args`. The global random generators are seeded before each
    call. A result that depends on what an earlier call left on `self` is refused.

    Attributes:
        remembers: Whether `combine` reads `previous`, which is then kept in the checkpoints.
        reads_f: Whether the result depends on f, which then defaults to 1 rather than 0.
    """

    remembers: bool = False
    reads_f: bool = True

    @abstractmethod
    def combine(self, rows: Tensor, f: int, previous: Tensor) -> Tensor:
        """Returns one vector from [n, P] finite rows, in the order of their clients.

        `previous` is its last result on this channel if it `remembers`, and otherwise zeros.
        """

    def least_rows(self, f: int) -> int:
        """Returns how many rows it needs, to tolerate f bad ones."""
        return 2 * f + 1


class Mean(Rule):
    """Takes the mean, which is unweighted if `aggregation.before` mixes the rows first."""

    reads_f = False

    def combine(self, rows: Tensor, f: int, previous: Tensor) -> Tensor:
        return rows.mean(0)


class Median(Rule):
    """Takes each coordinate's median, or the mean of the middle two (Yin et al., 2018)."""

    reads_f = False

    def combine(self, rows: Tensor, f: int, previous: Tensor) -> Tensor:
        return _median(rows)


class TrimmedMean(Rule):
    """Averages each coordinate without its f largest and f smallest values (Yin et al., 2018)."""

    def combine(self, rows: Tensor, f: int, previous: Tensor) -> Tensor:
        return _trimmed_mean(rows, f)


class Krum(Rule):
    """Takes the row that is closest to its n − f − 2 nearest others (Blanchard et al., 2017).

    A row's score is its summed squared distance to those others. It needs n ≥ 2f + 3.
    """

    def combine(self, rows: Tensor, f: int, previous: Tensor) -> Tensor:
        return rows[_by_krum_score(rows, f)[0]]

    def least_rows(self, f: int) -> int:
        return 2 * f + 3


class MultiKrum(Krum):
    """Takes the mean of the n − f rows with Krum's best scores. It needs n ≥ 2f + 3."""

    def combine(self, rows: Tensor, f: int, previous: Tensor) -> Tensor:
        return _means(rows, _by_krum_score(rows, f)[None, : len(rows) - f])[0]


class GeometricMedian(Rule):
    """Finds the point with the least summed distance to the rows, by Weiszfeld's iteration.

    At a point that is itself a row, it takes the step of Vardi and Zhang (2000).
    """

    reads_f = False
    MOST_STEPS = 1000

    def combine(self, rows: Tensor, f: int, previous: Tensor) -> Tensor:
        point = _median(rows)  # a start that no outlier can drag away
        for _ in range(self.MOST_STEPS):
            offsets = rows / 2 - point / 2  # halves can't overflow
            distances = DenseRows(offsets).norms()
            weights = (1 / distances).masked_fill(distances == 0, 0)
            pull, here = weights @ offsets, int((distances == 0).sum())
            strength = float(pull.norm())  # of the sum of unit vectors towards the rows
            if strength <= here + 4 * len(rows) * torch.finfo(rows.dtype).eps:
                break
            moved = point + pull * (2 * (1 - here / strength) / weights.sum())
            if (moved - point).norm() <= torch.finfo(rows.dtype).eps * point.norm():
                break
            point = moved
        return point


class CenteredClip(Rule):
    """Takes v ← v + mean clip_τ(row − v), from the last round's v (Karimireddy et al., 2021).

    Args:
        radius: τ, which is the same for every message.
    """

    remembers, reads_f = True, False

    def __init__(self, radius: float = 1.0) -> None:
        if not radius > 0:
            raise ValueError("its radius must be above 0")
        self.radius = radius

    def combine(self, rows: Tensor, f: int, previous: Tensor) -> Tensor:
        clipped, _ = DenseRows(rows - previous).clipped(self.radius)
        return previous + clipped.weighted_sum(rows.new_full((len(rows),), 1 / len(rows)))


@dataclass(frozen=True)
class Defence:
    """A rule, with its f and what is done to the rows first.

    Attributes:
        before: nnm replaces each row by the mean of its n − f nearest, itself included (Allouah et
            al., 2023). bucketing averages random groups (Karimireddy et al., 2022).
    """

    rule: Rule
    f: int
    before: Literal["nnm", "bucketing"] | None = None
    bucket_size: int = 2

    def least_rows(self, f: int) -> int:
        least = max(1, self.rule.least_rows(f))
        if self.before == "bucketing":
            return (least - 1) * self.bucket_size + 1
        return max(least, 2 * f + 1) if self.before == "nnm" else least

    def combine(self, rows: Tensor, previous: Tensor, generator: torch.Generator) -> Tensor | None:
        """Returns the estimate, or None if there are too few rows.

        A row that holds NaN or an infinity is dropped, as one of the f.
        """
        finite = finite_rows(rows)
        rows, f = finite, max(0, self.f - (len(rows) - len(finite)))
        if len(rows) < self.least_rows(f):
            return None
        if self.before == "nnm":
            rows = _means(rows, _neighbours(rows).indices[:, : len(rows) - f])
        elif self.before == "bucketing":
            buckets = torch.randperm(len(rows), generator=generator).split(self.bucket_size)
            rows = torch.stack([(rows[bucket] / len(bucket)).sum(0) for bucket in buckets])
        return shaped("it must return", self.rule.combine(rows, f, previous), previous.shape)


def finite_rows(rows: Tensor) -> Tensor:
    """Returns the rows that hold neither NaN nor an infinity."""
    finite = rows.amax(1).isfinite() & rows.amin(1).isfinite()
    return rows if finite.all() else rows[finite]


def _blocks(rows: Tensor) -> list[Tensor]:
    return list(rows.split(math.ceil(_BLOCK / len(rows)), dim=1))


def _trimmed_mean(rows: Tensor, f: int) -> Tensor:
    return torch.cat([part.sort(0).values[f : len(rows) - f].mean(0) for part in _blocks(rows)])


def _median(rows: Tensor) -> Tensor:
    return _trimmed_mean(rows, (len(rows) - 1) // 2)


def _neighbours(rows: Tensor) -> torch.return_types.sort:
    """Sorts each row's squared distances to all the rows. It is itself the first."""
    products = rows.new_zeros(len(rows), len(rows), dtype=torch.float64)
    for part in map(Tensor.double, _blocks(rows)):
        products.addmm_(part, part.T)
    squares = products.diag()
    distances = squares[:, None] + squares - (products + products.T)
    return distances.nan_to_num(math.inf).clamp(min=0).fill_diagonal_(-1).sort(dim=1, stable=True)


def _by_krum_score(rows: Tensor, f: int) -> Tensor:
    """Returns the rows' places, the best first. Ties go to the lower."""
    return _neighbours(rows).values[:, 1 : len(rows) - f - 1].sum(1).argsort(stable=True)


def _means(rows: Tensor, groups: Tensor) -> Tensor:
    """Returns the mean of each group of places."""
    return rows.new_zeros(len(groups), len(rows)).scatter_(1, groups, 1 / groups.shape[1]) @ rows
