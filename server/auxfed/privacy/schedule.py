"""How a client's visits add up over a run, when they are kept apart and the noise is correlated."""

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
