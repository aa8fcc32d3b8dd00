"""What a model's outputs are: logits, probabilities or their logarithms, and along which axis.

The kind of output is known for a built-in model, and for a loss that is built in or hands the
output to one of torch's cross-entropies or to `kl_div`. Otherwise, as with a Dice loss, these
metrics ask for `evaluation.outputs`:

- With one output for each target: `accuracy`, `f1`, `iou` and `balanced_accuracy`, which count an
  output as positive where its probability is above ½.
- With three or more classes: `auroc` and `average_precision`.
- A torchmetrics classifier that needs more than the likeliest class or the order of the outputs.

They also ask, as `perplexity` does, if the model ends in a sigmoid or a softmax and the loss takes
that for logits. A value that contradicts the model or the loss is refused.
"""

import torch
from torch import Tensor, nn

from auxfed.evaluation.tried_batch import TriedBatch
from auxfed_client.model.info import Meaning
from auxfed_client.model.metrics.calls import LossCalls
from auxfed_client.model.metrics.predictions import THRESHOLDS
from auxfed_common.errors import InputError

_REGRESSIONS = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_LEVELS = (0.23, 0.41, 0.67)
"""Outputs that are valid as any kind that a loss checks, and that no other function would give."""


def meaning_of(tried: TriedBatch, given: str | None, built_in_model: bool) -> Meaning:
    """Returns what is known of the outputs. `given`, the setting, may not contradict it."""
    scores = tried.scores
    if scores is None:
        return Meaning(outputs=given)
    made_up = scores.new_tensor(_LEVELS)[torch.randint(3, scores.shape, generator=_generator())]
    taken, soft_labels = _taken_as(tried, made_up)
    ending, axis = tried.ending(scores), _softmax_axis(tried, scores, made_up)
    # A softmax takes no notice of the constant by which logits and their log_softmax differ.
    alike = axis is not None and {taken, ending} == {"logits", "log_probabilities"}
    twice = bool(taken and ending and taken != ending and not alike)
    if built_in_model and not taken and (axis is not None or _divides_at(tried, scores, "logits")):
        taken = "logits"
    if given:
        _check_given(tried, scores, given, taken, ending, axis)
    outputs = given or (None if twice else taken)
    return Meaning(outputs, axis, normalises_twice=twice, soft_labels=soft_labels)


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _taken_as(tried: TriedBatch, made_up: Tensor) -> tuple[str | None, bool]:
    """Returns what torch's losses take the output for, and whether only binary ones are called."""
    with LossCalls() as calls:
        tried.value(made_up)
    levels, kinds = made_up.new_tensor(_LEVELS), set()

    def are(values: Tensor, expected: Tensor) -> bool:
        return bool(values.numel() and ((values[..., None] - expected).abs() < 5e-3).any(-1).all())

    for kind, values in calls.inputs:
        if are(values, levels):
            kinds.add(kind)
        elif kind == "probabilities" and are(values, levels.sigmoid()):
            kinds.add("logits")
        elif kind != "probabilities" and calls.of_classes and are(values, levels.log()):
            kinds.add("probabilities")
    return kinds.pop() if len(kinds) == 1 else None, bool(calls.inputs and not calls.of_classes)


def _softmax_axis(tried: TriedBatch, scores: Tensor, made_up: Tensor) -> int | None:
    """Returns the axis along which the outputs add up to 1, or which the loss normalises."""
    axes = [axis for axis in sorted({1, scores.ndim - 1}) if 0 < axis < scores.ndim]
    axes = [axis for axis in axes if scores.shape[axis] > 1]
    if not axes or tried.criterion.is_binary:
        return None
    # Equal outputs, as a last layer of zeros gives, may add up to 1 by chance.
    for chances in (scores, scores.exp()) if scores.min() < scores.max() else ():
        for axis in axes:
            if chances.min() >= 0 and (chances.sum(axis) - 1).abs().max() < 1e-2:
                return axis
    slopes = tried.slopes(made_up)
    for axis in axes:
        unshifted = slopes.sum(axis).abs().sum() < 1e-2 * slopes.abs().sum()
        if unshifted or tried.softmaxes(made_up, axis):
            return axis
    return None


def _divides_at(tried: TriedBatch, scores: Tensor, kind: str) -> bool:
    """Returns whether the loss lets negatives lie below the threshold of this kind of output.

    A squared error against targets of 0 and 1 doesn't, if the outputs are taken for logits.
    """
    targets = tried.batch.targets
    if not isinstance(targets, Tensor) or targets.numel() != scores.numel():
        return True
    start = torch.full_like(scores, THRESHOLDS[kind])
    lower = start - 0.2 * (targets == 0).reshape(scores.shape)
    before = tried.value(start)
    return not tried.value(lower) > before + 1e-4 * abs(before)


def _check_given(
    tried: TriedBatch,
    scores: Tensor,
    given: str,
    taken: str | None,
    ending: str | None,
    axis: int | None,
) -> None:
    criterion, reason = tried.criterion, None
    regresses = criterion.built_in == "mse" or type(criterion.function) in _REGRESSIONS
    if ending and given not in (ending, taken):
        reason = f"the model's last function gives {ending}"
    elif taken and given not in (ending, taken):
        reason = f"this model and loss have {taken}"
    elif given == "probabilities" and not regresses and (scores - 0.5).abs().max() > 0.51:
        reason = f"they range from {scores.min():.3g} to {scores.max():.3g}"
    elif given == "log_probabilities" and scores.max() > 0.01:
        reason = f"one is {scores.max():.3g}"
    elif not (taken or ending) and axis is None and not _divides_at(tried, scores, given):
        reason = (
            f"the loss keeps the outputs for negatives from falling below {THRESHOLDS[given]:g}"
        )
    if reason:
        raise InputError(
            f"evaluation.outputs: the outputs aren't {given}, since {reason}. Correct it"
        )
