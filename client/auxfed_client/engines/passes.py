"""A count of the passes that an engine has taken, and of how far they were batched."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Passes:
    """Each is one client's forward and backward pass, on one batch."""

    count: int = 0
    batched: float = 0.0
    """Over them, the sum of the share of operations that one call took for a whole group."""
    fallback: str | None = None
    """Why the loop engine has taken over from the batched one, if it has."""

    def __add__(self, other: "Passes") -> "Passes":
        fallback = self.fallback or other.fallback
        return Passes(self.count + other.count, self.batched + other.batched, fallback)
