"""Fits the data, the model and the loss to each other, and tries them on a few examples."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aux_opt import Algorithm
from auxfed.config.experiment import Experiment
from auxfed.preparation import checks, fingerprint, text
from auxfed.preparation import data as preparing
from auxfed.preparation import model as modelling
from auxfed.preparation.data import Division, Objects
from auxfed.preparation.first_pass import first_pass
from auxfed.preparation.inspection import looks_up
from auxfed.privacy import public_statistics
from auxfed_client.data import labels
from auxfed_client.data.augment import build_augment
from auxfed_client.data.batches import Batch
from auxfed_client.data.choices import Choices
from auxfed_client.data.examples import Data, Encoding
from auxfed_client.data.names import described
from auxfed_client.data.partition import Partition
from auxfed_client.data.sampling import BatchIndices
from auxfed_client.data.scaling import Scaling
from auxfed_client.data.stored import StoredData
from auxfed_client.model.built_in import BuiltIn
from auxfed_client.model.criterion import Criterion
from auxfed_client.model.info import ModelInfo
from auxfed_client.model.learner import Learner
from auxfed_client.model.losses import class_axes, unwrapped
from auxfed_client.model.network import Network
from auxfed_client.model.purity import Scratch
from auxfed_client.model.recipe import ModelRecipe, is_lazy
from auxfed_client.randomness import seed_globals
from auxfed_client.workers.feed import Feed
from auxfed_common.errors import InputError, UserCodeError, advised, user_errors
from auxfed_common.settings.problem import Moments

_CPU = torch.device("cpu")
_EXAMPLES = 6
_LARGE_EXAMPLE, _LARGE_SEQUENCE = 2**20, 2**12
"""In activations: of any model, and of one with an embedding."""


@dataclass(frozen=True)
class Fitted:
    """Data, a model and a loss that work together."""

    data: Data
    partition: Partition
    scaling: Scaling
    recipe: ModelRecipe
    network: Network
    info: ModelInfo
    """Those that a pass in evaluation mode shows."""
    classifies: bool
    stored: StoredData
    as_read: str | None = None
    """A fingerprint of the data before any seed divided it."""


def fit(
    experiment: Experiment,
    objects: Objects,
    algorithm: Algorithm,
    data: Data | None,
    stored: StoredData | None,
) -> tuple[Experiment, Fitted]:
    """Returns the experiment with the defaults that depend on the data, and its fitted parts.

    `data` spares reading the source again. `stored` is what a run that goes on has kept.
    """
    stored = stored or StoredData()
    if data is None or stored.readers.name or stored.encoding not in (Encoding(), data.encoding):
        data = preparing.read(experiment, objects, stored)
    data = preparing.assigned(experiment, data, stored)
    experiment = preparing.with_data_defaults(experiment, objects, data, algorithm)
    fitted = _fit_targets(experiment, objects, data, stored, algorithm.public_fraction)
    as_read = fingerprint.of_reading(experiment, data, is_given=objects.train is not None)
    return experiment, replace(fitted, as_read=as_read)


def with_split_probe(experiment: Experiment, objects: Objects, fitted: Fitted) -> Experiment:
    """Chooses to split the probes of a language model or a large one, where that is exact."""
    local, module = experiment.local, fitted.network.module
    if local.split_probe is not None:
        return experiment
    is_mean = objects.loss_recipe(experiment).built_in or fitted.data.packed
    least = _LARGE_SEQUENCE if modelling.has_embedding(module) else _LARGE_EXAMPLE
    is_large = fitted.info.activations > least
    splits = is_mean and (is_large or fitted.data.packed) and not modelling.needs_pairs(module)
    return experiment.override({"local.split_probe": bool(splits)})


def _fit_targets(
    experiment: Experiment, objects: Objects, data: Data, stored: StoredData, public: float
) -> Fitted:
    """Fits them. A target that is a tuple becomes one tensor, if the loss takes it only so."""
    try:
        with advised(data.advice):
            return _fit(experiment, objects, data, stored, public)
    except (InputError, UserCodeError):
        if data.train.form.stackable:
            with suppress(InputError, UserCodeError):
                stacked = preparing.read(experiment, objects, stored, stack_targets=True)
                stacked = preparing.assigned(experiment, stacked, stored)
                return _fit(experiment, objects, stacked, stored, public)
        raise


def _fit(
    experiment: Experiment, objects: Objects, source: Data, stored: StoredData, public: float
) -> Fitted:
    """Reads the data as the user's model takes it, or sizes a built-in model from the data."""
    dtype, seed = getattr(torch, experiment.dtype), experiment.seed
    factory, outputs = modelling.own_factory(experiment.model, objects.model), None
    factory = factory or text.built_in_factory(experiment, source)
    scaling, private = Scaling(dtype), preparing.is_private(experiment, stored)
    if factory:
        recipe, network, scaling, outputs = _own_model(
            experiment, objects, factory, source, private
        )
        criterion = Criterion(objects.loss_recipe(experiment), source.train.form, dtype, _CPU)
        source = text.aligned(experiment, source, network.module, criterion)
    division = Division(experiment, objects, stored, Choices(stored.choices), public)
    data, partition = division.partitioned(source, outputs)
    checks.check_inputs(experiment, data)
    if experiment.data.normalize:
        scaling = _standardised(scaling, data, division)
    data = preparing.collated(experiment, objects, data)
    criterion = Criterion(objects.loss_recipe(experiment), data.train.form, dtype, _CPU)
    client, batch = _few_examples(experiment, data, partition, scaling)
    checks.check_targets(criterion, data, batch)
    if private and (check := _label_check(experiment, objects, criterion, data, bool(factory))):
        check(experiment, source, data, partition)
    if not factory:
        recipe = ModelRecipe(
            _built_in(experiment, criterion, data, batch), seed, dtype, lora=experiment.lora
        )
        network = modelling.as_network(recipe.build(), experiment.model.weights, recipe)

    learner = Learner(network, criterion, experiment.execution.precision, Scratch())
    if data.packed and outputs is None:
        criterion.class_axis = 2  # as language models have it
    elif not data.train.form.stacked:
        criterion.class_axis = _class_axis(network.module, data, scaling)
    checks.check_labels(criterion, network.module, data, batch, stored.readers)
    try:
        with user_errors(f"on client {described(client, data.names)}, in the preflight"):
            info, classifies = first_pass(learner, batch)
    except UserCodeError as error:
        if factory or not criterion.built_in:
            raise
        raise InputError(
            f"model.name: {experiment.model.name} doesn't fit examples of shape "
            f"{list(batch.inputs.shape[1:])} and their targets: {str(error).splitlines()[-2]}"
        ) from None
    info = replace(info, tokens=text.tokens_per_example(data, network.module, batch))
    stored = replace(stored, encoding=data.encoding, choices=division.choices.made)
    return Fitted(data, partition, scaling, recipe, network, info, classifies, stored)


