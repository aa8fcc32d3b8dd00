"""The user's metrics: functions with a value for each example, and torchmetrics' metrics.

`evaluation.metrics` takes `module:name`, and records it as `test_name`.

- A function of (output, target) gets each batch and returns a value for each example. The record is
  their mean.
- A torchmetrics `Metric`, its class, or a function without arguments that makes one gets the output
  or its `logits`, and the target, on the CPU. It must compute one number.
- A metric from `torchmetrics.classification`, or a wrapper of one, gets probabilities and labels
  with a row for each position. A `Binary…` metric gets those of class 1. An exact match or a
  `samplewise` metric gets whole examples, and the record is their mean.

A torchmetrics metric whose states are all sums is added up across workers. Any other is given the
split's batches in one place, so they must fit in memory. It is `null` where torchmetrics warns of
no positive or negative samples, where its `compute` raises a `ValueError`, and where a binary
recall, precision, specificity, predictive value, F-score or Matthews correlation is 0/0. Other
cases keep torchmetrics' conventions.
"""

import inspect
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from auxfed_client.model import losses
from auxfed_client.model.metrics.base import Metric, Scored, Statistics
from auxfed_client.model.metrics.means import Mean, weighted
from auxfed_client.model.metrics.predictions import SKIPPED
from auxfed_client.trees import leaves, map_tensors
from auxfed_common.errors import InputError, user_errors
from auxfed_common.usercode import Reference

_UNDEFINED = re.compile("No (positive|negative) samples")
"""torchmetrics warns of these, and gives 0."""
_OF_RANKS = re.compile("AUROC|AveragePrecision")
_OF_ERRORS = re.compile("Error|R2Score|ExplainedVariance|Concordance|Deviance|Minkowski")
"""The metrics of regression that need outputs on the targets' scale. A correlation doesn't."""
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

    def update(self, batch: Scored) -> Statistics:
        values = torch.as_tensor(self._function(batch.output, batch.targets))
        examples = len(batch.weights)
        rows = [(*t.shape[:1],) for t in leaves(batch.targets) if isinstance(t, Tensor)]
        if values.shape[:1] not in [(examples,), *rows] or values.shape[1:] not in ((), (1,)):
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
        states = metric.metric_state
        self._names = _classifier_names(metric)
        wrapped = next(filter(_classifier_names, metric.modules()), None)
        self._classifier = _classifier_names(wrapped)
        """The torchmetrics classes of the classifier that it is, or that it wraps."""
        kind = type(metric)
        if self._classifier:
            self.reads = "classes"
        elif kind.__module__.startswith("torchmetrics.regression"):
            self.reads = "numbers" if _OF_ERRORS.search(kind.__name__) else None
        samplewise = getattr(wrapped, "multidim_average", "") == "samplewise"
        self._of_examples = samplewise or any(n.endswith("ExactMatch") for n in self._classifier)
        self._ignored = getattr(wrapped, "ignore_index", None)
        self._samplewise = samplewise
        self._adds = bool(states) and not (metric.full_state_update or [*metric.children()])
        for name, state in states.items():
            summed = isinstance(state, Tensor) and metric._reductions[name] is dim_zero_sum
            self._adds = self._adds and summed and not state.any()
        self._zeros = [state.clone() for state in states.values() if self._adds]

    def update(self, batch: Scored) -> Statistics:
        arguments = self._classified(batch) if self._classifier else _alike(batch)
        if self._classifier and not len(arguments[0]):  # torchmetrics refuses an empty batch
            return Statistics(tuple(map(_summand, self._zeros)))
        if not self._adds:
            return Statistics(kept=(arguments,))
        self._metric.reset()
        with user_errors("by a metric's update"):
            self._metric.update(*arguments)
        return Statistics(tuple(map(_summand, self._metric.metric_state.values())))

    def compute(self, stats: Statistics) -> float:
        metric = self._metric
        metric.reset()
        if not (stats.sums or stats.kept):
            return math.nan
        with user_errors("by a metric"), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for name, state in zip(metric.metric_state, stats.sums, strict=False):
                setattr(metric, name, state.clone())
            for arguments in stats.kept:
                metric.update(*map_tensors(Tensor.clone, arguments))
            try:
                value = metric.compute()
            except ValueError:  # too few examples, as R2Score says
                return math.nan
        if self._samplewise and isinstance(value, Tensor) and value.ndim == 1:
            return value.double().mean().item()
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

    def _classified(self, batch: Scored) -> tuple[Tensor, Tensor]:
        """Returns probabilities, since torchmetrics guesses anew in each batch if it has logits.

        A metric of the likeliest class, or of the outputs' order, needs no `evaluation.outputs`.
        """
        found, names = batch.predictions, self._classifier
        binary, two = names[0].startswith("Binary"), found.scores.shape[1] == 2
        ranks = _OF_RANKS.search(names[0]) and getattr(self._metric, "thresholds", 0) is None
        decides = any(name.endswith(("StatScores", "ConfusionMatrix")) for name in names)
        decides = decides or names[0].endswith("ExactMatch")
        halves = not binary or getattr(self._metric, "threshold", None) == 0.5
        if (ranks and (two or not found.exclusive)) or (decides and halves and found.exclusive):
            found = found._replace(kind=found.kind or "logits")
        found = found if self._of_examples else found.labelled()
        chances, labels = found.log_probabilities().exp().clamp(0, 1).cpu(), found.labels.cpu()
        if (labels == SKIPPED).any():
            if self._ignored is None:
                raise InputError("the loss ignores some labels, so give the metric an ignore_index")
            labels = labels.where(labels != SKIPPED, self._ignored)
        if self._of_examples:  # as [examples, classes, positions]
            chances, labels = (
                each.unflatten(0, (len(batch.weights), -1)).movedim(1, -1)
                for each in (chances, labels)
            )
        if binary and found.exclusive and two:
            return chances[:, 1], labels
        return chances.squeeze(1), labels if found.exclusive else labels.squeeze(1)


def _classifier_names(metric: object) -> list[str]:
    kinds = type(metric).__mro__
    return [k.__name__ for k in kinds if k.__module__.startswith("torchmetrics.classification")]


def _summand(state: Tensor) -> Tensor:
    return state.double() if state.is_floating_point() else state.clone()


def _alike(batch: Scored) -> tuple[Any, Any]:
    """Returns the output and the targets on the CPU. [B, 1] against [B] becomes [B]."""
    output, targets = map_tensors(Tensor.cpu, (losses.unwrapped(batch.output), batch.targets))
    if isinstance(output, Tensor) and isinstance(targets, Tensor):
        output = losses.logits(output)
        output = output.view_as(targets) if output.shape == (*targets.shape, 1) else output
    return output, targets
