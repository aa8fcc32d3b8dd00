"""What a run gives back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from auxfed.config.experiment import Experiment


@dataclass(frozen=True)
class Result:
    model: nn.Module = field(repr=False)
    """At the slow weights, on the CPU, in evaluation mode."""
    experiment: Experiment = field(repr=False)
    """With every default filled in."""
    status: str
    """finished, or else stopped or diverged."""
    out: Path | None
    classes: list[Any] | None = field(repr=False)
    """The label that each of a classifier's outputs stands for."""
    preprocess: Callable[[Tensor], Tensor] = field(repr=False)
    """Casts and normalises a batch of raw inputs as the run did."""
    _records: Callable[[], Iterable[dict[str, Any]]] = field(repr=False)

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """One record for each round, as in metrics.jsonl."""
        return list(self._records())
