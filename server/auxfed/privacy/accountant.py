"""From sampled Gaussian mechanisms to ε, with Opacus's accountants, and back to a multiplier."""

import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple

from aux_opt.pipeline.privacy import combined
from auxfed_common.errors import InputError

LEAST_MULTIPLIER, MOST_MULTIPLIER = 1e-3, 1e3
_PRV_MOST_EPSILON, _PRV_MOST_SIZE = 150, 2e4
"""Beyond these bounds on RDP's ε, and on ε·√steps, the PRV accountant's grid takes gigabytes."""


class Release(NamedTuple):
    """Messages that are made from one Poisson sample, and so are one sampled Gaussian."""

    messages: tuple[str, ...]
    """The kind of each: update, probe or count."""
    rate: float
    times: int = 1
    sensitivity: float = 1.0
    """As a multiple of the one that the multipliers refer to."""


Exposure = Sequence[Release]
"""All that has been released about one client, or one example."""

_History = tuple[tuple[float, float, int], ...]


@dataclass(frozen=True)
class Accountant:
    """Gives ε at `delta`, where each kind of message has the noise of its multiplier."""

    multipliers: Mapping[str, float]
    delta: float
    method: Literal["rdp", "prv"]

    def epsilon(self, exposures: Sequence[Exposure], floor: float = 0.0) -> float:
        """Returns the largest ε of any of the exposures, or `floor` if that is larger."""
        histories = {self._history(exposure) for exposure in exposures}
        for bound, history in sorted(((self._rdp(h), h) for h in histories), reverse=True):
            if bound > floor:  # or else the tighter accountant needn't be asked
                tight = self.method == "prv" and _prv_can(history, bound)
                floor = max(floor, _prv_epsilon(history, self.delta) if tight else bound)
        return floor

    def can_account(self, exposures: Sequence[Exposure]) -> bool:
        """Returns whether there is enough noise for the method that was asked for."""
        histories = map(self._history, exposures if self.method == "prv" else ())
        return all(_prv_can(history, self._rdp(history)) for history in histories)

    def calibrated(
        self, kinds: Mapping[str, float], exposures: Sequence[Exposure], epsilon: float
    ) -> "Accountant | None":
        """Gives each kind its multiple of the least z of four digits that keeps to ε, if any."""
        from scipy.optimize import brentq

        def having(z: float) -> Accountant:
            found = {kind: ratio * z for kind, ratio in kinds.items()}
            return replace(self, multipliers={**self.multipliers, **found})

        def excess(z: float, exposure: Exposure) -> float:
            return having(z).epsilon([exposure]) - epsilon

        z = LEAST_MULTIPLIER
        for each in sorted(exposures, key=lambda e: -sum(r.rate**2 * r.times for r in e)):
            if excess(z, each) <= 0:
                continue
            high = max(1.0, 2 * z)
            while excess(high, each) > 0:
                if high >= MOST_MULTIPLIER or not all(having(high).multipliers.values()):
                    return None
                z, high = high, min(4 * high, MOST_MULTIPLIER)
            z = brentq(excess, z, high, args=(each,), rtol=1e-5)
            digit = 10 ** (math.floor(math.log10(z)) - 3)
            z = float(f"{math.ceil(z / digit) * digit:.4g}")
            while excess(z, each) > 0:
                z = float(f"{z + digit:.4g}") if z < 9999 * digit else float(f"{1.001 * z:.4g}")
        return having(z)

    def _history(self, exposure: Exposure) -> _History:
        return tuple(
            (combined(*(self.multipliers[kind] for kind in messages)) / sensitivity, rate, times)
            for messages, rate, times, sensitivity in exposure
            if times
        )

    def _rdp(self, history: _History) -> float:
        if not history or not all(z for z, _, _ in history):
            return math.inf if history else 0.0
        orders = _opacus().RDPAccountant.DEFAULT_ALPHAS
        total = sum(times * _divergences(z, rate) for z, rate, times in history)
        with warnings.catch_warnings(action="ignore"):  # that other orders might be tighter
            found = _opacus().analysis.rdp.get_privacy_spent(
                orders=orders, rdp=total, delta=self.delta
            )
        return max(0.0, float(found[0]))


@lru_cache(maxsize=4096)
def _divergences(z: float, rate: float) -> Any:
    """Returns one release's Rényi divergences, which take up to a second to find."""
    orders = _opacus().RDPAccountant.DEFAULT_ALPHAS
    return _opacus().analysis.rdp.compute_rdp(q=rate, noise_multiplier=z, steps=1, orders=orders)


def _prv_can(history: _History, bound: float) -> bool:
    steps = sum(times for _, _, times in history)
    return bound <= min(_PRV_MOST_EPSILON, _PRV_MOST_SIZE / math.sqrt(steps or 1))


@lru_cache(maxsize=4096)
def _prv_epsilon(history: _History, delta: float) -> float:
    accountant = _opacus().PRVAccountant()
    accountant.history = list(history)
    try:
        with warnings.catch_warnings(action="ignore"):  # at a rate of 1 it takes log(0)
            return max(0.0, float(accountant.get_epsilon(delta)))
    except (ValueError, RuntimeError) as error:
        raise InputError(f"privacy.accountant: prv fails here, so use rdp: {error}") from None


@cache
def _opacus() -> Any:
    """Imports Opacus's accountants, which takes seconds, and undoes its set-up of logging."""
    root = logging.getLogger()
    level, handlers = root.level, root.handlers[:]
    from opacus import accountants

    root.handlers[:] = handlers
    root.setLevel(level)
    return accountants