def _standardised(scaling: Scaling, data: Data, division: Division) -> Scaling:
    """Takes the mean and deviation from the settings, a stored run, or the training examples."""
    experiment, made, unscaled = division.experiment, division.choices.made, data.encoding.unscaled
    private = preparing.is_private(experiment, division.stored)
    if private or isinstance(experiment.data.normalize, dict):
        built_in = preparing.is_built_in(experiment, division.objects)
        return scaling.given(public_statistics.moments(experiment, built_in), data.train, unscaled)
    if "mean" in made:
        kept: Moments = {"mean": made["mean"].tolist(), "std": made["std"].tolist()}
        return scaling.given(kept, data.train, unscaled)
    scaling = scaling.fitted(data.train, experiment.seed, unscaled)
    if moments := scaling.moments:
        made["mean"], made["std"] = (each.flatten().numpy() for each in moments)
    return scaling


def _label_check(
    experiment: Experiment, objects: Objects, criterion: Criterion, data: Data, own_model: bool
) -> Callable[[Experiment, Data, Data, Partition], None] | None:
    """Returns privacy's check, where the labels decide their numbers or a model's outputs."""
    if data.classes_are_given or preparing.is_built_in(experiment, objects):
        return None
    if data.classes is not None:
        return public_statistics.check_classes
    if own_model or "outputs" in experiment.model.args or not data.train.form.labelled:
        return None
    targets = data.train.all_targets()
    if not _by_class(criterion) or targets.ndim != 1:
        return None
    if not targets.is_floating_point():
        return public_statistics.check_classes
    # Elsewhere the labels are floats as soon as one cell or one client's file is.
    typed = preparing.from_code(experiment, objects) or experiment.data.source == "libsvm"
    return None if typed and not data.has_columns else public_statistics.check_quantities


