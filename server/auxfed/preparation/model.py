"""Making an experiment's model, and seeing what it makes of a few examples."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from auxfed_client.data.examples import digest_each
from auxfed_client.model import losses
from auxfed_client.model.criterion import Criterion, call_model
from auxfed_client.model.frozen import NARROW
from auxfed_client.model.language import PRETRAINED, causal_lm
from auxfed_client.model.metrics.calls import LossCalls
from auxfed_client.model.network import Network
from auxfed_client.model.purity import untouched
from auxfed_client.model.recipe import Copies, ModelRecipe
from auxfed_client.trees import Tree, map_tensors
from auxfed_common.errors import InputError, reading, suggestion
from auxfed_common.settings.base import is_reference
from auxfed_common.settings.problem import ModelSettings
from auxfed_common.usercode import Reference, check_arguments

LEFT_OUT = "frozen"
"""In the metadata of a file that leaves out the frozen weights: their fingerprint."""
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive, as torch.save writes",
    b"\x80": "a pickle",
    b"version h": "a Git LFS pointer, and not the file that it stands for",
}


def own_factory(settings: ModelSettings, given: Any) -> Callable[[], nn.Module] | None:
    """Returns what makes the user's own model, if they have one."""
    if isinstance(given, nn.Module):
        return Copies(given)
    if given is not None and not callable(given):
        raise InputError("model: expected an nn.Module, or a function that makes one")
    if given is None and is_reference(settings.name):
        return Reference("model.name", settings.name, settings.args)
    if given is None and settings.name.lower() == PRETRAINED:
        check_arguments("model", causal_lm, settings.args)
        return partial(causal_lm, **settings.args)  # type: ignore[arg-type]
    return given  # type: ignore[no-any-return]


def as_network(module: nn.Module, weights: Path | None, recipe: ModelRecipe) -> Network:
    """Checks the model, and loads the weights that it is to start from."""
    if weights:
        _load_weights(module, weights)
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


def _load_weights(module: nn.Module, path: Path) -> None:
    _check_is_safetensors(path)
    with reading(f"model.weights: {path}"):
        missing, unexpected = module.load_state_dict(saved := load_file(path), strict=False)
        with safe_open(path, "pt") as file:
            left_out = (file.metadata() or {}).get(LEFT_OUT)
    state = module.state_dict(keep_vars=True)
    loaded = {id(state[name]) for name in saved if name in state}  # tied weights are saved once
    missing = [name for name in missing if id(state[name]) not in loaded]
    missing = [name for name in missing if not left_out or state[name].requires_grad]
    if missing or unexpected:
        raise InputError(
            f"model.weights: {path} lacks {missing[:3] or 'nothing'}, "
            f"and the model has no place for {unexpected[:3] or 'nothing'}"
        )
    frozen = (p for p in module.parameters() if not p.requires_grad and id(p) not in loaded)
    if left_out and left_out != frozen_fingerprint(frozen):
        raise InputError(
            f"model.weights: {path} has only the trainable weights, and they were trained beside "
            "other frozen weights than this model has. Build the model with those: from the same "
            "file, in the same type and, if they are random, with the same seed"
        )


def _check_is_safetensors(path: Path) -> None:
    if path.is_dir():
        inside = sorted(path.glob("*.safetensors"))
        example = f", such as {inside[-1]}" if inside else ""
        raise InputError(f"model.weights: {path} is a folder. Name a .safetensors file{example}")
    with reading(f"model.weights: {path}"), path.open("rb") as file:
        start = file.read(9)
    if start[8:] != b"{":  # the header's length, and then the header
        kinds = (kind for first, kind in _OTHER_FILES.items() if start.startswith(first))
        kind = next(kinds, "another kind of file" if start else "empty")
        raise InputError(
            f"model.weights: {path} isn't a safetensors file: it is {kind}. Save the weights with "
            "safetensors.torch.save_model(model, path), or load them in the model's own function"
        )


def frozen_fingerprint(frozen: Iterable[Tensor]) -> str:
    """Returns a fingerprint that doesn't depend on the weights' order or on a run's type."""
    return digest_each(sorted(digest_each([tensor.to_dense().float()]) for tensor in frozen))
