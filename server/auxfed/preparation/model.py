"""Making an experiment's model, and seeing what it makes of a few examples."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from auxfed.preparation.pretrained import is_model_folder
from auxfed.preparation.weights import load_weights
from auxfed_client.model import losses
from auxfed_client.model.criterion import Criterion, call_model
from auxfed_client.model.frozen import NARROW
from auxfed_client.model.language import PRETRAINED, causal_lm
from auxfed_client.model.metrics.calls import LossCalls
from auxfed_client.model.network import Network
from auxfed_client.model.purity import untouched
from auxfed_client.model.recipe import Copies, ModelRecipe
from auxfed_client.trees import Tree, map_tensors
from auxfed_common.errors import InputError, suggestion
from auxfed_common.settings.base import is_reference
from auxfed_common.settings.problem import ModelSettings
from auxfed_common.usercode import Reference, check_arguments


def own_factory(settings: ModelSettings, given: Any) -> Callable[[], nn.Module] | None:
    """Returns what makes the user's own model, if they have one."""
    if isinstance(given, nn.Module):
        return Copies(given)
    if given is not None and not callable(given):
        raise InputError("model: expected an nn.Module, or a function that makes one")
    if given is None and is_reference(settings.name):
        return Reference("model.name", settings.name, settings.args)
    if given is None and settings.name.lower() == PRETRAINED:
        args: Any = (
            {"pretrained": f"{settings.weights}"} if is_model_folder(settings.weights) else {}
        )
        check_arguments("model", causal_lm, args | settings.args)
        return partial(causal_lm, **args | settings.args)
    return given  # type: ignore[no-any-return]


def as_network(module: nn.Module, weights: Path | None, recipe: ModelRecipe) -> Network:
    """Checks the model, and loads the weights that it is to start from."""
    if weights:
        load_weights(module, weights)
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and parameter.is_complex():
            raise InputError(f"model: {name} is complex. Store it with torch.view_as_real")
    for name, buffer in module.named_buffers():
        if buffer.layout != torch.strided:
            raise InputError(f"model: buffer {name} is sparse. Store it dense")
    network = Network(module)
    if not network.parameters:
        raise InputError("model: it has no trainable parameter")
    network.use_frozen(network.frozen(), recipe.widened)
    return network


def settle_frozen_type(network: Network, recipe: ModelRecipe, inputs: Tree) -> ModelRecipe:
    """Leaves frozen 16-bit weights as they are, if the model casts its own activations."""
    frozen = network.frozen()
    narrow = any(tensor.dtype in NARROW for tensor in frozen.values())
    if narrow and try_output(network.module, inputs) is None:
        network.use_frozen(frozen, None)
        recipe = replace(recipe, widens=try_output(network.module, inputs) is None)
        network.use_frozen(frozen, recipe.widened)
    return recipe


def matching(network: Network, patterns: Iterable[str], key: str) -> set[str]:
    """Returns every name of each trainable weight or buffer that a pattern matches by any."""
    module = network.module
    parameters = module.named_parameters(remove_duplicate=False)
    tensors = {name: parameter for name, parameter in parameters if parameter.requires_grad}
    named = tensors | dict(module.named_buffers(remove_duplicate=False))
    matched: set[int] = set()
    for pattern in patterns:
        found = {id(tensor) for name, tensor in named.items() if fnmatchcase(name, pattern)}
        if not found:
            layers = dict.fromkeys(f"{name.rpartition('.')[0]}.*" for name in named if "." in name)
            raise InputError(
                f"{key}: {pattern!r} matches no trainable weight or buffer. "
                + suggestion(pattern, layers or named)
            )
        matched |= found
    return {name for name, tensor in named.items() if id(tensor) in matched}


def has_embedding(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules())


def needs_pairs(module: nn.Module) -> bool:
    """Returns whether the model has BatchNorm, whose statistics need a batch of two."""
    return any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in module.modules())


@torch.no_grad()
def try_output(module: nn.Module, inputs: Tree) -> Any:
    """Returns the output in evaluation mode, or None. The preflight reports any failure."""
    try:
        with untouched(module):
            return call_model(module.eval(), map_tensors(Tensor.clone, inputs))
    except Exception:
        return None


def count_scores(output: Any, targets: Tree, class_axis: int | None = None) -> int | None:
    """Returns how many classes the output scores."""
    scores = losses.unwrapped(output)
    if not isinstance(scores, Tensor) or scores.ndim < 2:
        return None
    try:
        return losses.classes_second(scores, targets, class_axis).shape[1]
    except InputError:
        return scores.shape[1] if scores.ndim == 2 else None


def classifies(criterion: Criterion, output: Any, targets: Tree, calls: LossCalls) -> bool:
    """Returns whether the output has the shape of scores for the targets' classes."""
    if criterion.built_in in losses.BUILT_IN or criterion.is_binary:
        return criterion.built_in != "mse"
    scores = losses.unwrapped(output)
    if not (isinstance(scores, Tensor) and isinstance(targets, Tensor)):
        return False
    if criterion.takes_classes:
        return True
    if scores.numel() == targets.numel() and calls.binary:
        return True
    if targets.is_floating_point() and (targets.ndim < 3 or targets.shape[1] > 1):
        return False
    if criterion.built_in == "model" and targets.ndim > 1:  # it may shift its labels
        return False
    return scores.numel() > targets.numel()
