"""The rule behind `local.lr: auto`: η from running estimates of δ, L and a cohort's noise.

AuxMOM's theory keeps η·K·δ constant, where δ measures how the clients' Hessians differ. But a
network's curvature adapts to η, so a rule that held the product at one value would let η drift up
or down without end. This one grows η to an aim, and then leaves it alone within a wide band. Its
constants are empirical, and were chosen on MLPs, LeNet, an LSTM and linear models, with K from 1 to
100.

**A reading.** Each measuring client takes gradients on two local batches, at x and at x − Δ, where
Δ is the last round's. δ² is the variance of the changes across clients, divided by ‖Δ‖². The part
of it that is due to the batches counts min(1, 10/K) times, since it averages out. The smoothness L
is the secant along one local step. Both are running means in which a reading weighs 0.3.

**The rule.** K is the cohort's mean number of steps, divided by 1 − `local.momentum`. Where the
outer step narrows the stable range, as Nesterov's does at α = 1, η·K·δ is taken to be larger by
that factor.

- In round 1, four clients search for a step over which their gradient changes by a quarter. That
  gives L, and η = min(0.25, 4/K)/L.
- From round 3, η grows by 1.3 to 2 times a round, until η·K·δ = 3 or η·L = 1.4.
- The run is on a plateau if η·K·L > 1 and round 2's loss isn't below round 1's by 0.5% times that
  product. Curvature says nothing there, so η never grows, and falls as 1/√‖g‖.
- Afterwards η falls by 10% a reading while η·K·δ > 5, and recovers as fast once that is below 4. It
  grows by 5% a reading while η·K·δ < 1.5 and η·L < 1.4, and never exceeds 1.8/L.
- With all clients in a round, η is halved if the local loss exceeds its least value by a fifth of
  its first.
- With a sampled cohort, η is also divided by √(1 + 0.1·Σ ν), where ν is the share of ‖g_f‖² that is
  due to the cohort's draw.
- A round is unstable if Δ isn't finite, or is twice as long as K steps along a typical gradient. It
  then changes nothing, its record says `undone`, its costs count, and η is halved for good. After n
  unstable rounds in a row, η is divided by 2ⁿ. After eight, the next result is kept.

**The cost.** A reading takes five gradients, and an uncompressed vector in each direction. Two to
four clients take one. In a cohort of fewer than eight, they skip some rounds once η has grown. From
then on the readings add at most an eighth to the bytes of an uncompressed run, but they can
outweigh a heavily compressed one. They travel in the probe's exchange. With over-selection, a
deadline or hours online they have an exchange of their own, so that no client loses its place by
measuring, and a round in which none answers says `unmeasured`.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

_DRIFT, _CURVATURE = (1.5, 3.0, 4.0, 5.0), (1.4, 1.4, 1.8, 1.8)
"""For η·K·δ and for η·L: where η grows again, the aim, where it recovers, and where it is cut."""
_FIRST_DRIFT, _FIRST_CURVATURE = 4.0, 0.25
"""The first η·K·L and η·L are at most these."""
_GROWTH, _FASTEST, _LATE_GROWTH, _MOST_GROWTH = 1.3, 2.0, 1.05, 1000.0
_RECOVERY, _CUT = 1.1, 0.9
"""δ has spikes, so a cut that is due to it is gradual, and is made good afterwards."""
_FALL, _RISE = 0.005, 0.2
"""Shares of the first loss: a plateau's fall for each unit of η·K·L, and the most rise."""
_NEWEST = 0.3
"""The weight of a reading in the running estimates."""
_AVERAGING = 10
"""Beyond this many steps, the batches' part of δ² falls as 1/K."""
_COOLING = 0.1


class Reading(NamedTuple):
    """What a few clients measure, on batches whose gradients at x are g. NaN is unmeasured."""

    gradient: float = math.nan
    """The mean of ‖g‖²."""
    curvature: float = math.nan
    """The mean of ‖g − ∇h_i(x − η·g)‖²/η²."""
    signal: float = math.nan
    """‖g_f‖²."""
    gradient_noise: float = math.nan
    """The part of `gradient` that is due to the batch."""
    between: float = math.nan
    """δ² along the last Δ: how the clients' Hessians vary. Its noise may make it negative."""
    within: float = math.nan
    """The same, for how a batch's Hessian varies about its client's."""

    def dissimilarity(self, steps: float) -> float:
        """Returns the δ that K steps feel."""
        squared = self.between + self.within * min(1, _AVERAGING / steps)
        return math.sqrt(squared) if squared > 0 else 0.0

    def smoothness(self) -> float:
        """Returns L along the clients' own gradients."""
        squared = self.curvature / self.gradient if self.gradient else 0
        return math.sqrt(squared) if squared > 0 else 0.0

    def mixed(self, newer: "Reading") -> "Reading":
        """Returns the running estimates after a newer reading."""
        return Reading(*map(_mixed, self, newer))


