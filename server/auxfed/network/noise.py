"""The coordinator's draws of client-level noise, independent or correlated across rounds."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count, takewhile

import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.pipeline.correlation import Correlation
from auxfed_client.randomness import Purpose, generator


@dataclass
class NoiseSource:
    """One round's noise. A `correlation`'s memory is in `kept`, which lasts from round to round."""

    seed: int
    round: int
    dtype: torch.dtype
    correlation: Correlation | None
    kept: Vectors
    _draws: Counter[str] = field(default_factory=Counter)

    def draw(self, channel: str, size: int) -> Tensor:
        """Returns (C⁻¹Z)_t for standard normals Z. It is new each time, or two would cancel."""
        stream = (channel, self._draws[channel]) if self._draws[channel] else (channel,)
        self._draws[channel] += 1
        if self.correlation is None:
            return self._normals(self.round, stream, size)
        name = f"noise/{self._draws[channel]}/{channel}"
        keys = takewhile(self.kept.__contains__, (f"{name}/{place}" for place in count()))
        memory = [self.kept[key] for key in keys]
        # The accounts count rounds, so the noise also moves on through those that drew none.
        for round in range(int(self.kept.get(f"{name}/round", 0)) + 1, self.round + 1):
            noise, memory = self.correlation.next_noise(self._normals(round, stream, size), memory)
        self.kept |= {f"{name}/{place}": row for place, row in enumerate(memory)}
        self.kept[f"{name}/round"] = torch.tensor(self.round)
        return noise.clone()

    def _normals(self, round: int, stream: tuple[str | int, ...], size: int) -> Tensor:
        rng = generator(self.seed, Purpose.NOISE, round, *stream)
        single = self.dtype == torch.float32
        return torch.from_numpy(rng.standard_normal(size, "float32" if single else "float64"))
