"""The arithmetic of the Gaussian mechanism."""

import math
from dataclasses import dataclass

_MOST_GROWTH = 100
"""A bound on an exponent, which only absurd noise reaches."""


@dataclass(frozen=True)
class Gaussian:
    """Δ = (Σ row_i·min(1, clip/‖row_i‖) + N(0, (multiplier·clip)²))/(the rows expected)."""

    clip: float
    multiplier: float


@dataclass(frozen=True)
class AdaptiveClip:
    """Moves the clip towards a quantile of the rows' norms (Andrew et al., 2021).

    Attributes:
        deviation: σ, of the noise on the count of rows that were within the clip.
    """

    quantile: float
    rate: float
    deviation: float

    @property
    def multiplier(self) -> float:
        """The count's noise over its sensitivity, which is ½."""
        return 2 * self.deviation

    def next_clip(self, clip: float, within: float) -> float:
        """Returns C·exp(−rate·(b − γ)), where b is the noised share of rows within the clip."""
        return clip * math.exp(min(-self.rate * (within - self.quantile), _MOST_GROWTH))


def combined(*multipliers: float) -> float:
    """Returns (Σ z_k⁻²)^−½: several messages from one sample are one Gaussian with this z."""
    return 1 / math.hypot(*(1 / z for z in multipliers)) if all(multipliers) else 0.0
