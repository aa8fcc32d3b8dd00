"""The user's metrics: functions with a value for each example, and torchmetrics' metrics."""

import inspect
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from auxfed_client.model import losses
from auxfed_client.model.criterion import Criterion
from auxfed_client.model.metrics.base import Metric, Scored, Tally
from auxfed_client.model.metrics.classes import Predictions
from auxfed_client.model.metrics.means import Mean, weighted
from auxfed_client.trees import leaves, map_tensors
from auxfed_common.errors import InputError, user_errors
from auxfed_common.usercode import Reference

_UNDEFINED = re.compile("No (positive|negative) samples")
"""torchmetrics warns of these, and gives 0."""
_DIVISORS = {
    "BinaryRecall": ("tp", "fn"),
    "BinaryPrecision": ("tp", "fp"),
    "BinarySpecificity": ("tn", "fp"),
    "BinaryNegativePredictiveValue": ("tn", "fn"),
    "BinaryFBetaScore": ("tp", "fp", "fn"),
}
"""The counts that these divide by. Where they are all 0, torchmetrics gives 0 without a word."""


def load_own(name: str) -> Metric:
    """Returns the metric that a `module:name` is, or makes."""
    found = Reference("evaluation.metrics", name).load()
    if not _is_torchmetric(found) and (_takes(found, 2) or not _takes(found, 0)):
        return _ByExample(found)
    if isinstance(found, type) or not _is_torchmetric(found):
        with user_errors(f"while making the metric {name}, which gets no arguments"):
            found = found()
    if not _is_torchmetric(found):
        raise InputError(
            f"evaluation.metrics: {name} must make one torchmetrics Metric, not a "
            f"{type(found).__name__}"
        )
    return _FromTorchmetrics(found.clone())  # type: ignore[attr-defined]


def _is_torchmetric(thing: object) -> bool:
    kind = thing if isinstance(thing, type) else type(thing)
    return any(base.__module__ == "torchmetrics.metric" for base in kind.__mro__)


def _takes(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except (TypeError, ValueError):
        return False
    return True


class _ByExample(Mean):
    higher_is_better, by_example = None, True

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def update(self, batch: Scored) -> Tally:
        values = torch.as_tensor(self._function(batch.output, batch.targets))
        examples = len(leaves(batch.targets)[0])
        if values.shape not in ((examples,), (examples, 1)):
            raise InputError(
                f"it must give one value per example, and gave shape {list(values.shape)} for "
                f'{examples} examples. Try reduction="none"'
            )
        return weighted(values.reshape(-1), batch.weights)


class _FromTorchmetrics(Metric):
    """One whose states are all sums adds them up. Any other is given the batches at the end."""

    def __init__(self, metric: Any) -> None:
        from torchmetrics.utilities.data import dim_zero_sum

        metric.reset()
        self._metric, self.higher_is_better = metric, metric.higher_is_better
        states, kinds = metric.metric_state, type(metric).__mro__
        theirs = [k.__name__ for k in kinds if k.__module__.startswith("torchmetrics.classif")]
        self._classifies = bool(theirs)
        self._binary = bool(theirs) and theirs[0].startswith("Binary")
        samplewise = getattr(metric, "multidim_average", "") == "samplewise"
        if "MulticlassExactMatch" in theirs or (theirs and samplewise):
            raise InputError(
                f"evaluation.metrics: {theirs[0]} is of whole examples, and would get a row for "
                "each position. Write it as a function of (output, target)"
            )
        self._names = theirs
        self._adds = bool(states) and not (metric.full_state_update or [*metric.children()])
        for name, state in states.items():
            summed = isinstance(state, Tensor) and metric._reductions[name] is dim_zero_sum
            self._adds = self._adds and summed and not state.any()

    def watches(self, criterion: Criterion) -> bool:
        return self._classifies and criterion.built_in == "model"

    def update(self, batch: Scored) -> Tally:
        arguments = self._probabilities(batch) if self._classifies else _alike(batch)
        if not self._adds:
            return Tally(kept=(arguments,))
        self._metric.reset()
        with user_errors("by a metric's update"):
            self._metric.update(*arguments)
        states = self._metric.metric_state.values()
        return Tally(tuple(s.double() if s.is_floating_point() else s.clone() for s in states))

    def compute(self, tally: Tally) -> float:
        metric = self._metric
        metric.reset()
        with user_errors("by a metric"), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for name, state in zip(metric.metric_state, tally.sums, strict=False):
                setattr(metric, name, state.clone())
            for arguments in tally.kept:
                metric.update(*map_tensors(Tensor.clone, arguments))
            try:
                value = metric.compute()
            except ValueError:  # too few examples, as R2Score says
                return math.nan
        if not isinstance(value, Tensor | float | int) or torch.as_tensor(value).numel() != 1:
            kind = type(metric).__name__
            raise InputError(f"evaluation.metrics: {kind} must compute one number, not {value}")
        warned = any(_UNDEFINED.search(str(w.message)) for w in caught)
        return math.nan if warned or self._divides_by_zero() else float(value)

    def _divides_by_zero(self) -> bool:
        state = self._metric.metric_state
        if "BinaryMatthewsCorrCoef" in self._names:
            return not state["confmat"].sum(1).all()
        divisors = (_DIVISORS[name] for name in self._names if name in _DIVISORS)
        return any(not any(state[count].any() for count in counts) for counts in divisors)

    def _probabilities(self, batch: Scored) -> tuple[Tensor, Tensor]:
        """Returns probabilities, since torchmetrics guesses anew in each batch if it has logits."""
        logits, labels = found = Predictions.of(batch)
        chances = logits.double().softmax(1) if found.exclusive else logits.double().sigmoid()
        if self._binary and found.exclusive and chances.shape[1] == 2:
            return chances[:, 1], labels
        return chances.squeeze(1), labels if found.exclusive else labels.squeeze(1)


def _alike(batch: Scored) -> tuple[Any, Any]:
    """Returns the output and the targets on the CPU. [B, 1] against [B] becomes [B]."""
    output, targets = map_tensors(Tensor.cpu, (losses.unwrapped(batch.output), batch.targets))
    if isinstance(output, Tensor) and isinstance(targets, Tensor):
        output = losses.logits(output)
        output = output.view_as(targets) if output.shape == (*targets.shape, 1) else output
    return output, targets
