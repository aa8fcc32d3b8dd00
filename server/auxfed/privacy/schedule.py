"""How a client's visits add up over a run, when they are kept apart and the noise is correlated.

Under DP-FTRL, round t's noise is row t of M⁻¹Z, where Z is independent noise and M is a
lower-triangular Toeplitz matrix whose first column is c. Each channel has its own Z.

- `banded` has c_0 = 1 and c_j = c_(j−1)·(1 − 1/(2j)), cut at `privacy.bands` terms. For each
  channel it keeps the noise of that many rounds, less one.
- `blt` has c_0 = 1 and c_j = Σ ω_m·θ_m^(j−1). For each channel it keeps a vector for each θ. By
  default there are four, which minimise the noise in the last weights, and the run stores them.

**Sampling.** With `privacy.separation` b, each client draws one of b turns at the start, by itself.
It joins the rounds of its turn with probability q·b, and no others. Its visits are thus at least b
rounds apart, the mean cohort is still `cohort.size`, and b can be at most N/`cohort.size`. A probe
must be of the cohort.

**Accounting.** With no more bands than b, as by default, Z has the deviation z·C·‖c‖, and t rounds
are charged as ⌈t/b⌉ sampled Gaussians at the rate q·b. With `blt` or more bands than b, Z has the
deviation z·C·S(T), where T is `privacy.rounds`, and t rounds are charged as one Gaussian with the
multiplier z·S(T)/S(t). S(t) is the length of the sum of the columns 0, b, 2b, … of M's first t
rows. No visits that are b apart can exceed it, since c is positive and doesn't increase. This
second case doesn't rely on the sample's secrecy and gains nothing from sampling, so give it the
largest b.

**Comparing.** The record `weights_noise` is the deviation of all the noise so far on the sum of the
updates, in clips. It is that of the updates' channel before the algorithm's own arithmetic, and
under a noise cohort it is the deployment's. A run with one band has independent noise, so at the
same ε its record is the one to compare with. That is a rough guide, since each round's own noise is
larger and changes the path. The noise cancels in a plain sum, so server momentum, a schedule on α
or an adaptive clip lessens the gain, though not the privacy.
"""

import math
from dataclasses import dataclass

from aux_opt.pipeline.correlation import Banded, BufferedToeplitz, Correlation
from auxfed.privacy.accountant import Release
from auxfed_common.settings.pipeline import PrivacySettings


@dataclass(frozen=True)
class Schedule:
    """A client has a turn once in `separation` rounds. Without a `correlation`, C = I."""

    separation: int = 1
    correlation: Correlation | None = None
    rounds: int = 1
    """The length of the run that a correlation's multiplier refers to."""

    @classmethod
    def of(cls, settings: PrivacySettings) -> "Schedule":
        correlation: Correlation | None = None
        if settings.noise == "banded":
            assert settings.bands
            correlation = Banded(settings.bands)
        elif settings.noise == "blt":
            assert settings.blt_decays and settings.blt_scales
            correlation = BufferedToeplitz((*settings.blt_decays,), (*settings.blt_scales,))
        return cls(settings.separation or 1, correlation, settings.rounds or 1)

    @property
    def is_amplified(self) -> bool:
        """Whether a client's turns reach rows of C·u that don't overlap, so that sampling counts.

        Each turn is then one sampled Gaussian, as in jax-privacy's amplified BandMF.
        """
        matrix = self.correlation or Banded(1)
        return isinstance(matrix, Banded) and matrix.bands <= self.separation

    @property
    def sensitivity(self) -> float:
        """What the noise is multiplied by, besides z and the clip: one turn's, or the run's."""
        if self.correlation is None:
            return 1.0
        rounds = self.separation if self.is_amplified else self.rounds
        return self.correlation.sensitivity(rounds, self.separation)

    def repeated(self, turn: Release, rounds: int) -> Release:
        """Returns what all of a client's turns in these first rounds release."""
        if self.correlation is None or self.is_amplified:
            return turn._replace(times=math.ceil(rounds / self.separation))
        so_far = self.correlation.sensitivity(rounds, self.separation)
        return Release(turn.messages, rate=1.0, sensitivity=so_far / self.sensitivity)
