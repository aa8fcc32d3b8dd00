"""Fits the data, the model and the loss to each other, and refuses those that can't fit."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from auxfed.config.experiment import Experiment
from auxfed.preparation import data as preparing
from auxfed.preparation import model as modelling
from auxfed.preparation.data import Objects
from auxfed.preparation.watching import Cost, looks_up
from auxfed_client.batches import Batch
from auxfed_client.criterion import Criterion, NoLoss
from auxfed_client.data import labels
from auxfed_client.data.augment import build_augment
from auxfed_client.data.examples import Data
from auxfed_client.data.scaling import Scaling
from auxfed_client.engines.traits import Traits
from auxfed_client.errors import InputError, UserCodeError, blame
from auxfed_client.feed import Feed
from auxfed_client.learner import Learner
from auxfed_client.models import BuiltIn
from auxfed_client.network import Network
from auxfed_client.partition import Partition
from auxfed_client.purity import Scratch, untouched
from auxfed_client.randomness import seed_globals
from auxfed_client.recipe import ModelRecipe, is_lazy
from auxfed_client.sampling import Plan

_CPU = torch.device("cpu")
_EXAMPLES = 6


@dataclass(frozen=True)
class Fitted:
    data: Data
    partition: Partition
    scaling: Scaling
    recipe: ModelRecipe
    network: Network
    traits: Traits
    """Those that a pass in evaluation mode shows."""
    classifies: bool


def fit(experiment: Experiment, objects: Objects, data: Data) -> Fitted:
    """The user's model decides how the data is read; the data decides a built-in model's size."""
    dtype, seed = getattr(torch, experiment.dtype), experiment.seed
    factory, outputs = modelling.own_factory(experiment.model, objects.model), None
    scaling = Scaling(dtype)
    if factory:
        recipe, network, scaling, outputs = _own_model(experiment, objects, factory, data)
    data, partition = preparing.deal(experiment, objects, data, outputs)
    _check_inputs(experiment, data)
    if experiment.data.normalize:
        scaling = scaling.fitted(data.train, seed)
    data = preparing.collated(experiment, objects, data)
    criterion = Criterion(objects.loss_recipe(experiment), data.train.form.target_key, dtype, _CPU)
    client, batch = _few_examples(experiment, data, partition, scaling)
    _check_targets(criterion, data, batch)
    if not factory:
        recipe = ModelRecipe(_built_in(experiment, criterion, data, batch), seed, dtype)
        network = modelling.as_network(recipe.build(), experiment.model.weights, recipe)

    learner = Learner(network, criterion, experiment.execution.precision, Scratch())
    if criterion.takes_classes:
        output = modelling.try_output(network.module, batch.inputs)
        if (scores := modelling.count_scores(output, batch.targets) or 0) > 1:
            labels.check_range(data, scores, criterion.ignored)
    try:
        with blame(f"on client {client}, in a trial before round 1"):
            traits, output = _evaluate(learner, batch)
    except UserCodeError as error:
        if factory or not criterion.built_in:
            raise
        raise InputError(
            f"model.name: {experiment.model.name} doesn't fit examples of shape "
            f"{list(batch.inputs.shape[1:])} and their targets: {str(error).splitlines()[-2]}"
        ) from None
    classifies = modelling.classifies(criterion, output, batch.targets)
    return Fitted(data, partition, scaling, recipe, network, traits, classifies)


def _own_model(
    experiment: Experiment, objects: Objects, factory: Any, data: Data
) -> tuple[ModelRecipe, Network, Scaling, int | None]:
    """Also returns how the model takes its inputs, and how many classes it scores."""
    recipe = ModelRecipe(factory, experiment.seed, getattr(torch, experiment.dtype))
    seed_globals(0)
    first = preparing.collated(experiment, objects, Data(data.train.select(np.zeros(2, int))))
    inputs, targets = first.train.take(torch.arange(2))
    module = recipe.build()
    lazy = is_lazy(module)
    indices = modelling.has_embedding(module) or preparing.from_code(experiment, objects)
    scaling = Scaling(recipe.dtype, keep_integers=indices)
    if isinstance(inputs, Tensor) and inputs.dtype == torch.uint8 and looks_up(module, inputs):
        scaling = replace(scaling, keep_integers=True, keep_bytes=True)
    if lazy:
        module = recipe.build(scaling(inputs))
    network = modelling.as_network(module, experiment.model.weights, recipe)
    recipe = modelling.settle_frozen_type(network, recipe, scaling(inputs))
    output = modelling.try_output(module, scaling(inputs))
    return recipe, network, scaling, modelling.count_scores(output, targets)


def _built_in(experiment: Experiment, criterion: Criterion, data: Data, batch: Batch) -> BuiltIn:
    form, name = data.train.form, experiment.model.name
    if form.padded_inputs or not (isinstance(batch.inputs, Tensor) and form.labelled):
        raise InputError(
            f"model.name: {name} needs one input tensor and one target, each of a fixed shape. "
            "For other examples, give a model of your own"
        )
    if criterion.built_in == "model":
        raise InputError(
            f"loss: model is for a model that returns its own loss, and {name} doesn't"
        )
    by_class = criterion.takes_classes or not (criterion.built_in or criterion.is_torchs)
    outputs = labels.count_outputs(data, by_class)
    return BuiltIn(name, tuple(batch.inputs.shape[1:]), outputs, experiment.model.args)


def _check_inputs(experiment: Experiment, data: Data) -> None:
    if not all(split.form.plain_inputs for split in data.splits().values()):
        for key in ("normalize", "augment"):
            if getattr(experiment.data, key):
                raise InputError(
                    f"data.{key}: it needs inputs that are one tensor of one shape. For others, do "
                    "that in the dataset or in the collate function"
                )


def _check_targets(criterion: Criterion, data: Data, batch: Batch) -> None:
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
            "Give a loss of your own, and make each target (values, mask)"
        )


def _few_examples(
    experiment: Experiment, data: Data, partition: Partition, scaling: Scaling
) -> tuple[int, Batch]:
    """The largest client, and a few of its examples as training would see them."""
    client = int(partition.sizes.argmax())
    rows = partition.rows(client)
    rows = rows[np.unique(np.linspace(0, len(rows) - 1, _EXAMPLES).astype(int))]
    rows = np.resize(rows, max(2, len(rows)))
    seed_globals(0)
    feed = Feed(data.train, scaling, build_augment(experiment.data.augment), _CPU)
    return client, next(feed.steps(Plan.of([(rows, [len(rows)])], [0]))).batch(0)


@torch.no_grad()
def _evaluate(learner: Learner, batch: Batch, in_training_mode: bool = False) -> tuple[Traits, Any]:
    module = learner.network.module
    learner.eval(in_training_mode)
    try:
        with untouched(module, learner.criterion.function), Cost(module) as cost:
            output, losses = learner.losses(batch)
    except NoLoss:
        if in_training_mode:
            raise
        return _evaluate(learner, batch, in_training_mode=True)
    return Traits(
        work=cost.work // len(batch),
        activations=max(1, cost.activations // len(batch)),
        per_example=losses.ndim > 0,
        scores_in_training_mode=in_training_mode,
    ), output