@dataclass(frozen=True)
class Controller:
    """η, and all that its next value depends on. `steps` is K, and `gain` is the outer step's."""

    lr: float
    ceiling: float
    estimate: Reading
    settled: float = 0.0
    """Where η stopped growing, and so what it recovers to."""
    first_loss: float = math.nan
    least_loss: float = math.inf
    losses: int = 0
    plateau: float = 0.0
    """If the run began on a plateau: η·√‖g‖ there, which it never exceeds afterwards."""
    growing: bool = True
    noise: float = 0.0
    """The share of ‖g_f‖² that is the cohort's noise, summed over the readings."""
    blow_ups: int = 0
    """How many rounds in a row have been undone."""

    @classmethod
    def first(cls, reading: Reading, steps: float, gain: float, fallback: float) -> "Controller":
        """Starts from L alone, which bounds δ. A loss with no curvature gets the `fallback`."""
        estimate = Reading().mixed(reading)
        product = min(_FIRST_CURVATURE, _FIRST_DRIFT / gain / steps)
        lr = product / estimate.smoothness() if estimate.smoothness() else fallback
        return cls(lr, _MOST_GROWTH * lr, estimate)

    def updated(self, reading: Reading, steps: float, gain: float, sampling: float) -> "Controller":
        """Takes in a reading. `sampling` is 1/m − 1/N, if g_f came from m of N clients."""
        if not math.isfinite(reading.gradient + reading.curvature):
            return replace(self, lr=self.lr / 2)
        if not (reading.gradient and reading.signal):
            return self
        now = self.estimate.mixed(reading)
        noise = self.noise + min(
            1, sampling * max(0, now.gradient - now.gradient_noise) / now.signal
        )
        drift, curvature = gain * steps * now.dissimilarity(steps), now.smoothness()
        low, aim, safe, high = (
            1 / max(drift / a, curvature / b, 1 / self.ceiling)
            for a, b in zip(_DRIFT, _CURVATURE, strict=True)
        )
        lr = self.lr * _cooled(noise) / _cooled(self.noise)
        if self.growing and self.losses < 2:  # it may be on a plateau
            grown = min(aim, lr)
        elif self.growing:
            grown = min(aim, max(_GROWTH * lr, min(math.sqrt(lr * aim), _FASTEST * lr)))
        else:
            recovered = min(safe, self.settled * _cooled(noise), _RECOVERY * lr)
            grown = max(recovered, min(low * _cooled(noise), _LATE_GROWTH * lr))
        lr = min(
            max(lr, grown),
            max(high, _CUT * lr),
            _CURVATURE[-1] / curvature if curvature else math.inf,
        )
        if plateau := self.plateau or self._found_plateau(steps):
            lr = min(lr, self.lr, plateau / max(now.gradient, reading.gradient) ** 0.25)
        after = replace(self, lr=lr, estimate=now, noise=noise, plateau=plateau)
        return replace(after, settled=lr, growing=grown < aim) if self.growing else after

    def with_loss(self, loss: float, comparable: bool) -> "Controller":
        """Halves η if a round's loss has leapt. Secants saturate once the steps are chaotic."""
        first = loss if math.isnan(self.first_loss) else self.first_loss
        if comparable and loss > self.least_loss + _RISE * abs(first):
            return replace(
                self, lr=self.lr / 2, settled=self.lr / 2, growing=False, least_loss=loss
            )
        return replace(
            self, first_loss=first, least_loss=min(loss, self.least_loss), losses=self.losses + 1
        )

    def _found_plateau(self, steps: float) -> float:
        """Returns η·√‖g‖ if two rounds of long steps have hardly lowered the loss, or else 0.

        Curvature is low there, and again once too large an η has killed the network's units. So it
        can't tell when to stop growing.
        """
        length = self.lr * steps * self.estimate.smoothness()
        stalled = self.first_loss - self.least_loss <= _FALL * length * abs(self.first_loss)
        found = self.losses == 2 and length > 1 and stalled
        return self.lr * math.sqrt(math.sqrt(self.estimate.gradient)) if found else 0.0

    def blown_up(self) -> "Controller":
        """Halves η for good. Each time in a row it falls further, and may regrow to the half."""
        count = self.blow_ups + 1
        lr, ceiling = self.lr / 2**count, self.lr / 2
        return replace(self, lr=lr, ceiling=ceiling, growing=False, blow_ups=count)


def _mixed(estimate: float, reading: float) -> float:
    if not math.isfinite(reading):
        return estimate
    return reading if math.isnan(estimate) else estimate + _NEWEST * (reading - estimate)


def _cooled(noise: float) -> float:
    return 1 / math.sqrt(1 + _COOLING * noise)
