"""DP-FTRL's noise, which is correlated across rounds so that much of it cancels in their sum.

Round t's noise is w_t = (C⁻¹Z)_t, where Z has independent normals and C is a lower-triangular
Toeplitz matrix whose first column c is positive and doesn't increase.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

_BUFFERS = 4


class Correlation(ABC):
    """A matrix C."""

    @abstractmethod
    def column(self, rounds: int) -> Tensor:
        """Returns c_0 to c_{rounds − 1}, in float64."""

    @abstractmethod
    def next_noise(self, z: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Returns w_t, which is written over Z_t, and a new memory. The first memory is empty."""

    def sensitivity(self, rounds: int, separation: int) -> float:
        """Returns the most that one client changes ‖C·u‖, in clips, if its visits are so far apart.

        That is the length of the sum of the columns 0, b, 2b, and so on.
        """
        horizon = 1 << (rounds - 1).bit_length()  # so that most rounds find it in the cache
        return math.sqrt(_squared_sensitivities(self, horizon, separation)[rounds - 1])

    def summed_deviation(self, rounds: int) -> float:
        """Returns the deviation of w_1 + … + w_t, which is the noise that the weights carry."""
        return math.sqrt(_summed_variances(self, 1 << (rounds - 1).bit_length())[rounds - 1])


@dataclass(frozen=True)
class Banded(Correlation):
    """The square root of the matrix of running sums, cut at so many bands. One band is C = I."""

    bands: int

    def column(self, rounds: int) -> Tensor:
        j = torch.arange(1, min(rounds, self.bands), dtype=torch.float64)
        c = pad((1 - 1 / (2 * j)).cumprod(0), (1, 0), value=1)
        return pad(c, (0, rounds - len(c)))

    def next_noise(self, z: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """w_t = Z_t − Σ c_j·w_{t−j}. The memory is the earlier noise, the latest first."""
        for c, w in zip(self.column(len(memory) + 1)[1:].tolist(), memory, strict=True):
            z.sub_(w, alpha=c)
        return z, [z, *memory][: self.bands - 1]


@dataclass(frozen=True)
class BufferedToeplitz(Correlation):
    """A BLT: c_j = Σ ω_m·θ_m^(j−1), for the `scales` ω and `decays` θ."""

    decays: tuple[float, ...]
    scales: tuple[float, ...]

    def column(self, rounds: int) -> Tensor:
        theta, omega = torch.tensor([self.decays, self.scales], dtype=torch.float64)
        return _column(theta, omega, rounds)

    def next_noise(self, z: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """w_t = Z_t − Σ ω_m·s_m, and then s_m ← θ_m·s_m + w_t. The memory is the buffers s."""
        memory = memory or [torch.zeros_like(z)] * len(self.decays)
        for omega, s in zip(self.scales, memory, strict=True):
            z.sub_(s, alpha=omega)
        return z, [z.add(s, alpha=theta) for theta, s in zip(self.decays, memory, strict=True)]


@lru_cache(maxsize=64)
@torch.enable_grad()
def best_blt(rounds: int, separation: int) -> BufferedToeplitz:
    """Returns the BLT of four buffers that leaves the least noise in the last round's weights."""
    spans = torch.logspace(
        0, math.log10(2 * min(rounds, separation)), _BUFFERS, dtype=torch.float64
    )
    logits = torch.stack([spans.log(), -spans.log() / 2 - 1]).requires_grad_()

    def parameters() -> tuple[Tensor, Tensor]:  # each θ is below 1, and so is Σ ω
        bounded = logits.clamp(-16, 16)
        return bounded[0].sigmoid(), pad(bounded[1], (1, 0)).softmax(0)[1:]

    def loss() -> Tensor:
        theta, omega = parameters()
        sensitivity = _summed_columns(_column(theta, omega, rounds), separation).square().sum()
        value = (sensitivity * _running_sums_of_inverse(theta, omega, rounds).square().sum()).log()
        (logits.grad,) = torch.autograd.grad(value, logits)
        return value.detach()

    torch.optim.LBFGS([logits], max_iter=200, line_search_fn="strong_wolfe").step(loss)
    decays, scales = (tuple(round(v, 10) or 1e-10 for v in each.tolist()) for each in parameters())
    return BufferedToeplitz(decays, scales)


def _column(theta: Tensor, omega: Tensor, rounds: int) -> Tensor:
    return pad(theta ** torch.arange(rounds - 1)[:, None] @ omega, (1, 0), value=1)


def _running_sums_of_inverse(theta: Tensor, omega: Tensor, rounds: int) -> Tensor:
    """Returns the running sums of C⁻¹'s first column. C⁻¹ is a BLT too, with negative scales."""
    root = omega.sqrt()
    decays, vectors = torch.linalg.eigh(theta.diag() - root.outer(root))
    return _column(decays, -(root @ vectors).square(), rounds).cumsum(0)


def _summed_columns(c: Tensor, separation: int) -> Tensor:
    separation = min(separation, len(c))
    return pad(c, (0, -len(c) % separation)).view(-1, separation).cumsum(0).flatten()[: len(c)]


@lru_cache(maxsize=16)
def _squared_sensitivities(correlation: Correlation, rounds: int, separation: int) -> Tensor:
    """Returns one for each length of a run, up to `rounds`."""
    return _summed_columns(correlation.column(rounds), separation).square().cumsum(0)


@lru_cache(maxsize=16)
def _summed_variances(correlation: Correlation, rounds: int) -> Tensor:
    """Returns one for each length of a run. Newton's steps double the known terms of 1/c."""
    c, inverse = correlation.column(rounds), torch.ones(1, dtype=torch.float64)
    while len(inverse) < rounds:
        n = 2 * len(inverse)
        spectrum, of_c = (torch.fft.rfft(each, 2 * n) for each in (inverse, c[:n]))
        inverse = torch.fft.irfft(spectrum * (2 - of_c * spectrum))[:n]
    return inverse.cumsum(0).square().cumsum(0)
