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
    """What a run gives back.

    Attributes:
        model: The model at the slow weights, on the CPU, in evaluation mode.
        experiment: The experiment, with every default filled in.
        status: finished, or else stopped or diverged.
        out: The run's folder, if it had one.
        classes: The label that each of a classifier's outputs stands for.
        preprocess: Casts and normalises a batch of raw inputs as the run did.
    """

    model: nn.Module = field(repr=False)
    experiment: Experiment = field(repr=False)
    status: str
    out: Path | None
    classes: list[Any] | None = field(repr=False)
    preprocess: Callable[[Tensor], Tensor] = field(repr=False)
    _records: Callable[[], Iterable[dict[str, Any]]] = field(repr=False)

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """One record for each round, as metrics.jsonl was when the run returned."""
        return list(self._records())
