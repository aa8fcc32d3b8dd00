"""What engines need to know about a model, as found by a trial before the run."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Traits:
    first_loss: float = 0.0
    """The mean loss on the trial's examples, before any training."""
    work: int = 0
    """Roughly the multiplications in one example's forward pass."""
    activations: int = 1
    """Roughly the numbers that one example's forward pass produces."""
    separable: bool = False
    """Whether a batch's gradient is the sum of its parts' gradients, as it isn't with BatchNorm."""
    channels_last: bool = False
    """Whether the model has convolutions, and gives the same result in that faster layout."""
    obstacle: str | None = None
    """Why the batched engine can't run the model, if it can't."""
    linear_rows: dict[int, int] = field(default_factory=dict)
    """For each parameter that is only ever a linear layer's weight: its input rows per example."""

    def examples_at_once(self) -> int:
        """How many examples go through the model together when there is a choice."""
        return max(32, min(4096, 2**24 // self.activations))