def _by_class(criterion: Criterion) -> bool:
    """Returns whether the loss may want an output for each class."""
    return criterion.takes_classes or not (criterion.built_in or criterion.is_torchs)


def own_outputs(experiment: Experiment, objects: Objects, data: Data) -> int | None:
    """Returns how many classes the user's own model scores, which decides how they are numbered."""
    factory = modelling.own_factory(experiment.model, objects.model)
    return _own_model(experiment, objects, factory, data, False)[3] if factory else None


def _own_model(
    experiment: Experiment, objects: Objects, factory: Any, data: Data, private: bool
) -> tuple[ModelRecipe, Network, Scaling, int | None]:
    """Builds the user's model, and finds how it takes its inputs and how many classes it scores."""
    recipe = ModelRecipe(
        factory,
        experiment.seed,
        getattr(torch, experiment.dtype),
        private=private,
        lora=experiment.lora,
    )
    seed_globals(0)
    first = preparing.collated(experiment, objects, Data(data.train.select(np.zeros(2, int))))
    inputs, targets = first.train.take(torch.arange(2))
    if data.encoding.filled_cells:  # they are filled only once the training examples are known
        inputs = inputs.nan_to_num()
    module = recipe.build()
    lazy = is_lazy(module)
    indices = modelling.has_embedding(module) or preparing.from_code(experiment, objects)
    indices |= data.packed is not None
    are_codes = bool(data.encoding.unscaled) or not data.train.form.plain_inputs
    scaling = Scaling(recipe.dtype, keep_integers=indices or are_codes)
    if isinstance(inputs, Tensor) and inputs.dtype == torch.uint8 and looks_up(module, inputs):
        scaling = replace(scaling, keep_integers=True, keep_bytes=True)
    if lazy:
        module = recipe.build(scaling(inputs))
    network = modelling.as_network(module, experiment.model.weights, recipe)
    recipe = modelling.settle_frozen_type(network, recipe, scaling(inputs))
    output = modelling.try_output(module, scaling(inputs))
    if objects.loss_recipe(experiment).built_in == "model" and unwrapped(output) is output:
        return recipe, network, scaling, None  # without logits, it needn't be a classifier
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
    outputs = labels.count_outputs(data, _by_class(criterion))
    return BuiltIn(name, tuple(batch.inputs.shape[1:]), outputs, experiment.model.args)


def _class_axis(module: nn.Module, data: Data, scaling: Scaling) -> int | None:
    """Looks for an example whose length isn't the number of classes."""
    feed = Feed(data.train, scaling, None, _CPU)
    for row in torch.linspace(0, len(data.train) - 1, 4 * _EXAMPLES).long():
        inputs, targets = feed.plain(row[None])
        scores = unwrapped(modelling.try_output(module, inputs))
        if not (isinstance(scores, Tensor) and isinstance(targets, Tensor)):
            break
        if len(axes := class_axes(scores, targets)) < 2:
            return axes[0] if axes else None
    return None


def _few_examples(
    experiment: Experiment, data: Data, partition: Partition, scaling: Scaling
) -> tuple[int, Batch]:
    """Returns the largest client, and a few of its examples as training would see them."""
    client = int(partition.sizes.argmax())
    indices = partition.indices(client)
    indices = indices[np.unique(np.linspace(0, len(indices) - 1, _EXAMPLES).astype(int))]
    indices = np.resize(indices, max(2, len(indices)))
    seed_globals(0)
    feed = Feed(data.train, scaling, build_augment(experiment.data), _CPU)
    return client, next(feed.steps(BatchIndices.of([(indices, [len(indices)])], [0]))).batch(0)
