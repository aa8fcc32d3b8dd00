"""`local.lr: auto`: an exchange in which a few clients measure curvature, and the resulting η."""

import math
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aux_opt import Vectors
from aux_opt.auto_lr import Controller, Reading
from auxfed.network.base import Network
from auxfed.network.replies import Received
from auxfed.network.synchronous import Synchronous
from auxfed.state.run_state import Record, RunState
from auxfed_client.aggregators.base import Mean, TooFewAnswers
from auxfed_client.aggregators.pipeline import Route
from auxfed_client.curvature.secants import secants
from auxfed_client.data.partition import Indices
from auxfed_client.exchange.messages import Task
from auxfed_client.randomness import Purpose, generator
from auxfed_common.settings.training import OuterSettings

_NUMBERS = "gradient", "curvature", "gradient_noise", "change_noise", "squared_change"
_FEWEST, _MOST, _SHARE = 2, 4, 4
"""How many clients measure at once. Once η has grown, it is one in `_SHARE` on average."""
_LONGEST_MOVE = 2.0
"""‖Δ‖, as a multiple of K steps along a typical gradient, beyond which the steps have blown up."""
_MOST_BLOW_UPS = 8
"""After these in a row η is 10¹¹ times smaller, so it isn't the cause, and the round stands."""


class BlownUp(Exception):
    """The round's local steps were unstable, and it is to change nothing but η."""


class StepSize:
    """Gives a round the η that was set."""

    def __init__(self, net: Network) -> None:
        self._net, self._local = net, net.dispatcher.trial.local
        self._factor = fmean(self._local.factors(net.round))
        net.lr = self._local.nominal_lr * self._factor

    def after_probe(self, replies: Received) -> None:
        """May settle η, once the probe has been answered."""

    def check(self, delta: Tensor | None, loss: float | None) -> None:
        """Sees the round's Δ and local loss, and may raise `BlownUp`."""

    def kept(self) -> Vectors:
        return {}

    def record(self) -> Record:
        return {}


class AutoStepSize(StepSize):
    """Gives it the η of `aux_opt.auto_lr`."""

    def __init__(self, net: Network, state: RunState, outer: OuterSettings) -> None:
        super().__init__(net)
        self._outer, self._delta = outer, state.step_size.get("delta")
        self._controller = controller_in(state)
        self._longest, self._everyone, self._record = math.inf, False, Record()

    def after_probe(self, replies: Received) -> None:
        net, dispatcher = self._net, self._net.dispatcher
        assert isinstance(net, Synchronous)
        signal = replies.gradients()["x"].norm().item() ** 2
        cohort, population = np.setdiff1d(net.cohort, net.lost), dispatcher.roles.population
        if not len(cohort):
            raise TooFewAnswers
        reading = self._measure(net, cohort, signal)
        if not (self._controller or reading):
            raise TooFewAnswers
        sizes = dispatcher.problem.helper.partition.sizes[cohort]
        counts = dispatcher.trial.step_sampler.totals(sizes, cohort)[1]
        steps = float(population.weights(cohort, cohort) @ counts) / (1 - self._local.momentum)
        typical = self._controller.estimate.gradient if self._controller else math.nan
        if reading:
            typical, gain = max(reading.gradient, typical), self._outer_gain()
            if self._controller:
                sampling = 1 / len(net.probed) - 1 / len(population)
                self._controller = self._controller.updated(reading, steps, gain, sampling)
            else:
                self._controller = Controller.first(reading, steps, gain, self._local.nominal_lr)
        assert self._controller
        net.lr, self._everyone = self._controller.lr * self._factor, len(cohort) == len(population)
        self._longest = _LONGEST_MOVE * net.lr * steps * math.sqrt(typical + signal)
        estimate = self._controller.estimate
        found = {
            "dissimilarity": estimate.dissimilarity(steps),
            "smoothness": estimate.smoothness(),
        }
        self._record |= {"lr": net.lr} | {name: value for name, value in found.items() if value}

    def check(self, delta: Tensor | None, loss: float | None) -> None:
        assert self._controller and delta is not None and loss is not None
        length = delta.norm().item()
        blown = length > self._longest or not math.isfinite(length + loss)
        if blown and self._controller.blow_ups < _MOST_BLOW_UPS:
            self._controller = self._controller.blown_up()
            self._record["undone"] = 1
            raise BlownUp
        self._controller, self._delta = replace(self._controller, blow_ups=0), delta.clone()
        self._controller = self._controller.with_loss(loss, comparable=self._everyone)

    def kept(self) -> Vectors:
        if not self._controller:
            return {}
        values = vars(self._controller) | ({} if self._delta is None else {"delta": self._delta})
        return {
            name: value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
            for name, value in values.items()
        }

    def record(self) -> Record:
        return self._record

    def _measure(self, net: Synchronous, cohort: Indices, signal: float) -> Reading | None:
        """Asks a few of the cohort for secants. A small one rests between readings, to pay less."""
        count, message, net.lr = _MOST, {}, 0.0
        if self._controller:
            count = min(max(_FEWEST, len(cohort) // _SHARE), _MOST, len(cohort))
            period = 1 if self._controller.growing else math.ceil(_SHARE * count / len(cohort))
            if self._delta is None or net.round % period:
                return None
            message, net.lr = {"behind": net.x - self._delta}, self._controller.lr
        rng = generator(net.dispatcher.trial.seed, Purpose.CURVATURE, net.round)
        asked = np.sort(rng.choice(cohort, min(count, len(cohort)), replace=False))
        routes = dict.fromkeys(_NUMBERS, Route((), "number", Mean(weighted=False)))
        routes["change"] = Route((len(net.x),), "probe", Mean(weighted=False))
        replies = net.ask(Task(secants, routes), asked, message, joins=True)
        if not (count := len(replies.clients)):
            self._record["unmeasured"] = 1
            return None
        mean = {name: replies.mean(name).item() for name in replies.channels if name in _NUMBERS}
        noise = mean.get("gradient_noise", math.nan)
        reading = Reading(mean["gradient"], mean["curvature"], signal, noise)
        if self._delta is None or count < 2 or not (squared := self._delta.norm().item() ** 2):
            return reading
        spread = mean["squared_change"] - replies.mean("change").norm().item() ** 2
        between = spread * count / (count - 1) - mean["change_noise"] / 2
        return reading._replace(between=between / squared, within=mean["change_noise"] / squared)

    def _outer_gain(self) -> float:
        """Returns by how much the outer step narrows the range of stable Δs, if it does."""
        outer, alpha = self._outer, self._outer.alpha or 1
        factors = {"lookahead": 1, "momentum": 1, "nesterov": 1 + 2 * outer.beta}
        damping = 1 if outer.optimizer == "lookahead" else 1 + outer.beta
        return max(1, alpha * factors.get(outer.optimizer, 0) / damping)


def controller_in(state: RunState) -> Controller | None:
    """Returns what `AutoStepSize.kept` laid out."""
    if not state.step_size:
        return None
    values: dict[str, Any] = {n: t.tolist() for n, t in state.step_size.items() if n != "delta"}
    values |= {name: int(values[name]) for name in ("losses", "blow_ups")}
    values["growing"] = bool(values["growing"])
    return Controller(estimate=Reading(*values.pop("estimate")), **values)
