"""How clients' buffers, such as BatchNorm's statistics, become the global model's."""

from dataclasses import dataclass, field

import torch

from aux_opt import Vectors


@dataclass
class MergedBuffers:
    """The weighted mean of float buffers and the maximum of the others, built up in parts."""

    values: Vectors = field(default_factory=dict)
    changed: Vectors = field(default_factory=dict)

    @classmethod
    def of(cls, before: Vectors, after: Vectors, weight: float) -> "MergedBuffers":
        """The part of clients whose weights sum to `weight` and whose buffers became `after`."""
        return cls(
            {name: value * weight if _averaged(value) else value for name, value in after.items()},
            {name: (value != before[name]).any() for name, value in after.items()},
        )

    def add(self, other: "MergedBuffers") -> None:
        for name, value in other.values.items():
            changed = other.changed[name]
            if name in self.values:
                merge = torch.add if _averaged(value) else torch.maximum
                value, changed = merge(self.values[name], value), self.changed[name] | changed
            self.values[name], self.changed[name] = value, changed

    def result(self, before: Vectors) -> Vectors:
        """A buffer that no client changed stays as it was: a mean of equal values would round."""
        return {n: self.values[n].clone() if self.changed[n] else b for n, b in before.items()}


def _averaged(buffer: torch.Tensor) -> bool:
    return buffer.is_floating_point() or buffer.is_complex()
