"""A round's η: the one that was set or, under `local.lr: auto`, the one that clients gauge."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.steering import Reading, Steering
from auxfed.coordinator.costs import NOBODY, Gauging
from auxfed.coordinator.participation import Participation
from auxfed.coordinator.population import Roles
from auxfed.coordinator.receiving import TooFewAnswers
from auxfed.coordinator.state import Record, State
from auxfed_client.data.partition import Indices
from auxfed_client.randomness import Purpose, generator
from auxfed_client.workers.gauging import GRADIENTS, SEARCHES
from auxfed_client.workers.job import Job
from auxfed_client.workers.messages import Broadcast, Sent
from auxfed_common.settings.training import OuterSettings

_FEWEST, _MOST, _SHARE = 2, 4, 4
"""How many clients gauge at once. Once η has grown, one in `_SHARE` of a cohort does on average."""
_LONGEST_MOVE = 2.0
"""‖Δ‖, as a multiple of K steps along a typical gradient, beyond which the steps have blown up."""
_MOST_BLOW_UPS = 8
"""After these in a row η is 10¹¹ times smaller, so it isn't the cause, and the round stands."""


class BlownUp(Exception):
    """The round's local steps were unstable, and it is to change nothing but η."""


class StepSize:
    """The η that was set, for the round after `state`."""

    def __init__(self, job: Job, state: State) -> None:
        self._job, self._round = job, state.round + 1

    @property
    def lr(self) -> float:
        return self._job.local.nominal_lr * self._job.local.schedule.factor(self._round)

    def ask(self, broadcast: Broadcast, participation: Participation) -> Broadcast:
        """Returns the probe's broadcast, with what some who answer it are to measure too."""
        return broadcast

    def steer(self, participation: Participation, sent: Sent, g_f: Vectors) -> None:
        """Settles η, once the probe has been answered."""

    def check(self, delta: Tensor, loss: float) -> None:
        """Sees the round's Δ and local loss before the outer step, and may raise `BlownUp`."""

    def kept(self) -> Vectors:
        return {}

    def record(self) -> Record:
        return {}


class AutoStepSize(StepSize):
    """An η that is steered in each round, by `aux_opt.steering`."""

    def __init__(self, job: Job, state: State, roles: Roles, outer: OuterSettings) -> None:
        super().__init__(job, state)
        self._roles, self._outer, self._gauges = roles, outer, NOBODY
        self._steering, self._delta = steering_in(state), state.step_size.get("delta")
        self._longest, self._everyone, self._record = math.inf, False, Record()

    @property
    def lr(self) -> float:
        assert self._steering
        return self._steering.lr * self._job.local.schedule.factor(self._round)

    def ask(self, broadcast: Broadcast, participation: Participation) -> Broadcast:
        if not len(participation.cohort):
            raise TooFewAnswers
        if asked := self._gauging(participation.cohort):
            self._gauges = participation.gauge(broadcast, asked)
            self._record |= {} if len(self._gauges) else {"unmeasured": 1}
        if not (self._steering or len(self._gauges)):
            raise TooFewAnswers
        if not len(self._gauges):
            return broadcast
        behind = None if self._delta is None else broadcast.x - self._delta
        lr = self._steering.lr if self._steering else 0.0
        return replace(broadcast, gauges=self._gauges.tolist(), behind=behind, lr=lr)

    def steer(self, participation: Participation, sent: Sent, g_f: Vectors) -> None:
        cohort = participation.cohort
        job, signal = self._job, g_f["x"].norm().item() ** 2
        sizes, population = job.helper.partition.sizes[cohort], self._roles.population
        steps = float(population.weights(cohort, cohort) @ job.step_sampler.totals(sizes)[1])
        steps /= 1 - job.local.momentum
        typical = self._steering.estimate.gradient if self._steering else math.nan
        if len(self._gauges):
            reading, gain = self._read(sent.secants.vectors, signal), self._outer_gain()
            typical = max(reading.gradient, typical)
            if self._steering:
                sampling = 1 / len(participation.probed) - 1 / len(population)
                self._steering = self._steering.steered(reading, steps, gain, sampling)
            else:
                self._steering = Steering.first(reading, steps, gain, job.local.nominal_lr)
        assert self._steering
        self._everyone = len(cohort) == len(population)
        self._longest = _LONGEST_MOVE * self.lr * steps * math.sqrt(typical + signal)
        estimate = self._steering.estimate
        found = {
            "dissimilarity": estimate.dissimilarity(steps),
            "smoothness": estimate.smoothness(),
        }
        self._record |= {"lr": self.lr} | {name: value for name, value in found.items() if value}

    def check(self, delta: Tensor, loss: float) -> None:
        assert self._steering
        length = delta.norm().item()
        blown = length > self._longest or not math.isfinite(length + loss)
        if blown and self._steering.blow_ups < _MOST_BLOW_UPS:
            self._steering = self._steering.blown_up()
            self._record["undone"] = 1
            raise BlownUp
        self._steering, self._delta = replace(self._steering, blow_ups=0), delta.clone()
        self._steering = self._steering.with_loss(loss, comparable=self._everyone)

    def kept(self) -> Vectors:
        if not self._steering:
            return {}
        values = vars(self._steering) | ({} if self._delta is None else {"delta": self._delta})
        return {
            name: value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
            for name, value in values.items()
        }

    def record(self) -> Record:
        return self._record

    def _gauging(self, cohort: Indices) -> Gauging | None:
        """Returns who is to measure what. A small cohort rests between readings, to pay less."""
        count, work = _MOST, (1 + SEARCHES, 0)
        if self._steering:
            count, work = (
                min(max(_FEWEST, len(cohort) // _SHARE), _MOST, len(cohort)),
                (GRADIENTS, 1),
            )
            period = 1 if self._steering.growing else math.ceil(_SHARE * count / len(cohort))
            if self._delta is None or self._round % period:
                return None
        rng = generator(self._job.seed, Purpose.CURVATURE, self._round)
        return Gauging(np.sort(rng.choice(cohort, min(count, len(cohort)), replace=False)), *work)

    def _read(self, sums: Vectors, signal: float) -> Reading:
        count = len(self._gauges)
        mean = {name: value.item() / count for name, value in sums.items() if not value.ndim}
        reading = Reading(
            mean["gradient"], mean["bend"], signal, mean.get("gradient_noise", math.nan)
        )
        if self._delta is None or count < 2 or not (squared := self._delta.norm().item() ** 2):
            return reading
        spread = mean["squared_change"] - (sums["change"].norm().item() / count) ** 2
        between = spread * count / (count - 1) - mean["change_noise"] / 2
        return reading._replace(between=between / squared, within=mean["change_noise"] / squared)

    def _outer_gain(self) -> float:
        """Returns by how much the outer step narrows the range of stable Δs, if it does."""
        outer, alpha = self._outer, self._outer.alpha or 1
        factors = {"lookahead": 1, "momentum": 1, "nesterov": 1 + 2 * outer.beta}
        damping = 1 if outer.optimizer == "lookahead" else 1 + outer.beta
        return max(1, alpha * factors.get(outer.optimizer, 0) / damping)


def steering_in(state: State) -> Steering | None:
    """Returns what `AutoStepSize.kept` laid out."""
    if not state.step_size:
        return None
    values: dict[str, Any] = {n: t.tolist() for n, t in state.step_size.items() if n != "delta"}
    values |= {name: int(values[name]) for name in ("losses", "blow_ups")}
    values["growing"] = bool(values["growing"])
    return Steering(estimate=Reading(*values.pop("estimate")), **values)
