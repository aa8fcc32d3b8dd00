"""Making an experiment's model, and trying it on a client's examples."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from auxfed_client import losses
from auxfed_client.engines import trial
from auxfed_client.engines.traits import Traits
from auxfed_client.errors import InputError, UserCodeError, blame, reading
from auxfed_client.network import Network
from auxfed_client.settings import ModelSettings, is_reference
from auxfed_client.usercode import Reference


def own_factory(settings: ModelSettings, given: Any) -> Callable[[], nn.Module] | None:
    """What makes the user's own model, if they have one."""
    if isinstance(given, nn.Module):
        return partial(copy.deepcopy, copy.deepcopy(given).cpu())
    if given is not None and not callable(given):
        raise InputError("model: expected an nn.Module, or a function that makes one")
    if given is None and is_reference(settings.name):
        return Reference("model.name", settings.name, settings.args)
    return given  # type: ignore[no-any-return]


def has_embedding(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules())


def output_width(module: nn.Module, inputs: Tensor) -> int | None:
    """How many classes the model scores. The trial reports a model that fails here."""
    try:
        with torch.no_grad():
            return losses.logits(module.eval()(inputs)).shape[1]
    except Exception:
        return None


def load_weights(module: nn.Module, path: Path) -> None:
    with reading(f"model.weights: {path}"):
        missing, unexpected = module.load_state_dict(saved := load_file(path), strict=False)
    state = module.state_dict(keep_vars=True)
    loaded = {id(state[name]) for name in saved if name in state}  # tied weights are saved once
    missing = [name for name in missing if id(state[name]) not in loaded]
    if missing or unexpected:
        raise InputError(
            f"model.weights: {path} lacks {missing[:3] or 'nothing'}, "
            f"and the model has no place for {unexpected[:3] or 'nothing'}"
        )


def examine(
    network: Network, loss: str, batch: tuple[Tensor, Tensor], client: int, built_in: str | None
) -> tuple[Traits, bool]:
    """The model's traits, and whether it classifies. `built_in` is its name, if it is ours."""
    try:
        with blame(f"on client {client}, in a trial before round 1"):
            traits = trial.examine(network, losses.load_measure("loss", loss), *batch)
            with torch.no_grad():
                output = network.module.eval()(batch[0].clone())
    except UserCodeError as error:
        if built_in is None or is_reference(loss):
            raise
        raise InputError(
            f"model.name: {built_in} doesn't fit examples of shape {list(batch[0].shape[1:])} "
            f"and their targets: {str(error).splitlines()[-2]}"
        ) from None
    return traits, loss == "cross_entropy" or (loss != "mse" and _classifies(output, batch[1]))


def _classifies(output: Any, targets: Tensor) -> bool:
    """Whether accuracy means anything under the user's own loss."""
    if targets.is_floating_point():
        return False
    try:
        losses.accuracy(output, targets)
    except InputError:
        return False
    return losses.logits(output)[0].numel() > targets[0].numel()
