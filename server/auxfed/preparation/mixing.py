"""The MixUp and CutMix that `data.augment` asks for, fitted to the data and the loss."""

from typing import Annotated

import torch
from pydantic import Field
from torch import nn

from auxfed.config.experiment import Experiment
from auxfed.config.messages import section
from auxfed.preparation.fitting import Fitted
from auxfed_client.data.mixing import Mixing
from auxfed_client.model.criterion import Criterion, LossRecipe
from auxfed_common.errors import InputError
from auxfed_common.settings.base import Positive, Settings
from auxfed_common.settings.problem import MIXERS


class _Arguments(Settings):
    alpha: Positive = 1.0
    num_classes: Annotated[int, Field(ge=2, le=10**6)] | None = None


def build_mixing(experiment: Experiment, loss: LossRecipe, fitted: Fitted) -> Mixing | None:
    """Returns the mixing, if there is any, and refuses it where it would have no meaning."""
    transforms, data = experiment.data.transforms, fitted.data
    given = {n: section(f"data.augment.{n}", _Arguments, a) for n, a in transforms if n in MIXERS}
    if not given:
        return None
    form, names = data.train.form, " and ".join(given)
    inputs, targets = data.train.take(torch.zeros(1, dtype=torch.int64))
    criterion = Criterion(loss, form, fitted.recipe.dtype, torch.device("cpu"))
    needs = {
        "to be last, once each, after the transforms of single examples": all(
            name not in MIXERS for name, _ in transforms[: -len(given)]
        ),
        "inputs that are quantities, and not indices or codes": (
            fitted.scaling(inputs).is_floating_point() and not data.encoding.unscaled
        ),
        "images of channels × height × width": "CutMix" not in given or inputs.ndim == 4,
        "a label or a vector as each target": form.labelled
        and targets.ndim <= 2
        and not data.by_position,
        "a loss that is given the targets, and not loss: model": loss.built_in != "model",
        "equal weights, and not helper.method: kmeans": not experiment.helper.is_weighted,
    }
    for need in (need for need, is_met in needs.items() if not is_met):
        raise InputError(f"data.augment: {names} need{'s' * (len(given) == 1)} {need}")
    classes = None
    are_numbers = criterion.is_binary or loss.built_in == "mse" or targets.is_floating_point()
    if targets.ndim == 1 and not are_numbers:
        is_usual = type(criterion.function) is nn.CrossEntropyLoss and criterion.ignored < 0
        if criterion.is_torchs and not is_usual:
            raise InputError(
                f"data.augment: under {names} the targets are probabilities, which this "
                f"{type(criterion.function).__name__} can't take. Use loss: cross_entropy"
            )
        counts = [each.num_classes for each in given.values()]
        if not (classes := next(filter(None, [*counts, len(data.classes or ())]), None)):
            raise InputError(
                f"data.augment: under this loss, give {names} a num_classes to make the labels "
                "one-hot, or make the targets floats to mix them as they are"
            )
        if not 0 <= (labels := data.train.all_targets()).min() <= labels.max() < classes:
            raise InputError(f"data.augment: {names}: the labels must be from 0 to {classes - 1}")
    return Mixing({name: each.alpha for name, each in given.items()}, classes)
