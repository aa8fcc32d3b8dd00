"""Refuses examples that the settings, the model or the loss would misread."""

import numpy as np
from torch import Tensor, nn

from auxfed.config.experiment import Experiment
from auxfed.preparation import model as modelling
from auxfed_client.data import labels
from auxfed_client.data.batches import Batch
from auxfed_client.data.examples import Data
from auxfed_client.data.readers import Readers
from auxfed_client.data.sampling import Sampler
from auxfed_client.model.criterion import Criterion, is_causal
from auxfed_client.model.losses import unwrapped
from auxfed_common.errors import InputError

MAX_STEPS, MAX_EXAMPLES = 10_000_000, 250_000_000
"""For one client in one round. Its batches are drawn before its first step."""


def check_round_size(sampler: Sampler, held: int) -> None:
    """Refuses local steps too many to draw for the largest client, which has `held` examples."""
    examples, steps = (int(total[0]) for total in sampler.totals(np.array([held])))
    if steps > MAX_STEPS or examples > MAX_EXAMPLES:
        raise InputError(
            f"local.{'epochs' if sampler.epochs else 'steps'}: a client would take {steps:,} steps "
            f"on {examples:,} examples in one round; the limits are {MAX_STEPS:,} and "
            f"{MAX_EXAMPLES:,}. Use more rounds instead"
        )


def check_factors(experiment: Experiment) -> None:
    """Refuses a factor of the steps that the run's type can't hold. Smaller ones only diverge."""
    local, outer, algorithm = experiment.local, experiment.outer, experiment.algorithm
    lr = local.nominal_lr * max(1, local.schedule.final)
    factors = {
        "local.lr": lr if local.optimizer in ("sgd", "rmsprop") else lr / (1 - local.betas[0]),
        "local.weight_decay": local.weight_decay * max(1, lr),
        "local.clip": local.clip or 0,
        "outer.alpha": (outer.alpha or 0) * max(1, outer.schedule.final),
    }
    if "mu" in algorithm.parameters():
        factors["algorithm.mu"] = algorithm.mu * max(1, lr)
    if outer.is_adaptive:
        factors["outer.tau"] = outer.tau * outer.tau
    limit = float(np.finfo(experiment.dtype).max)
    for key, factor in factors.items():
        if factor > limit:
            raise InputError(
                f"{key}: it makes a factor of {factor:.3g} in a step, and {experiment.dtype}'s "
                f"limit is {limit:.3g}"
            )


def check_inputs(experiment: Experiment, data: Data) -> None:
    if not all(split.form.plain_inputs for split in data.splits().values()):
        for key in ("normalize", "augment"):
            if getattr(experiment.data, key):
                raise InputError(
                    f"data.{key}: it needs inputs that are one tensor of one shape. For others, do "
                    "that in the dataset or in the collate function"
                )


def check_targets(criterion: Criterion, data: Data, batch: Batch) -> None:
    if batch.targets is None and criterion.built_in != "model":
        raise InputError(
            "data.label: the examples have no key named label or labels. Name the target, or set "
            "loss: model if the model needs none"
        )
    function = criterion.function
    for name, parameter in function.named_parameters() if isinstance(function, nn.Module) else ():
        if parameter.requires_grad:
            raise InputError(
                f"loss: its parameter {name} would never be trained. Freeze it, or move it into "
                "the model and set loss: model"
            )
    blind = criterion.built_in in ("mse", "binary_cross_entropy") or criterion.is_torchs
    skips = criterion.takes_classes or isinstance(function, nn.CTCLoss)
    if blind and not skips and any(split.form.padded_targets for split in data.splits().values()):
        raise InputError(
            "loss: the targets have unequal lengths, and this loss would count their padding. "
            "Give a loss of your own, and make each target (values, mask), with a bool mask"
        )


def check_labels(
    criterion: Criterion, module: nn.Module, data: Data, batch: Batch, readers: Readers
) -> None:
    """Refuses labels out of range. A model's own loss may skip some of a sequence's."""
    targets, own_loss = batch.targets, criterion.built_in == "model"
    if not isinstance(targets, Tensor) or not (criterion.takes_classes or own_loss):
        return
    output = modelling.try_output(module, batch.inputs)
    if own_loss and (targets.ndim > 1 or not hasattr(output, "logits")):
        return
    by_column = targets.ndim > 1 and getattr(unwrapped(output), "shape", None) == targets.shape
    if by_column and criterion.built_in == "cross_entropy" and data.train.form.labelled:
        readers.check_single_label(data)
    if (scores := modelling.count_scores(output, targets, criterion.class_axis) or 0) > 1:
        labels.check_range(data, scores, criterion.ignored)
    ids = batch.inputs.get("input_ids") if isinstance(batch.inputs, dict) else batch.inputs
    alike = isinstance(ids, Tensor) and ids.shape == targets.shape
    if alike and ((ids == targets) | (targets < 0)).all() and is_causal(module):
        raise InputError(
            "loss: the labels are the input tokens, which this model shifts only in its own loss. "
            "Set loss: model"
        )
