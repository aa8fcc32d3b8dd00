"""Stability bounds and settings for Lookahead around minibatch SGD.

The theorems are numbered as in "Generalization and Optimization of SGD with Lookahead". They are
for the slow weights, batches drawn with replacement, and losses that are non-negative, convex and
L-smooth for every example. Settings outside a theorem's conditions raise a ValueError.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["Bound", "Schedule", "corollary_4", "theorem_2", "theorem_5", "theorem_6"]


class Bound(NamedTuple):
    """Upper bounds on how far the slow weights move when one training example is replaced.

    x and x′ are the results of twins: runs that differ in that example, and share their batches.

    Attributes:
        l1: The bound on the mean of ‖x − x′‖, which is ℓ1 on-average model stability.
        l2_squared: The bound on the mean of ‖x − x′‖², which is the square of ℓ2 stability.
    """

    l1: float
    l2_squared: float


class Schedule(NamedTuple):
    """The settings that a theorem prescribes.

    Attributes:
        lr: η, the size of an SGD step.
        k: The SGD steps in a round.
        rounds: T, the number of rounds, each of which ends in an outer step.
    """

    lr: float
    k: int
    rounds: int


def _require(holds: bool, condition: str) -> None:
    if not holds:
        raise ValueError(f"it needs {condition}")


def _check_steps(alpha: float, lr: float, L: float) -> None:
    _require(0 < alpha <= 1, "α ≤ 1")
    _require(L > 0, "L > 0")
    _require(lr * L <= 1 + 1e-12, f"η ≤ 1/L = {1 / L:.4g}")


def theorem_2(risks: Tensor, *, n: int, b: int, alpha: float, lr: float, L: float) -> Bound:
    """Returns the stability bounds for convex losses.

    They are (A.8) and (A.14), the forms that the proof reaches, which sum over all k steps.

    Args:
        risks: [T, k], the expected training loss at the start of each step of each round.
        n: The number of training examples.
        b: The batch size.
        alpha: α, the size of the outer step, in (0, 1].
        lr: η, the size of an SGD step, at most 1/L.
        L: The smoothness of every example's loss.
    """
    _check_steps(alpha, lr, L)
    l1 = 2 * alpha / n * (lr * (2 * L * risks).sqrt()).sum()
    l2 = 16 * alpha**2 * L * (1 / (n * b) + risks.numel() / n**2) * (lr**2 * risks).sum()
    return Bound(l1.item(), l2.item())


def theorem_5(
    risks: Tensor, *, n: int, b: int, alpha: float, lr: float, L: float, mu: float
) -> Bound:
    """Returns the stability bounds for μ-strongly convex losses.

    The ℓ2 bound is the proof's. As printed, (5.5) loses a factor L, and squares the contraction.

    Args:
        risks: [T, k], the expected training loss at the start of each step of each round.
        n: The number of training examples.
        b: The batch size.
        alpha: α, the size of the outer step, in (0, 1].
        lr: η, the size of an SGD step, from 2·ln 2/(kμ) to 1/L.
        L: The smoothness of every example's loss.
        mu: μ, the strong convexity of every example's loss.
    """
    rounds, k = risks.shape
    _check_steps(alpha, lr, L)
    _require(mu > 0, "μ > 0")
    least = 2 * math.log(2) / (k * mu)
    _require(lr >= least * (1 - 1e-12), f"η ≥ 2·ln 2/(kμ) = {least:.4g}")
    within = (1 - mu * lr / 2) ** torch.arange(k - 1, -1, -1, dtype=risks.dtype)
    across = (1 - alpha / 2) ** torch.arange(rounds - 1, -1, -1, dtype=risks.dtype)
    l1 = 2 * alpha * math.sqrt(2 * L) / n * (across @ (lr * risks.sqrt()) @ within)
    factor = 16 * alpha**2 * lr**2 * L / (n * b) + 32 * rounds * alpha**2 * lr * L / (n**2 * mu)
    return Bound(l1.item(), (factor * risks @ within).sum().item())


def corollary_4(*, n: int, b: int, k: int, L: float, optimal_risk: float) -> Schedule:
    """Returns settings that give the average of the fast iterates an excess risk of order 1/√n.

    If the optimal risk is under 1/n, the order is 1/n, and a larger batch saves no steps. The
    corollary gives the number of steps only up to a constant, which is taken as one.

    Args:
        n: The number of training examples.
        b: The batch size, at most √(nF*)/(2L) unless F* is under 1/n.
        k: The SGD steps in a round, which the schedule keeps.
        L: The smoothness of every example's loss.
        optimal_risk: F*, the least risk that any weights have on the population.
    """
    if optimal_risk < 1 / n:
        return Schedule(1 / (2 * L), k, math.ceil(n / k))
    scale = math.sqrt(n * optimal_risk)
    _require(b <= scale / (2 * L), f"b ≤ √(nF*)/(2L) = {scale / (2 * L):.4g}")
    return Schedule(b / scale, k, math.ceil(n / (b * k)))


def theorem_6(*, n: int, b: int, alpha: float, L: float, mu: float) -> Schedule:
    """Returns settings that give the slow weights an excess risk of order 1/(nμ).

    That order needs a training loss that can get near zero.

    Args:
        n: The number of training examples.
        b: The batch size.
        alpha: α, the size of the outer step. Theorem 5 needs α ≤ bμ/(2·ln 2·(b+1)·L).
        L: The smoothness of every example's loss.
        mu: μ, the strong convexity of every example's loss.
    """
    _require(mu > 0, "μ > 0")
    most = b * mu / (2 * math.log(2) * (b + 1) * L)
    _require(0 < alpha <= most, f"α ≤ bμ/(2·ln 2·(b+1)·L) = {most:.4g}")
    lr, k = b * mu / (2 * L**2 * (b + 1)), math.ceil(2 * L / (alpha * mu))
    rounds = math.log(mu * n) * (3 * k * mu * lr + 2) / (3 * alpha * k * mu * lr)  # from (A.34)
    return Schedule(lr, k, max(1, math.ceil(rounds)))
